"""Attention over plain rows, in memory that grows with their length and never with its square."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onepan import onednn
from onepan.tree import cpu_attention

CPU_BLOCK, GPU_BLOCK = 2**22, 2**26  # elements of a mask, or of scores, at a time
MIN_QUERIES = 32  # in a block
USUAL_QUERIES = 256  # in a block that skips the keys it cannot see. Fewer would cost more in kernels than they save.
WIDEST_FLASH = 256
MOST_CPU_KEYS = 2048  # for cpu_attention. Its blocks have a shape for each length, which bloats the heap beyond that.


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
    if (
        q.is_cpu
        and k.shape[2] <= MOST_CPU_KEYS
        and onednn.is_used_for(q.dtype)
        and not (rules.dropout or rules.softcap)
    ):
        size = max(MIN_QUERIES, min(USUAL_QUERIES, CPU_BLOCK // (len(q) * q.shape[1] * k.shape[2])))
        return cpu_attention.attend(q, k, v, mask, rules.scale or q.shape[-1] ** -0.5, size)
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
    scores = torch.tanh(q @ k.mT * ((rules.scale or q.shape[-1] ** -0.5) / rules.softcap)) * rules.softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
    return F.dropout(weights, rules.dropout) @ v


def attend_in_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rules: Rules,
    size: int,
    keys_of: Callable[[slice], slice],
    mask_of: Callable[[slice, slice], Tensor],
) -> Tensor:
    """Attend `size` queries at a time. The backward pass recomputes a block's mask and scores, so none is kept."""

    def block(queries: Tensor, k: Tensor, v: Tensor, at: slice) -> Tensor:
        seen = keys_of(at)
        return attend(queries, k[:, :, seen], v[:, :, seen], mask_of(at, seen), rules)

    outputs = []
    for n, queries in enumerate(q.split(size, dim=2)):
        at = slice(n * size, n * size + queries.shape[2])
        outputs.append(checkpoint(block, queries, k, v, at, use_reentrant=False, preserve_rng_state=rules.dropout > 0))
    return torch.cat(outputs, dim=2)
