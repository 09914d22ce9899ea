"""The memory of the sampler's cache, and attention that reads keys and values where they lie in it."""

import heapq
import math
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onepan.errors import log
from onepan.model import check
from onepan.tree import varlen
from onepan.tree.sdpa import Rules

CPU_PAGE, GPU_PAGE = 64, 256  # tokens. Paged flash attention takes only multiples of 256.
# Padding rows write to the first page. The second stays zero: it is the recurrent state before any token.
SCRATCH, BLANK, FIRST = range(3)


class Pool:
    """Pages of `size` tokens. A page is one index into all `tensors`, and its holder keeps a list of such indices."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self.tensors: list[Tensor] = []  # each [capacity, ...], and uninitialised where no token has been written
        self.capacity = self._opened = FIRST  # the pages that exist, and those that have ever been given out
        self.limit = math.inf  # the pages that the budget allows
        self._free: list[int] = []  # a heap, since a CPU's untouched memory costs nothing

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    @property
    def page_bytes(self) -> int:
        return sum(tensor[0].nbytes for tensor in self.tensors)

    def reserve(self, capacity: int) -> None:
        """Enlarge the tensors to hold this many pages. A page keeps its index."""
        for n, tensor in enumerate(self.tensors if capacity > self.capacity else ()):
            self.tensors[n] = tensor.new_empty(capacity, *tensor.shape[1:])
            self.tensors[n][: self._opened] = tensor[: self._opened]
        self.capacity = max(capacity, self.capacity)

    def fit(self, pages: list[int], tokens: int) -> None:
        """Lengthen or shorten a holder's list to what so many tokens need."""
        while len(pages) > self.pages_for(tokens):
            heapq.heappush(self._free, pages.pop())
        while len(pages) < self.pages_for(tokens):
            if not self._free:
                if self._opened == self.capacity:  # a later turn has come, or one row alone is over the limit
                    self.reserve(max(self.capacity + 1, int(min(2 * self.capacity, self.limit))))
                self._free.append(self._opened)
                self._opened += 1
            pages.append(heapq.heappop(self._free))

    def tensor(self, n: int, like: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the nth tensor, which is created on first use with pages of this `shape`."""
        if n == len(self.tensors):
            self.tensors.append(like.new_empty(self.capacity, *shape))
            self.tensors[n][:FIRST] = 0
        return self.tensors[n]


class Layer(NamedTuple):
    """One layer's part of the pool. Both tensors are indexed [page, token, key head, dim]."""

    keys: Tensor
    values: Tensor
    uses_flash: bool

    @classmethod
    def of(cls, pool: Pool, n: int, k: Tensor, v: Tensor, uses_flash: bool) -> "Layer":
        """Find the nth layer's. Without flash attention, a page's keys are stored with the tokens last."""
        _, heads, _, dim = k.shape
        keys = pool.tensor(2 * n, k, (pool.size, heads, dim) if uses_flash else (heads, dim, pool.size))
        values = pool.tensor(2 * n + 1, v, (pool.size, heads, v.shape[3]))
        return cls(keys if uses_flash else keys.permute(0, 3, 1, 2), values, uses_flash)

    def write(self, pages: Tensor, offsets: Tensor, k: Tensor, v: Tensor) -> None:
        """Store k and v, [1, key heads, tokens, dim], with a page and an offset for each token."""
        self.keys[pages, offsets] = k[0].transpose(0, 1)
        self.values[pages, offsets] = v[0].transpose(0, 1)


class _Lookups(NamedTuple):
    keys: Tensor  # [rows x heads x pages, dim] rows of the keys, each with one dimension of a page's tokens
    values: Tensor  # [rows x heads, tokens] rows of the values
    is_hidden: Tensor  # [rows, 1, tokens]


class PagedAttention:
    """Attention for one query a row, at `positions`, over the pages in its row of `table`. It never asks the host."""

    def __init__(self, table: Tensor, positions: Tensor) -> None:
        self.table, self.positions = table, positions
        self._by_kind: dict[Hashable, _Lookups] = {}

    def __call__(self, q: Tensor, layer: Layer, rules: Rules) -> Tensor:
        """Attend, [rows, heads, dim] in and out."""
        return (self._flash if layer.uses_flash else self._plain)(q, layer, rules)

    @cached_property
    def _flash_indices(self) -> list[Tensor]:
        edges = torch.arange(len(self.table) + 1, device=self.table.device)
        return [x.int().contiguous() for x in (edges, self.positions + 1, self.table)]

    def _flash(self, q: Tensor, layer: Layer, rules: Rules) -> Tensor:
        edges, lengths, table = self._flash_indices
        is_fa3 = torch.nn.attention.current_flash_attention_impl() == "FA3"
        key_edges = None if is_fa3 else edges  # which FA2 demands and ignores, and FA3 refuses
        longest = table.shape[1] * layer.keys.shape[1]
        seen = (rules.window - 1 if rules.window else -1, 0)
        options = dict(scale=rules.scale, window_size=seen, enable_gqa=True, seqused_k=lengths, block_table=table)
        return varlen.kernel()(q.contiguous(), layer.keys, layer.values, edges, key_edges, 1, longest, **options)

    def _lookups(self, heads: int, layer: Layer, rules: Rules) -> _Lookups:
        def count(n: int) -> Tensor:
            return torch.arange(n, device=self.table.device, dtype=torch.int32)

        _, size, key_heads, dim = layer.keys.shape
        position, width = self.positions[:, None], self.table.shape[1]
        if reach := rules.chunk or rules.window:
            width = min(width, reach // size + 2)
        first = rules.first_seen(position).clamp(min=0)
        tokens = first // size * size + count(width * size)
        written = tokens.minimum(position)  # a later slot may hold a NaN, which a weight of 0 would not hide
        pages = self.table.gather(1, written // size).int()
        key_head = count(heads)[:, None] // (heads // key_heads)
        keys = (pages[:, None, ::size] * key_heads + key_head).view(-1, 1) * dim + count(dim)
        values = (pages * size + written.int() % size)[:, None] * key_heads + key_head
        return _Lookups(keys, values.flatten(0, 1), ((tokens < first) | (tokens > position))[:, None])

    def _plain(self, q: Tensor, layer: Layer, rules: Rules) -> Tensor:
        """Compute both products as weighted sums of looked-up rows, which needs no copy of a row's keys or values."""
        rows, heads, dim = q.shape
        if (kind := (heads, layer.keys.shape, rules.mask_key)) not in self._by_kind:
            self._by_kind[kind] = self._lookups(heads, layer, rules)
        at = self._by_kind[kind]
        q = (q * (rules.scale or dim**-0.5))[:, :, None].expand(-1, -1, len(at.keys) // (rows * heads), -1)
        keys = layer.keys.permute(0, 2, 3, 1).flatten(0, 2)
        scores = F.embedding_bag(at.keys, keys, mode="sum", per_sample_weights=q.reshape(-1, dim)).view(rows, heads, -1)
        if rules.softcap:
            scores = torch.tanh(scores.float() / rules.softcap) * rules.softcap
        weights = scores.masked_fill_(at.is_hidden, -torch.inf).softmax(-1)
        if rules.sinks is not None:
            weights = weights * torch.sigmoid(scores.float().logsumexp(-1) - rules.sinks)[..., None]
        weights = weights.to(q.dtype).flatten(0, 1)
        output = F.embedding_bag(at.values, layer.values.flatten(0, 2), mode="sum", per_sample_weights=weights)
        return output.view(rows, heads, -1)


def suits_flash(q: Tensor, v: Tensor, rules: Rules) -> bool:
    """Tell whether a layer with these queries and values, [1, heads, tokens, dim], can use paged flash attention."""
    if not (rules.varlen and varlen.suits(q, v, rules) and varlen.accepts("block_table")):
        return False
    return _flash_agrees(q.shape[1], v.shape[1], q.shape[3], bool(rules.window), q.dtype, q.device)


@cache
def _flash_agrees(
    heads: int, key_heads: int, dim: int, has_window: bool, dtype: torch.dtype, device: torch.device
) -> bool:
    """Compare flash attention with the plain kind in fp32, for rows that end early in a page, late, and beyond it."""
    random = torch.Generator().manual_seed(0)
    q = torch.randn(3, heads, dim, generator=random).to(device)
    pool = torch.randn(2, 4, GPU_PAGE, key_heads, dim, generator=random).to(device)
    table = torch.tensor([[2, SCRATCH], [3, SCRATCH], [3, 1]], device=device)
    attention = PagedAttention(table, torch.tensor([2, GPU_PAGE - 1, GPU_PAGE + 1], device=device))
    rules = Rules(None, 0.0, check.VARLEN_WINDOW if has_window else None, None)
    flash = Layer(pool[0].to(dtype), pool[1].to(dtype), uses_flash=True)
    expected = attention(q, Layer(pool[0], pool[1], uses_flash=False), rules)
    if reason := check.difference(lambda: ([attention(q.to(dtype), flash, rules)], [expected])):
        log.warning(f"decoding runs without paged flash attention: {reason}")
    return not reason
