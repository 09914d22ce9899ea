"""Attention over a whole prefix tree in one call of flash attention, on a GPU and in half precision.

Each segment's queries meet the gathered keys of its path. The kernel aligns its causal mask bottom right, so the
segment's last query sees the whole path, and each earlier one a key less.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device
from onepan.tree.sdpa import Rules

MOST_COPIES = 16  # mean copies of a key. Many short segments on a long prefix are left to SDPA, which shares it.


@cache
def kernel() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn  # type: ignore[return-value]


_signature = cache(inspect.signature)


def accepts(argument: str) -> bool:
    """Tell whether the kernel has this argument. That of torch 2.11 lacks `enable_gqa` and `block_table`."""
    return argument in _signature(kernel()).parameters


def suits(q: Tensor, v: Tensor, rules: Rules) -> bool:
    has_kernel = q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] == v.shape[-1] in range(8, 257, 8)
    return has_kernel and not (rules.dropout or rules.softcap or rules.chunk) and rules.sinks is None


class VarlenAttention:
    """Flash attention over `segments`: for each branch in order, its tokens' indices and how many of them are new."""

    def __init__(self, segments: Sequence[tuple[np.ndarray, int]]) -> None:
        self._paths = [path for path, _ in segments]
        self._queries = np.array([new for _, new in segments])
        self._keys = np.array([len(path) for path in self._paths])
        self.copies = self._keys.sum() / self._queries.sum()
        self._tensors: list[Tensor] = []

    def suits(self, q: Tensor, v: Tensor, rules: Rules) -> bool:
        return suits(q, v, rules) and self.copies <= MOST_COPIES

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Attend over the tree: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
        if not self._tensors:
            edges = [np.cumsum([0, *lengths], dtype=np.int32) for lengths in (self._queries, self._keys)]
            self._tensors = [to_device(x, q.device) for x in (*edges, np.concatenate(self._paths))]
        query_edges, key_edges, key_indices = self._tensors
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if self.copies > 1:
            k, v = (x.index_select(0, key_indices) for x in (k, v))
        grouped = {}
        if k.shape[1] != q.shape[1] and accepts("enable_gqa"):
            grouped["enable_gqa"] = True
        elif k.shape[1] != q.shape[1]:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        longest = int(self._queries.max()), int(self._keys.max())
        seen = (window - 1 if window else -1, 0)  # keys to the left of a query's own, and to the right
        inputs = [x.contiguous() for x in (q, k, v)]
        return kernel()(*inputs, query_edges, key_edges, *longest, scale=scale, window_size=seen, **grouped)[None]
