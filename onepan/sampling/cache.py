"""The sampler's KV cache. It holds the tokens that exist, and a prompt once for all rows that start with it."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from onepan.sampling.graphs import Graphs
from onepan.sampling.pages import BLANK, CPU_PAGE, FIRST, GPU_PAGE, Pool
from onepan.sampling.passes import Pools, Prompt, Row, any_pass, step_indices
from onepan.tree.example import FIRST_PICTURE
from onepan.tree.layout import Layout, shared_length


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
