"""One forward pass of the sampler. Its single row of tokens holds up to three parts, which run in this order:

    Prefill    new prompts, as a tree
    Catch-up   what a row has gained beside its own draws, such as a tool's result
    Step       every running row's last token, which gives its logits

Each part writes to the pools before the next one reads them, so a new row draws in the pass that brings its prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device
from onepan.sampling.pages import PagedAttention, Pool, Readers, Span
from onepan.tree.example import branch
from onepan.tree.layout import Layout, as_tree
from onepan.tree.sdpa import Rules, attend, block_size

if TYPE_CHECKING:
    from onepan.sampling.pages import Recurrence


class Pools(NamedTuple):
    prompts: Pool
    own: Pool
    states: Pool  # of recurrent layers, one page for each prompt and each row


@dataclass(eq=False)
class Prompt:
    """Tokens that several rows may start with."""

    ids: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    is_computed: bool = False
    users: int = 0


@dataclass(eq=False)
class Row:
    """A growing sequence. Its `ids` before `start` are those of its prompt, and those before `cached` are computed."""

    ids: list[int]
    prompt: Prompt
    start: int
    cached: int
    pages: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)

    def state_before(self, position: int) -> int:
        """Return the page with the recurrent state there: the prompt's, until the row has a token of its own."""
        return (self.state if position > self.start else self.prompt.state)[0]


def _slots(span: Span, pool: Pool, first: int) -> np.ndarray:
    """Return the page and the offset in it, [2, tokens], of the span's positions from `first` on."""
    nth, place = np.divmod(np.arange(first, span.end) - span.start, pool.size)
    return np.stack([np.array(span.pages, np.int64)[nth], place])


def _write(pair: Sequence[Tensor], slots: Tensor, k: Tensor, v: Tensor) -> None:
    for pages, x in zip(pair, (k, v)):
        pages[slots[0], :, slots[1]] = x[0].transpose(0, 1)


Pairs = Sequence[Sequence[Tensor]]  # one layer's keys and values: in the prompts' pool, and in the rows' own


class Prefill:
    def __init__(self, prompts: Sequence[Prompt], pools: Pools) -> None:
        self.prompts = prompts
        self.tree = as_tree([branch(prompt.ids, len(prompt.ids)) for prompt in prompts])
        self.ids, self.depth = self.tree.ids[0], self.tree.depths
        slots = [_slots(Span(prompt.pages, 0, len(prompt.ids)), pools.prompts, 0) for prompt in prompts]
        self._slots = to_device(np.concatenate(slots, axis=1), pools.own.device)
        self._tokens = to_device(np.concatenate(self.tree.paths), pools.own.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, rules: Rules) -> Tensor:
        assert self.tree.attention
        _write(pairs[0], self._slots, k[:, :, self._tokens], v[:, :, self._tokens])
        return self.tree.attention(q, k, v, rules)


class CatchUp:
    """One row's uncached tokens, except its last."""

    def __init__(self, row: Row, pools: Pools) -> None:
        self.rows, self.first = [row], row.cached
        self.ids = np.array(row.ids[row.cached : -1])
        self.depth = np.arange(row.cached, len(row.ids) - 1)
        own = Span(row.pages, row.start, len(row.ids) - 1)
        self._new = to_device(_slots(own, pools.own, row.cached), pools.own.device)
        self._all = [
            to_device(_slots(span, pool, span.start), pool.device)
            for span, pool in zip((Span(row.prompt.pages, 0, row.start), own), pools)
        ]

    def _read(self, tensors: Sequence[Tensor]) -> Tensor:
        """Gather all of the row's keys, or values, from that tensor of each pool, as [1, key heads, tokens, dim]."""
        found = [tensor[page, :, place] for tensor, (page, place) in zip(tensors, self._all)]
        return torch.cat(found).transpose(0, 1)[None]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, rules: Rules) -> Tensor:
        _write(pairs[1], self._new, k, v)
        k, v = (self._read(side) for side in zip(*pairs))
        keys = torch.arange(k.shape[2], device=q.device)
        size = block_size(q, k, v, True, rules)
        outputs = [
            attend(queries, k, v, (keys <= at) & (keys >= rules.first_seen(at)), rules)
            for queries, at in zip(q.split(size, dim=2), keys[self.first :, None].split(size))
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2)


class Step:
    def __init__(self, rows: Sequence[Row], pools: Pools) -> None:
        self.rows = rows
        self.ids = np.array([row.ids[-1] for row in rows])
        self.depth = np.array([len(row.ids) - 1 for row in rows])
        places = (self.depth - [row.start for row in rows]) % pools.own.size
        self._slots = to_device(np.stack([[row.pages[-1] for row in rows], places]), pools.own.device)
        shared = [Span(row.prompt.pages, 0, row.start) for row in rows]
        own = [Span(row.pages, row.start, len(row.ids)) for row in rows]
        readers = [Readers(pool, spans, self.depth) for pool, spans in zip(pools, (shared, own))]
        self._attention = PagedAttention(readers, len(rows))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, pairs: Pairs, rules: Rules) -> Tensor:
        _write(pairs[1], self._slots, k, v)
        return self._attention(q[0].transpose(0, 1), pairs, rules)[None]


class Pass:
    """The attention of one forward pass. It counts calls, not layers, since a layer may attend several times."""

    def __init__(self, rows: Sequence[Row], pools: Pools) -> None:
        self.rows, self.pools = rows, pools
        new = [prompt for prompt in dict.fromkeys(row.prompt for row in rows) if not prompt.is_computed]
        self.parts: list[Prefill | CatchUp | Step] = [Prefill(new, pools)] if new else []
        self.parts += [CatchUp(row, pools) for row in rows if row.cached < len(row.ids) - 1]
        self.parts.append(Step(rows, pools))
        self.sizes = [len(part.ids) for part in self.parts]
        self.depth = np.concatenate([part.depth for part in self.parts])
        self._calls = 0
        self._recurrence: Recurrence | None = None

    def layout(self) -> Layout:
        ids = np.concatenate([part.ids for part in self.parts])
        sources = np.arange(len(ids) - self.sizes[-1], len(ids))
        first = self.parts[0]
        prefilled = dict(zip(first.prompts, first.tree.paths)) if isinstance(first, Prefill) else {}
        paths = [  # of the rows that are here whole
            np.append(prefilled[row.prompt], source)
            for row, source in zip(self.rows, sources)
            if row.prompt in prefilled and len(row.ids) == len(row.prompt.ids) + 1
        ]
        return Layout(ids[None], self.depth[None], self, paths, sources)

    @property
    def recurrence(self) -> "Recurrence":
        from onepan.sampling.pages import Recurrence

        self._recurrence = self._recurrence or Recurrence(self.parts, self.pools.states)
        return self._recurrence

    def _pair(self, pool: Pool, k: Tensor, v: Tensor) -> list[Tensor]:
        shapes = [(x.shape[1], pool.size, x.shape[3]) for x in (k, v)]
        return [pool.tensor(2 * self._calls + side, k, shape) for side, shape in enumerate(shapes)]

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        pairs = [self._pair(pool, k, v) for pool in (self.pools.prompts, self.pools.own)]
        self._calls += 1
        if len(self.parts) == 1:
            return self.parts[0].attend(q, k, v, pairs, rules)
        splits = map(partial(torch.split, split_size_or_sections=self.sizes, dim=2), (q, k, v))
        return torch.cat([part.attend(*qkv, pairs, rules) for part, *qkv in zip(self.parts, *splits)], dim=1)
