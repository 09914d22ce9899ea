"""Attention on a CPU, as batched products over blocks of queries. The backward pass computes the weights again.

torch's own kernel multiplies small tiles through MKL, which takes twice as long where oneDNN is fast.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def _stacked(x: Tensor, k: Tensor) -> Tensor:
    """Turn [rows, heads, length, dim] into [rows, key heads, length x heads that share one, dim]."""
    return x.unflatten(1, (k.shape[1], -1)).transpose(2, 3).flatten(2, 3)


def _unstacked(blocks: list[Tensor], q: Tensor) -> Tensor:
    return torch.cat(blocks, dim=2).unflatten(2, (q.shape[2], -1)).transpose(2, 3).flatten(1, 2)


def _weights(
    q: Tensor, k: Tensor, mask: Tensor | None, scale: float, size: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield each block's stacked queries, the keys that they may see, and the weights. The scores are in fp32."""
    length, shared = q.shape[2], q.shape[1] // k.shape[1]
    queries, keys = _stacked(q, k).float() * scale, k.float().contiguous()
    for start in range(0, length, size):
        stop = min(start + size, length)
        at, seen = slice(start * shared, stop * shared), slice(stop if mask is None else None)
        scores = queries[:, :, at].contiguous() @ keys[:, :, seen].mT
        by_query = scores.unflatten(2, (-1, shared))
        if mask is None:
            by_query[..., start:].add_(torch.full((stop - start, stop - start), -torch.inf).triu_(1)[:, None])
        else:
            by_query.add_(torch.where(mask[..., start:stop, None, :], 0, -torch.inf))
        yield at, seen, scores.softmax(-1).to(q.dtype)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, size: int) -> Tensor:
        ctx.save_for_backward(q, k, v, mask)
        ctx.scale, ctx.size = scale, size
        blocks = _weights(q, k, mask, scale, size)
        return _unstacked([weights @ v[:, :, seen].contiguous() for _, seen, weights in blocks], q)

    @staticmethod
    @torch.autocast("cpu", enabled=False)
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, mask = ctx.saved_tensors
        queries, upstream = _stacked(q, k), _stacked(upstream, k)
        d_q, d_k, d_v = [], torch.zeros(k.shape), torch.zeros(v.shape)
        for at, seen, weights in _weights(q, k, mask, ctx.scale, ctx.size):
            d_block = upstream[:, :, at].contiguous()
            d_scores = torch._softmax_backward_data(d_block @ v[:, :, seen].contiguous().mT, weights, -1, q.dtype)
            d_q.append(d_scores @ k[:, :, seen].contiguous())
            d_k[:, :, seen].add_(d_scores.mT @ queries[:, :, at].contiguous())
            d_v[:, :, seen].add_(weights.mT @ d_block)
        return _unstacked(d_q, q).mul_(ctx.scale), d_k.mul_(ctx.scale), d_v, None, None, None


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, size: int) -> Tensor:
    """Attend `size` queries at a time, [rows, heads, length, dim] in and out. Without a mask, it is causal."""
    with torch.autocast("cpu", enabled=False):
        return _Attention.apply(q, k, v, mask, scale, size)
