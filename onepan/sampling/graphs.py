"""A decoding step as one CUDA graph, which saves the host from starting each of its kernels.

A graph has fixed shapes and addresses. So a step is padded to a bucket, with a power of two of rows and of pages a
row, and all that changes from step to step is in one tensor of indices.
"""

import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepan.errors import log
from onepan.group import to_device
from onepan.model import check
from onepan.sampling.pages import BLANK, SCRATCH
from onepan.sampling.passes import AFTER, BEFORE, TABLE, Pools, step_on_device
from onepan.tree.layout import Layout

MIN_ROWS = 8  # fewer are no faster, since a step then only reads the weights

Replay = Callable[[], Tensor]


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def without_waiting(step: Replay) -> Tensor:
    """Run a step, and raise if it waits for the GPU, as a dynamic RoPE does. A failed capture is harder to undo."""
    before = torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # torch calls the mode a prototype
            torch.cuda.set_sync_debug_mode("error")
        return step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def capture(step: Replay, memory: dict[str, Any]) -> Replay:
    """Record a step's kernels. The graphs of one `memory` share it, so a result lasts only until the next replay."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, memory.get("pool"), capture_error_mode="thread_local"):  # a save may be under way
        logits = step()
    memory["pool"] = graph.pool()

    def replay() -> Tensor:
        graph.replay()
        return logits

    return replay


@cache
def _warn_once(reason: str) -> None:
    log.warning(f"decoding runs without CUDA graphs: {reason}")


def _bucket(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Graphs:
    """A graph for each bucket. It is captured when it is first needed, and checked against the plain step."""

    def __init__(self, forward: Callable[[Layout], Tensor], pools: Pools) -> None:
        self._forward, self._pools = forward, pools
        self._graphs: dict[tuple[int, ...], tuple[Tensor, Replay]] = {}  # each with its indices, by their shape
        self._memory: dict[str, Any] = {}
        self._capacities: list[int] = []
        self._has_failed = False

    def _add(self, padded: np.ndarray) -> None:
        trial = padded.copy()
        trial[:, AFTER] = SCRATCH  # so that the step can run again, since it leaves the recurrent states as they are
        indices = to_device(trial, self._pools.tokens.device).clone()

        def step() -> Tensor:
            return self._forward(step_on_device(indices, self._pools))

        def plain_and_replayed() -> tuple[list[Tensor], list[Tensor]]:
            step()  # the first call may compile, which waits for the GPU
            expected = without_waiting(step)
            indices.fill_(SCRATCH)  # anything that the capture took from the indices is then stale, and shows
            replay = capture(step, self._memory)
            indices.copy_(to_device(trial, indices.device))
            self._graphs[padded.shape] = indices, replay
            return [replay()], [expected]

        if reason := check.difference(plain_and_replayed):
            self._has_failed = True
            _warn_once(reason)

    def step(self, indices: np.ndarray) -> Tensor | None:
        """Return the logits of a step, or None if this model's steps cannot be replayed."""
        if self._capacities != (capacities := [pool.capacity for pool in self._pools]):  # a pool has moved
            self._graphs, self._memory, self._capacities = {}, {}, capacities
        rows, columns = indices.shape
        padded = np.full((max(MIN_ROWS, _bucket(rows)), TABLE + _bucket(columns - TABLE)), SCRATCH)
        padded[:rows, :columns], padded[rows:, BEFORE] = indices, BLANK
        if not self._has_failed and padded.shape not in self._graphs:
            self._add(padded)
        if self._has_failed:
            return None
        fixed, replay = self._graphs[padded.shape]
        fixed.copy_(to_device(padded, fixed.device))
        return replay()[:rows]
