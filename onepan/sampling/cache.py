"""The sampler's KV cache. It holds the tokens that exist, and a prompt once for all rows that start with it.

On a GPU a decoding step is one CUDA graph, which saves the host from starting each of its kernels. A graph has fixed
shapes and addresses. So a step is padded to a bucket, with a power of two of rows and of pages a row, and all that
changes from step to step is in one tensor of indices.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onepan.errors import log
from onepan.group import to_device
from onepan.model import check
from onepan.sampling.pages import BLANK, CPU_PAGE, FIRST, GPU_PAGE, SCRATCH, Pool
from onepan.sampling.passes import AFTER, BEFORE, TABLE, Pools, Prompt, Row, any_pass, step_indices, step_on_device
from onepan.tree.example import FIRST_PICTURE
from onepan.tree.layout import Layout, shared_length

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


class PagedCache:
    """A KV cache in pages. `forward` gives the logits at a layout's sources, and `budget` is in bytes.

    With `use_graphs`, a decoding step is replayed as a CUDA graph, and `forward` must take a layout of tensors.
    `shift` says by how much a prompt's pictures shift the positions after it.
    """

    def __init__(
        self,
        forward: Callable[[Layout], Tensor],
        device: torch.device,
        budget: float = math.inf,
        use_graphs: bool = False,
        shift: Callable[[Sequence[int]], int] | None = None,
    ) -> None:
        self._forward, self._budget, self._shift = forward, budget, shift
        self.pools = Pools(Pool(CPU_PAGE if device.type == "cpu" else GPU_PAGE, device), Pool(1, device))
        self._graphs = Graphs(forward, self.pools) if use_graphs else None
        self._rows: set[Row] = set()
        self._prompts: dict[tuple[int, ...], Prompt] = {(): Prompt((), state=[BLANK], is_computed=True, users=1)}

    def measure(self) -> None:
        """Run one token, since only a forward pass shows how many bytes a page takes."""
        row = self.add([0])
        self.advance([row])
        self.drop(row)

    def _own_tokens(self, start: int, length: int) -> int:
        """Count the tokens in a row's own pages, which begin with its prompt's partial page."""
        return length - start + start % self.pools.tokens.size

    def reserve(self, rows: Sequence[tuple[Sequence[int], int]], most: int) -> None:
        """Allocate for any `most` of these rows, each a prompt and its most new tokens, as far as the budget allows."""
        tokens, states = self.pools
        shared = [tokens.pages_for(len(ids)) for ids in {tuple(prompt[:-1]) for prompt, _ in rows}]
        own = [tokens.pages_for(self._own_tokens(len(prompt) - 1, len(prompt) - 1 + new)) for prompt, new in rows]
        shared, own = sorted(shared)[-most:], sorted(own)[-most:]
        wanted = [FIRST + sum(shared) + sum(own), FIRST + len(shared) + len(own)]
        for_states = min(self._budget / 2, 2 * wanted[1] * states.page_bytes)  # with room for rows between two turns
        for pool, pages, budget in zip(self.pools, wanted, (self._budget - for_states, for_states)):
            pool.limit = budget / pool.page_bytes if pool.page_bytes else math.inf
            pool.reserve(int(min(pages, pool.limit)))

    def has_room(self, growth: Mapping[Row, int]) -> bool:
        """Tell whether the rows fit the budget, once some have grown by so many tokens."""
        lengths = [self._own_tokens(row.start, len(row.ids) + growth.get(row, 0)) for row in self._rows]
        pages = sum(map(self.pools.tokens.pages_for, [*lengths, *map(len, self._prompts)]))
        states = len(self._rows) + len(self._prompts) - 1
        return FIRST + pages <= self.pools.tokens.limit and FIRST + states <= self.pools.states.limit

    def add(self, prompt: Sequence[int], drawn: Sequence[int] = ()) -> Row:
        """Add a row. It owns its prompt's last token, so that a row which joins later still gets those logits."""
        ids = tuple(prompt[:-1])
        if ids not in self._prompts:
            self._prompts[ids] = Prompt(ids, shift=self._shift(ids) if self._shift else 0)
        shared = self._prompts[ids]
        shared.users += 1
        self._rows.add(row := Row([*prompt, *drawn], shared, start=len(ids), cached=len(ids)))
        return row

    def append(self, row: Row, token: int) -> None:
        row.ids.append(token)

    def go_on(self, row: Row, ids: Sequence[int]) -> bool:
        """Continue a row with these ids, keeping the cache of their shared prefix. Return False if it must restart."""
        kept = min(row.cached, len(ids) - 1, shared_length(np.array(row.ids), np.array(ids)))
        has_state_there = kept in (row.cached, len(row.prompt.ids)) or not self.pools.states.tensors
        if not has_state_there or 2 * kept < row.start:  # most of its prompt would be held for nothing
            return False
        if max([*ids[kept:], *row.ids[kept:]]) >= FIRST_PICTURE:  # only a prompt can hold a picture
            return False
        row.ids, row.cached, row.start = list(ids), kept, min(row.start, kept)
        self.pools.tokens.fit(row.pages, self._own_tokens(row.start, kept))
        return True

    def _fit(self, holder: Row | Prompt, tokens: int) -> None:
        self.pools.tokens.fit(holder.pages, tokens)
        self.pools.states.fit(holder.state, min(1, tokens))

    def drop(self, row: Row) -> None:
        self._rows.remove(row)
        self._fit(row, 0)
        row.prompt.users -= 1
        if not row.prompt.users:
            self._fit(self._prompts.pop(row.prompt.ids), 0)

    def to_compute(self, row: Row) -> int:
        """Count the tokens that a row adds to the next pass. A prompt counts only for the first row that has it."""
        is_first = not row.prompt.is_computed and row.prompt.users == 1
        return len(row.ids) - row.cached + is_first * len(row.prompt.ids)

    def advance(self, rows: Sequence[Row]) -> Tensor:
        """Compute the rows' uncached tokens, and return each row's next-token logits."""
        for row in rows:
            if not row.prompt.is_computed:
                self._fit(row.prompt, len(row.prompt.ids))
            self._fit(row, self._own_tokens(row.start, len(row.ids)))
        logits = None
        if self._graphs and all(row.start < row.cached == len(row.ids) - 1 for row in rows):
            logits = self._graphs.step(step_indices(rows, self.pools.tokens.size))
        if logits is None:
            logits = self._forward(any_pass(rows, self.pools))
        for row in rows:
            row.cached, row.prompt.is_computed = len(row.ids), True
        return logits
