"""One forward pass of the sampler. Its single row of tokens holds up to three parts, which run in this order:

    Prefill    new prompts, as a tree
    Catch-up   what a row has gained beside its own draws, such as a tool's result
    Step       every running row's last token, which gives its logits

Each part writes to the pools before the next one reads them, so a new row draws in the pass that brings its prompt.
Rows share their prompt's full pages. Each gets a copy of the last, partial one, and goes on in that.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device
from onepan.sampling.pages import SCRATCH, Layer, PagedAttention, Pool, suits_flash
from onepan.sampling.states import Recurrence, States
from onepan.tree.example import branch
from onepan.tree.layout import Layout, as_tree
from onepan.tree.sdpa import Rules, attend, block_size

# The columns of a step's indices: a row's token, its place in the cache, its position for RoPE, the pages of its
# recurrent state, and its page table.
ID, POSITION, ROPE, BEFORE, AFTER, TABLE = range(6)


class Pools(NamedTuple):
    tokens: Pool  # keys and values
    states: Pool  # of recurrent layers, one page for each prompt and each row


@dataclass(eq=False)
class Prompt:
    """Tokens that several rows may start with."""

    ids: tuple[int, ...]
    pages: list[int] = field(default_factory=list)
    state: list[int] = field(default_factory=list)
    is_computed: bool = False
    users: int = 0
    shift: int = 0  # of the positions after it, by its pictures


@dataclass(eq=False)
class Row:
    """A growing sequence. Its `ids` before `start` are those of its prompt, and those before `cached` are computed."""

    ids: list[int]
    prompt: Prompt
    start: int
    cached: int
    pages: list[int] = field(default_factory=list)  # after the prompt's full pages
    state: list[int] = field(default_factory=list)

    def table(self, size: int) -> list[int]:
        return self.prompt.pages[: self.start // size] + self.pages

    def state_before(self, position: int) -> int:
        """Return the page with the recurrent state there: the prompt's, until the row has a token of its own."""
        return (self.state if position > self.start else self.prompt.state)[0]


def _slots(table: list[int], tokens: int, size: int) -> np.ndarray:
    """Return each token's page and its offset there, as [2, tokens]."""
    nth, offsets = np.divmod(np.arange(tokens), size)
    return np.stack([np.array(table, np.int64)[nth], offsets])


class Prefill:
    def __init__(self, prompts: Sequence[Prompt], pool: Pool) -> None:
        self.prompts = prompts
        self.tree = as_tree([branch(prompt.ids, len(prompt.ids)) for prompt in prompts])
        self.ids, self.positions = self.tree.ids[0], self.tree.depths
        slots = np.concatenate([_slots(prompt.pages, len(prompt.ids), pool.size) for prompt in prompts], axis=1)
        self._pages, self._offsets = to_device(slots, pool.device)
        self._tokens = to_device(np.concatenate(self.tree.paths), pool.device)
        states = to_device([prompt.state[0] for prompt in prompts], pool.device)
        self.states = States(len(self.ids), states, states, self.tree)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, rules: Rules) -> Tensor:
        assert self.tree.attention
        layer.write(self._pages, self._offsets, k[:, :, self._tokens], v[:, :, self._tokens])
        return self.tree.attention(q, k, v, rules)


class CatchUp:
    """One row's uncached tokens, except its last."""

    def __init__(self, row: Row, pool: Pool) -> None:
        self.first, self.ids = row.cached, np.array(row.ids[row.cached : -1])
        self.positions = np.arange(row.cached, len(row.ids) - 1) + row.prompt.shift
        self._pages, self._offsets = to_device(_slots(row.table(pool.size), len(row.ids) - 1, pool.size), pool.device)
        before, after = to_device([[row.state_before(row.cached)], row.state], pool.device)
        self.states = States(len(self.ids), before, after)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, rules: Rules) -> Tensor:
        layer.write(self._pages[self.first :], self._offsets[self.first :], k, v)
        k, v = (x[self._pages, self._offsets].contiguous().transpose(0, 1)[None] for x in (layer.keys, layer.values))
        keys = torch.arange(k.shape[2], device=q.device)
        size = block_size(q, k, v, True, rules)
        outputs = [
            attend(queries, k, v, (keys <= at) & (keys >= rules.first_seen(at)), rules)
            for queries, at in zip(q.split(size, dim=2), keys[self.first :, None].split(size))
        ]
        return torch.cat(outputs, dim=2).transpose(1, 2)


def step_indices(rows: Sequence[Row], size: int) -> np.ndarray:
    """Describe each row's step in one line of numbers, so that a single copy takes all of it to the device."""
    tables = [row.table(size) for row in rows]
    indices = np.full((len(rows), TABLE + max(map(len, tables))), SCRATCH)
    for line, row, table in zip(indices, rows, tables):
        position = len(row.ids) - 1
        states = row.state_before(position), row.state[0]
        line[: TABLE + len(table)] = row.ids[-1], position, position + row.prompt.shift, *states, *table
    return indices


class Step:
    def __init__(self, indices: Tensor, size: int) -> None:
        table, positions = indices[:, TABLE:], indices[:, POSITION]
        self._pages, self._offsets = table.gather(1, positions[:, None] // size)[:, 0], positions % size
        self._attention = PagedAttention(table, positions)
        self.states = States(len(indices), indices[:, BEFORE], indices[:, AFTER])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, rules: Rules) -> Tensor:
        layer.write(self._pages, self._offsets, k, v)
        return self._attention(q[0].transpose(0, 1), layer, rules)[None]


class Pass:  # no dataclass, since FSDP2 would copy that for each layer
    """The attention of one forward pass. It counts calls, not layers, since a layer may attend several times."""

    def __init__(
        self, parts: Sequence[Prefill | CatchUp | Step], pools: Pools, depth: np.ndarray | Tensor, forks: Tensor | None
    ) -> None:
        self.parts, self.pools, self.depth = parts, pools, depth
        self.forks = forks  # [2, new rows] the prompt's page in which each starts, and its own copy of that page
        self._calls = 0

    @cached_property
    def recurrence(self) -> Recurrence:
        return Recurrence([part.states for part in self.parts], self.pools.states)

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        layer = Layer.of(self.pools.tokens, self._calls, k, v, suits_flash(q, v, rules))
        self._calls += 1
        if len(self.parts) == 1 and self.forks is None:
            return self.parts[0].attend(q, k, v, layer, rules)
        sizes, outputs = [part.states.tokens for part in self.parts], []
        first_of_rows = next(part for part in self.parts if not isinstance(part, Prefill))
        for part, queries, keys, values in zip(self.parts, *(x.split(sizes, dim=2) for x in (q, k, v))):
            if part is first_of_rows and self.forks is not None:
                for pages in (layer.keys, layer.values):
                    pages[self.forks[1]] = pages[self.forks[0]]
            outputs.append(part.attend(queries, keys, values, layer, rules))
        return torch.cat(outputs, dim=1)


def any_pass(rows: Sequence[Row], pools: Pools) -> Layout:
    """Lay out all that the rows and their prompts have not cached."""
    pool, size = pools.tokens, pools.tokens.size
    new = [prompt for prompt in dict.fromkeys(row.prompt for row in rows) if not prompt.is_computed]
    prefill = [Prefill(new, pool)] if new else []
    catch_ups = [CatchUp(row, pool) for row in rows if row.cached < len(row.ids) - 1]
    earlier: list[Prefill | CatchUp] = [*prefill, *catch_ups]
    indices = step_indices(rows, size)
    ids = np.concatenate([*(part.ids for part in earlier), indices[:, ID]])
    depth = np.concatenate([*(part.positions for part in earlier), indices[:, ROPE]])
    forking = [row for row in rows if row.cached == row.start and row.start % size]
    pairs = [(row.prompt.pages[row.start // size], row.pages[0]) for row in forking]
    forks = to_device(pairs, pool.device).T if pairs else None
    attention = Pass([*earlier, Step(to_device(indices, pool.device), size)], pools, depth, forks)
    sources = np.arange(len(ids) - len(rows), len(ids))
    prefilled = dict(zip(new, prefill[0].tree.paths)) if new else {}
    paths = [  # of the rows that are here whole
        np.append(prefilled[row.prompt], source)
        for row, source in zip(rows, sources)
        if row.prompt in prefilled and len(row.ids) == len(row.prompt.ids) + 1
    ]
    return Layout(ids[None], depth[None], attention, paths, sources, prefill[0].tree.tree if new else None)


def step_on_device(indices: Tensor, pools: Pools) -> Layout:
    """Lay out a step with tensors in place of arrays. All that it computes then follows from `indices`."""
    ids, positions = indices[None, :, ID], indices[None, :, ROPE]
    attention = Pass([Step(indices, pools.tokens.size)], pools, positions[0], forks=None)
    return Layout(ids, positions, attention, [], torch.arange(len(indices), device=indices.device))  # type: ignore[arg-type]
