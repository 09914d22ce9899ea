"""What goes into the log: sums over micro-batches and ranks, and a step's speed and memory."""

import resource
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.world import join
from onepan.model.cost import peak_flops


class Metrics:
    """Named sums over micro-batches and ranks. `add` never waits for the device. All ranks must `pop` together."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor | float] = defaultdict(float)
        self._loads: list[Tensor] = []

    def add(self, **values: Tensor | np.ndarray | float) -> None:
        """Add a number, or all elements of a tensor or array, to the sum of that name."""
        for name, value in values.items():
            if isinstance(value, Tensor):
                self._sums[name] += value.detach().sum(dtype=torch.float64)
            else:
                self._sums[name] += float(np.sum(value, dtype=np.float64))

    def add_routing(self, balance: Tensor, load: Tensor) -> None:
        """Add a mixture of experts' balance loss and tokens per expert. A dense model logs nothing."""
        if load.numel():
            self.add(balance_loss=balance)
            self._loads.append(load)

    def pop(self, per: float = 1) -> dict[str, Any]:
        """Return each sum over all ranks, divided by `per`, and reset the sums."""
        sums = {name: float(value) for name, value in self._sums.items()}
        loads = [load.cpu().numpy() for load in self._loads]
        self._sums.clear()
        self._loads.clear()
        totals: dict[str, Any] = defaultdict(float)
        load: Any = 0
        for rank_sums, rank_load in join().gather((sums, sum(loads))):
            load = load + rank_load
            for name, value in rank_sums.items():
                totals[name] += value
        means = {name: total / per for name, total in totals.items()}
        return means | _load_metrics(load) if loads else means


def _load_metrics(counts: np.ndarray) -> dict[str, Any]:
    """Compute each expert's load, where 1 is an even share. `expert_load` is [layers][experts]."""
    load = counts / np.maximum(counts.mean(1, keepdims=True, dtype=np.float64), 1e-9)
    extremes = {"expert_load_min": float(load.min()), "expert_load_max": float(load.max())}
    return {**extremes, "expert_load": load.round(3).tolist()}


def _peak_memory(device: torch.device) -> int:
    """Return the most bytes used so far: by tensors on a GPU, or else by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def pace(tokens: int, flops: float, seconds: float, dtype: torch.dtype) -> dict[str, float]:
    """Describe a step's speed and memory. The first rank's stand for all."""
    device, found = join().device, {"tokens_per_sec": round(tokens / seconds, 1)}
    if flops and dtype != torch.float32 and (peak := peak_flops(device)):
        found["mfu"] = round(flops / seconds / peak, 4)
    return found | {"peak_memory_gib": round(_peak_memory(device) / 2**30, 3)}
