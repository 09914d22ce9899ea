"""The sampler's KV cache. It holds the tokens that exist, and a prompt once for all rows that start with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from onepan.group import to_device
from onepan.sampling.pages import SLACK, Pool
from onepan.sampling.passes import Pass, Pools, Prompt, Row
from onepan.tree.example import branch
from onepan.tree.layout import Layout, as_rows, shared_length

PROMPT_PAGE, OWN_PAGE = 128, 32  # tokens


class PagedCache:
    """A KV cache in pages. `forward` gives the logits at a layout's sources, and `budget` is in bytes."""

    def __init__(self, forward: Callable[[Layout], Tensor], device: torch.device, budget: float = math.inf) -> None:
        self._forward, self._budget = forward, budget
        self._pools = Pools(Pool(PROMPT_PAGE, device), Pool(OWN_PAGE, device), Pool(1, device))
        self._prompts: dict[tuple[int, ...], Prompt] = {}
        # The state before any token, which a prompt of one token starts from. Nothing writes to its page.
        self._nothing = self._prompts[()] = Prompt((), is_computed=True, users=1)
        self._pools.states.fit(self._nothing.state, 1)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for pool in self._pools for tensor in pool.tensors)

    def measure(self) -> None:
        """Run one token, since only a forward pass shows how many bytes a page takes."""
        row = self.add([0])
        self.advance([row])
        self.drop(row)

    def has_room(self, spare_rows: int = 0) -> bool:
        """Tell whether the rows fit the budget, with one more page for each of `spare_rows`."""
        in_use = sum(pool.used * pool.page_bytes for pool in self._pools)
        return SLACK * (in_use + spare_rows * self._pools.own.page_bytes) <= self._budget

    def takes(self, prompt: Sequence[int]) -> bool:
        """Accept any prompt, since any rows can share a pass."""
        return True

    def add(self, prompt: Sequence[int], drawn: Sequence[int] = ()) -> Row:
        """Add a row. It owns its prompt's last token, so that a row which joins later still gets those logits."""
        ids = tuple(prompt[:-1])
        shared = self._prompts.setdefault(ids, Prompt(ids))
        shared.users += 1
        self._pools.prompts.fit(shared.pages, len(ids))
        self._pools.states.fit(shared.state, 1)
        row = Row([*prompt, *drawn], shared, start=len(ids), cached=len(ids))
        self._pools.states.fit(row.state, 1)
        self._fit(row)
        return row

    def _fit(self, row: Row) -> None:
        self._pools.own.fit(row.pages, len(row.ids) - row.start)

    def append(self, row: Row, token: int) -> None:
        row.ids.append(token)
        self._fit(row)

    def go_on(self, row: Row, ids: Sequence[int]) -> bool:
        """Continue a row with these ids, keeping the cache of their shared prefix. Return False if it must restart."""
        kept = min(row.cached, len(ids) - 1, shared_length(np.array(row.ids), np.array(ids)))
        has_state_there = kept in (row.cached, len(row.prompt.ids)) or not self._pools.states.tensors
        if not has_state_there or 2 * kept < row.start:  # most of its prompt would be held for nothing
            return False
        row.ids, row.cached, row.start = list(ids), kept, min(row.start, kept)
        self._fit(row)
        return True

    def drop(self, row: Row) -> None:
        self._pools.own.fit(row.pages, 0)
        self._pools.states.fit(row.state, 0)
        row.prompt.users -= 1
        if not row.prompt.users:
            self._pools.prompts.fit(row.prompt.pages, 0)
            self._pools.states.fit(row.prompt.state, 0)
            del self._prompts[row.prompt.ids]

    def to_compute(self, row: Row) -> int:
        """Count the tokens that a row adds to the next pass. A prompt counts only for the first row that has it."""
        is_first = not row.prompt.is_computed and row.prompt.users == 1
        return len(row.ids) - row.cached + is_first * len(row.prompt.ids)

    def advance(self, rows: Sequence[Row]) -> Tensor:
        """Compute the rows' uncached tokens, and return each row's next-token logits."""
        for pool in self._pools:
            pool.settle()
        logits = self._forward(Pass(rows, self._pools).layout())
        for row in rows:
            row.cached, row.prompt.is_computed = len(row.ids), True
        return logits


@dataclass(eq=False)
class HFRow:
    ids: list[int]


class HFCache:
    """Hugging Face's cache with PagedCache's methods. It has no budget, and rows join only before the first pass."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._rows: list[HFRow] = []  # the running rows
        self._cached: list[HFRow] = []  # in the cache's order
        self._cache: dict[str, Cache] = {}  # under the name that the model gives it

    def has_room(self, spare_rows: int = 0) -> bool:
        return True

    def takes(self, prompt: Sequence[int]) -> bool:
        return not self._rows or (not self._cached and self._rows[0].ids == list(prompt))

    def add(self, prompt: Sequence[int], drawn: Sequence[int] = ()) -> HFRow:
        self._rows.append(HFRow([*prompt, *drawn]))
        return self._rows[-1]

    def append(self, row: HFRow, token: int) -> None:
        row.ids.append(token)

    def drop(self, row: HFRow) -> None:
        self._rows.remove(row)
        if not self._rows:
            self._cached, self._cache = [], {}

    def to_compute(self, row: HFRow) -> int:
        return 0

    def _run(self, ids: Sequence[Sequence[int]]) -> Tensor:
        layout = as_rows([branch(row, len(row)) for row in ids])
        layout.sources = np.array([path[-1] for path in layout.paths])
        logits, output = self._forward(layout, use_cache=True, **self._cache)
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return logits

    def _select(self, order: list[int]) -> None:
        for cache in self._cache.values():
            cache.reorder_cache(to_device(order, self._device))

    def advance(self, rows: Sequence[HFRow]) -> Tensor:
        before, self._cached = self._cached, list(rows)
        if not before:
            logits = self._run([rows[0].ids])
            self._select([0] * len(rows))
            return logits.expand(len(rows), -1)
        if before != self._cached:
            self._select([before.index(row) for row in rows])
        return self._run([row.ids[-1:] if self._cache else row.ids for row in rows])
