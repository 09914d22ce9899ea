"""How fast a run goes, and how much memory it takes. The first rank's metrics stand for all."""

import resource
import time

import torch

from common.engine.engine import Engine
from onepan.model.cost import peak_flops


def peak_memory(device: torch.device) -> int:
    """Return the most bytes used so far: by tensors on a GPU, or else by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Pace:
    """Times one step, without the evaluation and saving that follow it."""

    def __init__(self, engine: Engine) -> None:
        self._device, self._model = engine.world.device, engine.inner
        self._peak = peak_flops(self._device) if engine.dtype != torch.float32 else None
        self.start()

    def _flops(self) -> float:
        return self._model.flops if self._model else 0.0

    def start(self) -> None:
        self._started = time.perf_counter()
        self._flops_before = self._flops()

    def metrics(self, tokens: int) -> dict[str, float]:
        seconds = time.perf_counter() - self._started
        found = {"tokens_per_sec": round(tokens / seconds, 1)}
        if self._peak and (flops := self._flops() - self._flops_before):
            found["mfu"] = round(flops / seconds / self._peak, 4)
        return found | {"peak_memory_gib": round(peak_memory(self._device) / 2**30, 3)}
