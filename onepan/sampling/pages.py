"""The memory of the sampler's cache: keys and values in pages of a few tokens, and the states of recurrent layers."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onepan.group import to_device
from onepan.tree.recurrence import Convolution, Rows, Scan, last_tokens
from onepan.tree.sdpa import Rules

SLACK = 1.25  # a pool's tensors have at most this many times the pages in use
UNSEEN = -1e30  # the score of a masked key. It is finite, since all of a page may be masked.


class Pool:
    """Pages of `size` tokens. A page is one index into all `tensors`, and its holder keeps a list of such indices."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.tensors: list[Tensor] = []  # each [pages, ...]
        self.used = 0
        self._holders: dict[int, list[int]] = {}  # the list that holds each page
        self._free: list[int] = []

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    @property
    def page_bytes(self) -> int:
        return sum(tensor.shape[1:].numel() * tensor.element_size() for tensor in self.tensors)

    def fit(self, pages: list[int], tokens: int) -> None:
        """Lengthen or shorten a holder's list to what so many tokens need."""
        while len(pages) > self.pages_for(tokens):
            self._free.append(pages.pop())
            del self._holders[self._free[-1]]
        while len(pages) < self.pages_for(tokens):
            pages.append(self._free.pop() if self._free else len(self._holders))
            self._holders[pages[-1]] = pages
        self.used = len(self._holders)

    def settle(self) -> None:
        """Move the last pages into the gaps, so that those in use come first, and grow or shrink the tensors."""
        capacity = len(self.tensors[0]) if self.tensors else 0
        gaps = [page for page in self._free if page < self.used]
        lasts = [page for page in self._holders if page >= self.used] if gaps else []
        self._free.clear()
        for gap, last in zip(gaps, lasts):
            pages = self._holders[gap] = self._holders.pop(last)
            pages[pages.index(last)] = gap
        moves = [(gap, last) for gap, last in zip(gaps, lasts) if last < capacity]  # any others are still empty
        new, old = to_device(np.array(moves, np.int64).reshape(-1, 2).T, self.device)
        for n, tensor in enumerate(self.tensors):
            if capacity < self.used:
                tensor = self._resized(tensor)
            if moves:
                tensor[new] = tensor[old]
            self.tensors[n] = self._resized(tensor) if capacity > SLACK * self.used else tensor

    def _resized(self, tensor: Tensor) -> Tensor:
        resized = tensor.new_empty(int(self.used * (1 + SLACK) / 2), *tensor.shape[1:])
        kept = min(len(tensor), len(resized))
        resized[:kept] = tensor[:kept]
        resized[kept:] = 0  # a masked NaN would still spread
        return resized

    def tensor(self, n: int, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the pages in use of the nth tensor, which is created on first use with pages of this `shape`."""
        if n == len(self.tensors):
            self.tensors.append(like.new_zeros(len(self.tensors[0]) if n else self.used, *shape))
        return self.tensors[n][: self.used]


class Span(NamedTuple):
    """The positions from `start` to before `end`, which a row finds in these pages."""

    pages: list[int]
    start: int
    end: int


class Readers:
    """Which rows read each page of a pool. `spans[n]` is what row n has in it, and `positions[n]` where it stands."""

    def __init__(self, pool: Pool, spans: Sequence[Span], positions: np.ndarray) -> None:
        counts = np.array([pool.pages_for(span.end - span.start) for span in spans])
        starts, ends = np.array([span[1:] for span in spans]).T
        # An entry for each page of each row.
        self.row = np.arange(len(spans)).repeat(counts)
        self.page = np.array([page for span, count in zip(spans, counts) for page in span.pages[:count]], np.int64)
        self.nth = np.arange(len(self.row)) - (counts.cumsum() - counts)[self.row]  # of its row
        order = np.argsort(self.page, kind="stable")
        self.slot = np.empty_like(order)  # among the page's readers
        self.slot[order] = np.arange(len(order)) - np.searchsorted(self.page[order], self.page[order])
        self.shape = pool.used, int(self.slot.max(initial=-1)) + 1  # pages, and slots at each
        self.width = int(counts.max())
        self._keys = (starts[self.row] + self.nth * pool.size)[:, None] + np.arange(pool.size)
        self._ends, self._positions = ends[self.row, None], positions[self.row, None]

    def slot_rows(self) -> np.ndarray:
        """Return the row in each slot, [pages, slots]. An empty slot has row 0, and its result is never used."""
        rows = np.zeros(self.shape, np.int64)
        rows[self.page, self.slot] = self.row
        return rows

    def bias(self, rules: Rules) -> np.ndarray:
        """Build the mask to add to the scores, [pages, 1, slots, 1, tokens]."""
        is_seen = (self._keys < self._ends) & (self._keys >= rules.first_seen(self._positions))
        bias = np.zeros((*self.shape, self._keys.shape[1]), np.float32)
        bias[self.page, self.slot] = np.where(is_seen, 0, UNSEEN)
        return bias[:, None, :, None]


class _Indices(NamedTuple):
    queries: list[Tensor]  # for each pool, the (row, key head) of each (page, key head, slot)
    biases: list[Tensor]
    table: Tensor  # [rows x heads, parts] each head's parts among all pools' results; the rest point past them
    filled: Tensor  # the places in that table that have a part
    parts: Tensor  # the parts in those places
    offsets: Tensor  # where each head's parts begin, and the last one's end


class PagedAttention:
    """Attention for one query a row. Each page is read once for all its readers, then a row's results are merged."""

    def __init__(self, readers: Sequence[Readers], rows: int) -> None:
        self._readers, self._rows = readers, rows
        self._by_kind: dict[Hashable, _Indices] = {}

    def _indices(self, key_heads: int, group: int, rules: Rules, device: torch.device) -> _Indices:
        queries, tables, total = [], [], 0
        head = np.arange(key_heads)
        for readers in self._readers:
            pages, slots = readers.shape
            queries.append(to_device((readers.slot_rows()[:, None] * key_heads + head[:, None]).ravel(), device))
            results = (readers.page[:, None] * key_heads + head) * slots + readers.slot[:, None]
            table = np.full((self._rows, key_heads, group, readers.width), -1)
            table[readers.row, :, :, readers.nth] = total + results[..., None] * group + np.arange(group)
            tables.append(table.reshape(self._rows * key_heads * group, readers.width))
            total += pages * key_heads * slots * group
        table = np.concatenate(tables, axis=1)
        counts = (table >= 0).sum(1)
        arrays = np.where(table < 0, total, table), np.flatnonzero(table >= 0), table[table >= 0]
        biases = [to_device(readers.bias(rules), device) for readers in self._readers]
        return _Indices(queries, biases, *(to_device(x, device) for x in (*arrays, np.append(0, counts.cumsum()))))

    def __call__(self, q: Tensor, pools: Sequence[Sequence[Tensor]], rules: Rules) -> Tensor:
        """Attend, [rows, heads, dim] in and out. `pools` holds keys and values, [pages, key heads, tokens, dim]."""
        rows, heads, dim = q.shape
        key_heads = pools[0][0].shape[1]
        group = heads // key_heads
        if (kind := (key_heads, group, rules.mask_key)) not in self._by_kind:
            self._by_kind[kind] = self._indices(key_heads, group, rules, q.device)
        at = self._by_kind[kind]
        q = (q * (rules.scale or dim**-0.5)).reshape(rows * key_heads, group, dim)
        outputs, masses = [], []
        for (keys, values), queries, bias in zip(pools, at.queries, at.biases):
            if not len(queries):
                continue
            # Query heads that share a key head, and rows that share a page, pose as its several queries.
            scores = (q.index_select(0, queries).view(*keys.shape[:2], -1, dim) @ keys.mT).float()
            if rules.softcap:
                scores = torch.tanh(scores / rules.softcap) * rules.softcap
            scores.view(*keys.shape[:2], -1, group, keys.shape[2]).add_(bias)
            weights = scores.softmax(-1)
            outputs.append((weights.to(values.dtype) @ values).flatten(0, 2))
            masses.append((scores.amax(-1) - weights.amax(-1).log()).flatten())  # the log-sum-exp of the scores
        log_mass = F.pad(torch.cat(masses), (0, 1), value=-torch.inf)[at.table]
        shares = log_mass.softmax(-1)
        if rules.sinks is not None:
            shares = shares * torch.sigmoid(log_mass.logsumexp(-1) - rules.sinks.repeat(rows))[:, None]
        parts = torch.cat(outputs).index_select(0, at.parts) * shares.take(at.filled)[:, None]
        # embedding_bag could do both lines, but on an EPYC it slows the products that follow it by a third.
        output = torch.segment_reduce(parts, "sum", offsets=at.offsets, unsafe=True)  # its check would wait for a GPU
        return output.view(rows, heads, -1).to(q.dtype)


if TYPE_CHECKING:
    from onepan.tree.layout import Layout


class Recurrence:
    """The recurrent kernels of one pass. The model calls them in a fixed order, and each has a tensor in the pool."""

    def __init__(self, parts: Sequence[Any], pool: Pool) -> None:
        self._pool, self._calls = pool, 0
        self._sizes = [len(part.ids) for part in parts]
        self._parts: list[tuple[Layout | None, Tensor, Tensor]] = []  # any tree, and the pages to read and to write
        for part in parts:
            if hasattr(part, "tree"):
                pages = to_device([prompt.state[0] for prompt in part.prompts], pool.device)
                self._parts.append((part.tree, pages, pages))
            else:
                before = [row.state_before(position) for row, position in zip(part.rows, part.depth)]
                after = [row.state[0] for row in part.rows]
                self._parts.append((None, to_device(before, pool.device), to_device(after, pool.device)))

    def _read(self, pages: Tensor) -> Tensor | None:
        """Read these pages' states for the current kernel call, or return None if no pass has written any yet."""
        return self._pool.tensors[self._calls][pages] if self._calls < len(self._pool.tensors) else None

    def _write(self, pages: Tensor, states: Tensor) -> None:
        kept = self._pool.tensor(self._calls, states, states.shape[1:])
        kept[pages] = states.to(kept.dtype)

    @torch.compiler.disable
    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        outputs, reach = [], convolution.reach
        for (tree, before, after), x in zip(self._parts, inputs.split(self._sizes, dim=1)):
            if tree and tree.attention:
                last = np.stack([last_tokens(path, reach) for path in tree.paths])
                self._write(after, Rows([last], np.arange(x.shape[1]), x.device).spread(x)[0])
                outputs.append(tree.attention.recurrence.convolve(convolution, x))
                continue
            rows, earlier = x[0].unflatten(0, (len(after), -1)), self._read(before)
            window = torch.cat([x.new_zeros(len(rows), reach, x.shape[2]) if earlier is None else earlier, rows], dim=1)
            self._write(after, window[:, -reach:])
            outputs.append(convolution.run(window, *convolution.weights)[:, reach:].flatten(0, 1)[None])
        self._calls += 1
        return torch.cat(outputs, dim=1)

    @torch.compiler.disable
    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs = []
        for (tree, before, after), *part_inputs in zip(self._parts, *(x.split(self._sizes, dim=1) for x in inputs)):
            if tree and tree.attention:
                output, ends = tree.attention.recurrence.scan_with_states(scan, part_inputs)
                state = torch.stack([ends[segment] for segment in _segments(tree)])
            else:
                output, state = _go_on(
                    scan, [x[0].unflatten(0, (len(after), -1)) for x in part_inputs], self._read(before)
                )
            self._write(after, state)
            outputs.append(output.flatten(0, 1)[None])
        self._calls += 1
        return torch.cat(outputs, dim=1)


def _segments(tree: "Layout") -> np.ndarray:
    """Find the segment of the tree in which each prompt ends."""
    return np.unique([path[-1] for path in tree.paths], return_inverse=True)[1]


def _go_on(scan: Scan, rows: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    if state is None or (scan.forks and rows[0].shape[1] > 1):
        return scan.run(*rows, *scan.weights, state=state)
    outputs = []
    for token in zip(*(x.split(1, dim=1) for x in rows)):
        output, state = scan.step(*token, *scan.weights, state=state)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state
