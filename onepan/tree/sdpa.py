"""Attention over plain rows, in memory that grows with their length and never with its square."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onepan import onednn

CPU_BLOCK, GPU_BLOCK = 2**22, 2**26  # elements of a mask, or of scores, at a time
MIN_QUERIES = 32  # in a block
USUAL_QUERIES = 256  # in a block that skips the keys it cannot see. Fewer would cost more in kernels than they save.
WIDEST_FLASH = 256
MOST_CPU_KEYS = 2048  # for CpuAttention. Its blocks have a shape for each length, which bloats the heap beyond that.


@dataclass(frozen=True)
class Rules:
    """What one layer asks of attention."""

    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None
    varlen: bool = False  # whether the kernel of varlen.py has passed its check
    chunk: int | None = None  # a token sees only its own run of this many positions
    sinks: Tensor | None = None  # [heads] a logit that takes its share of the softmax, and has no value

    @property
    def mask_key(self) -> tuple[int | None, int | None]:
        """A key that is equal for layers that need the same masks."""
        return self.window, self.chunk

    def first_seen(self, position: Any) -> Any:
        """Return the first position, perhaps negative, that a token sees. `position` is a number or an array."""
        if self.chunk:
            return position // self.chunk * self.chunk
        return position - (self.window - 1) if self.window else position * 0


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


class CpuAttention(torch.autograd.Function):
    """Attention as batched products over `size` queries at a time. The backward pass computes the weights again.

    torch's own kernel multiplies small tiles through MKL, which takes twice as long where oneDNN is fast.
    """

    @staticmethod
    @torch.autocast("cpu", enabled=False)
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


def _holds_scores(q: Tensor, v: Tensor, rules: Rules) -> bool:
    """Tell whether no fused kernel applies, so that every head's scores exist in memory."""
    return bool(rules.softcap) or (q.is_cpu and (rules.dropout > 0 or q.shape[-1] != v.shape[-1]))


def block_size(q: Tensor, k: Tensor, v: Tensor, is_masked: bool, rules: Rules) -> int:
    """Return how many queries of each row can attend at a time."""
    copies = q.shape[1] if _holds_scores(q, v, rules) else int(is_masked)
    most = CPU_BLOCK if q.is_cpu else GPU_BLOCK
    size = max(MIN_QUERIES, most // (copies * len(k) * k.shape[2])) if copies else q.shape[2]
    reach = rules.chunk or rules.window
    return min(size, max(USUAL_QUERIES, reach)) if reach and k.shape[2] > 2 * reach else size


def _with_sinks(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rules: Rules) -> Tensor:
    """Attend with a sink as a first key that all see. It lies along an added dimension, where q holds its logit."""
    assert rules.sinks is not None
    width, scale = v.shape[-1], rules.scale or q.shape[-1] ** -0.5
    logits = (rules.sinks / scale).to(q.dtype).view(1, q.shape[1], -1, 1).expand(*q.shape[:3], 1)
    q = F.pad(torch.cat([q, logits], dim=-1), (0, 7, 1 if mask is None else 0, 0))  # kernels take widths in eights
    k, v = (F.pad(x, (0, 8, 1, 0)) for x in (k, v))
    k[:, :, 0, -8] = 1
    plain = Rules(scale, rules.dropout, None, rules.softcap)
    if mask is None:
        return attend(q, k, v, None, plain)[:, :, 1:, :width]
    return attend(q, k, v, F.pad(mask, (1, 0), value=True), plain)[..., :width]


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rules: Rules) -> Tensor:
    """Compute attention, [rows, heads, length, dim] in and out. Without a mask, it is causal."""
    if rules.sinks is not None:
        return _with_sinks(q, k, v, mask, rules)
    scale, is_plain = rules.scale or q.shape[-1] ** -0.5, not (rules.dropout or rules.softcap)
    if q.is_cpu and is_plain and k.shape[2] <= MOST_CPU_KEYS and onednn.is_used_for(q.dtype):
        size = max(MIN_QUERIES, min(USUAL_QUERIES, CPU_BLOCK // (len(q) * q.shape[1] * k.shape[2])))
        return CpuAttention.apply(q, k, v, mask, scale, size)
    # On a GPU only the flash kernel shares key heads; asked elsewhere, SDPA would drop to plain maths.
    suits_flash = mask is None and q.dtype != torch.float32 and q.shape[-1] == v.shape[-1] <= WIDEST_FLASH
    fused_groups = q.is_cpu or (suits_flash and torch.cuda.get_device_capability()[0] >= 8)
    if k.shape[1] != q.shape[1] and (rules.softcap or not fused_groups):
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    if not rules.softcap:
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(
            q, k, v, mask, rules.dropout, is_causal=mask is None, scale=rules.scale, enable_gqa=grouped
        )
    if mask is None:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    scores = torch.tanh(q @ k.mT * (scale / rules.softcap)) * rules.softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
    return F.dropout(weights, rules.dropout) @ v
