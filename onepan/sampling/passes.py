"""One forward pass of the sampler. Its single row of tokens holds up to three parts, which run in this order:

    Prefill    new prompts, as a tree
    Catch-up   what a row has gained beside its own draws, such as a tool's result
    Step       every running row's last token, which gives its logits

Each part writes to the pools before the next one reads them, so a new row draws in the pass that brings its prompt.
Rows share their prompt's full pages. Each gets a copy of the last, partial one, and goes on in that.
A part has so many `tokens`. It reads recurrent states from the pages `before`, and writes them to those `after`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onepan.group import to_device
from onepan.sampling.pages import SCRATCH, Layer, PagedAttention, Pool, suits_flash
from onepan.tree.example import branch
from onepan.tree.layout import Layout, as_tree
from onepan.tree.recurrence import Convolution, Scan, last_tokens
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
        layout = as_tree([branch(prompt.ids, len(prompt.ids)) for prompt in prompts])
        assert layout.tree
        self.ids, self.positions, self.paths, self.tree = layout.ids[0], layout.depths, layout.paths, layout.tree
        slots = np.concatenate([_slots(prompt.pages, len(prompt.ids), pool.size) for prompt in prompts], axis=1)
        self._pages, self._offsets = to_device(slots, pool.device)
        self._sources = to_device(np.concatenate(self.paths), pool.device)
        self.tokens, self.after = len(self.ids), to_device([prompt.state[0] for prompt in prompts], pool.device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, rules: Rules) -> Tensor:
        layer.write(self._pages, self._offsets, k[:, :, self._sources], v[:, :, self._sources])
        return self.tree(q, k, v, rules)


class CatchUp:
    """One row's uncached tokens, except its last."""

    def __init__(self, row: Row, pool: Pool) -> None:
        self.first, self.ids = row.cached, np.array(row.ids[row.cached : -1])
        self.positions = np.arange(row.cached, len(row.ids) - 1) + row.prompt.shift
        self._pages, self._offsets = to_device(_slots(row.table(pool.size), len(row.ids) - 1, pool.size), pool.device)
        self.before, self.after = to_device([[row.state_before(row.cached)], row.state], pool.device)
        self.tokens = len(self.ids)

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
        self.tokens, self.before, self.after = len(indices), indices[:, BEFORE], indices[:, AFTER]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: Layer, rules: Rules) -> Tensor:
        layer.write(self._pages, self._offsets, k, v)
        return self._attention(q[0].transpose(0, 1), layer, rules)[None]


def _go_on(scan: Scan, rows: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    """Scan rows of equal length from their states."""
    if state is None or (scan.forks and rows[0].shape[1] > 1):
        return scan.run(*rows, *scan.weights, state=state)
    outputs = []
    for token in zip(*(x.split(1, dim=1) for x in rows)):
        output, state = scan.step(*token, *scan.weights, state=state)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


class Pass:  # no dataclass, since FSDP2 would copy that for each layer
    """The attention and the recurrent kernels of one forward pass.

    The model calls them in a fixed order, several in some layers, and each call has its own tensors in a pool.
    """

    def __init__(
        self, parts: Sequence[Prefill | CatchUp | Step], pools: Pools, depth: np.ndarray | Tensor, forks: Tensor | None
    ) -> None:
        self.parts, self.pools, self.depth = parts, pools, depth
        self.forks = forks  # [2, new rows] the prompt's page in which each starts, and its own copy of that page
        self._sizes = [part.tokens for part in parts]
        self._attention_calls = self._recurrent_calls = 0

    @torch.compiler.disable
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        layer = Layer.of(self.pools.tokens, self._attention_calls, k, v, suits_flash(q, v, rules))
        self._attention_calls += 1
        if len(self.parts) == 1 and self.forks is None:
            return self.parts[0].attend(q, k, v, layer, rules)
        outputs, first_of_rows = [], next(part for part in self.parts if not isinstance(part, Prefill))
        for part, queries, keys, values in zip(self.parts, *(x.split(self._sizes, dim=2) for x in (q, k, v))):
            if part is first_of_rows and self.forks is not None:
                for pages in (layer.keys, layer.values):
                    pages[self.forks[1]] = pages[self.forks[0]]
            outputs.append(part.attend(queries, keys, values, layer, rules))
        return torch.cat(outputs, dim=1)

    @property
    def recurrence(self) -> Self:
        return self

    def _read(self, pages: Tensor) -> Tensor | None:
        """Read these pages' states for the current kernel call, or return None if no pass has written any yet."""
        kept = self.pools.states.tensors
        return kept[self._recurrent_calls][pages] if self._recurrent_calls < len(kept) else None

    def _write(self, pages: Tensor, states: Tensor) -> None:
        kept = self.pools.states.tensor(self._recurrent_calls, states, states.shape[1:])
        kept[pages] = states.to(kept.dtype)

    @torch.compiler.disable
    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        outputs, reach = [], convolution.reach
        for part, x in zip(self.parts, inputs.split(self._sizes, dim=1)):
            if isinstance(part, Prefill):
                last = to_device(np.stack([last_tokens(path, reach) for path in part.paths]), x.device)
                self._write(part.after, F.pad(x[0], (0, 0, 0, 1))[last])  # an index of -1 is padding
                outputs.append(part.tree.recurrence.convolve(convolution, x))
                continue
            rows, earlier = x[0].unflatten(0, (len(part.after), -1)), self._read(part.before)
            window = torch.cat([x.new_zeros(len(rows), reach, x.shape[2]) if earlier is None else earlier, rows], dim=1)
            self._write(part.after, window[:, -reach:])
            outputs.append(convolution.run(window, *convolution.weights)[:, reach:].flatten(0, 1)[None])
        self._recurrent_calls += 1
        return torch.cat(outputs, dim=1)

    @torch.compiler.disable
    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs = []
        for part, *own in zip(self.parts, *(x.split(self._sizes, dim=1) for x in inputs)):
            if isinstance(part, Prefill):
                output, ends = part.tree.recurrence.scan_with_states(scan, own)
                _, segments = np.unique([path[-1] for path in part.paths], return_inverse=True)  # where each ends
                state = torch.stack([ends[segment] for segment in segments])
            else:
                rows = [x[0].unflatten(0, (len(part.after), -1)) for x in own]
                output, state = _go_on(scan, rows, self._read(part.before))
            self._write(part.after, state)
            outputs.append(output.flatten(0, 1)[None])
        self._recurrent_calls += 1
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
    prefilled = dict(zip(new, prefill[0].paths)) if new else {}
    paths = [  # of the rows that are here whole
        np.append(prefilled[row.prompt], source)
        for row, source in zip(rows, sources)
        if row.prompt in prefilled and len(row.ids) == len(row.prompt.ids) + 1
    ]
    return Layout(ids[None], depth[None], attention, paths, sources, prefill[0].tree if new else None)


def step_on_device(indices: Tensor, pools: Pools) -> Layout:
    """Lay out a step with tensors in place of arrays. All that it computes then follows from `indices`."""
    ids, positions = indices[None, :, ID], indices[None, :, ROPE]
    attention = Pass([Step(indices, pools.tokens.size)], pools, positions[0], forks=None)
    return Layout(ids, positions, attention, [], torch.arange(len(indices), device=indices.device))  # type: ignore[arg-type]
