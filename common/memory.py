"""How many samples fit in a micro-batch, by measurement.

Trying sizes until one fails is no option: a CPU kills the process, and a sharded rank leaves the others hanging.
"""

import os
from pathlib import Path

import psutil
import torch

from common import head
from common.engine import Engine
from common.tree import Batch, Example, branch

HEADROOM = 0.7  # of the free memory; the rest is for fragmentation and the backward pass's own tensors


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    if (group / "memory.max").exists() and (limit := (group / "memory.max").read_text().strip()).isdigit():
        free = min(free, int(limit) - int((group / "memory.current").read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pass_bytes(engine: Engine, prompt: int, length: int, count: int, score: head.Score) -> int:
    """The memory of a real pass over `count` samples, whose loss weighs nothing."""
    device = engine.world.device
    examples = [Example([branch([0] * prompt + [n + 1] * length, prompt)]) for n in range(count)]
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_leaf or not tensor.requires_grad:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach() if tensor.grad_fn else tensor

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    engine.model.train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = engine(Batch(examples, range(count), device), score=score, summed=True)
    engine.backward(out.score * 0)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    # A CPU keeps no count, so add up what autograd held. Checkpointing hides the one layer being recomputed.
    return sum(saved.values()) * (3 if engine.cfg.gradient_checkpointing else 1)


def samples_that_fit(engine: Engine, prompt: int, length: int, most: int, score: head.Score) -> int:
    """The same number on every rank, from 1 to `most`."""
    world, cfg = engine.world, engine.cfg
    if most == 1:
        return 1
    two = pass_bytes(engine, prompt, length, 2, score)
    one = pass_bytes(engine, prompt, length, 1, score)  # second, when the gradients exist already
    each = max(two - one, one * length / (prompt + length) / 2, 1)
    to_come = not engine.updates and not ((cfg.offload or cfg.offload_params) and world.device.type == "cuda")
    moments = (
        8 * sum(engine.shapes[name].numel() for name in engine.trained) / (1 if cfg.engine == "ddp" else world.size)
    )
    room = HEADROOM * (free_bytes(world.device) - moments * to_come) - one
    return min(world.gather(max(1, min(most, 1 + int(room / each)))))
