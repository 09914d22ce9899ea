"""Attention over a prefix tree, as a few batched SDPA calls on CPU and GPU alike.

The tree lies in depth-first order, so a stretch of it can only see itself and the ancestors of its first token.
Each stretch becomes one attention row, and rows of like size run together. The cost follows the examples'
lengths and never the square of the micro-batch.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.tree import varlen
from common.world import to_device


@dataclass(frozen=True)
class Rules:
    """What one layer asks of attention."""

    layer: Hashable
    scale: float | None
    dropout: float
    window: int | None
    softcap: float | None
    varlen: bool = False  # whether the kernel of varlen.py has passed its check


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, rules: Rules) -> Tensor:
    """[rows, heads, length, dim] in and out. No mask means causal."""
    # On a GPU only the flash kernel shares key heads; asked elsewhere, SDPA would drop to plain maths.
    fused_groups = q.is_cpu or (
        mask is None and q.dtype != torch.float32 and torch.cuda.get_device_capability()[0] >= 8
    )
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


def _stack(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Pad each row by repeating its last token."""
    width = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])


class TreeAttention:
    """`segments`: for each branch in order, its tokens' indices and how many of them are new. `depth`: per token."""

    def __init__(self, segments: Sequence[tuple[np.ndarray, int]], depth: np.ndarray) -> None:
        self.depth = depth
        self._varlen = varlen.VarlenAttention(segments)
        self.subtree_end = np.zeros(len(depth), np.int64)
        rows: list[tuple[bool, np.ndarray, int]] = []  # causal?, its keys, how many of the last keys it answers for
        for path, new in segments:
            self.subtree_end[path] = path[-1] + 1
            if 2 * new >= len(path):  # a short prefix is cheaper to attend again than to mask
                rows.append((True, path, new))
            elif rows and not rows[-1][0] and rows[-1][2] + new <= len(rows[-1][1]) - rows[-1][2]:
                _, keys, count = rows.pop()  # short segments share one copy of their long prefix
                rows.append((False, np.concatenate([keys, path[-new:]]), count + new))
            else:
                rows.append((False, path, new))

        alike = defaultdict(list)
        for causal, keys, count in rows:
            queries = keys if causal else keys[-count:]
            alike[causal, (len(queries) - 1).bit_length(), (len(keys) - 1).bit_length()].append((queries, keys, count))
        self.groups = []
        self.answers = np.zeros(len(depth), np.int64)  # where each token's result lands among the groups' outputs
        offset = 0
        for (causal, _, _), members in alike.items():
            all_queries, all_keys = _stack([m[0] for m in members]), _stack([m[1] for m in members])
            for queries, _, count in members:
                self.answers[queries[-count:]] = offset + np.arange(len(queries) - count, len(queries))
                offset += all_queries.shape[1]
            self.groups.append((causal, all_queries, all_keys, np.array([len(m[1]) for m in members])))
        self._indices: list[Tensor] = []
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def _mask(self, group: int, window: int | None, device: torch.device) -> Tensor | None:
        causal, queries, keys, n_keys = self.groups[group]
        if causal:
            if window is None or keys.shape[1] <= window:
                return None
            return torch.ones(keys.shape[1], keys.shape[1], dtype=torch.bool, device=device).tril().triu(1 - window)
        q, k, end, depth, n = (to_device(x, device) for x in (queries, keys, self.subtree_end, self.depth, n_keys))
        real = torch.arange(k.shape[1], device=device) < n[:, None]
        q, k = q[:, :, None], k[:, None, :]
        mask = (k <= q) & (q < end[k]) & real[:, None, :]
        return (mask if window is None else mask & (depth[q] - depth[k] < window))[:, None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        """[1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
        is_plain = not (rules.dropout or rules.softcap)
        if rules.varlen and is_plain and varlen.takes(q, v) and self._varlen.copies <= varlen.MOST_COPIES:
            return self._varlen(q, k, v, rules.scale, rules.window)
        if not self._indices:
            flat = [np.concatenate([np.ravel(group[side]) for group in self.groups]) for side in (1, 2)]
            self._indices = [to_device(x, q.device) for x in (*flat, self.answers)]
        if rules.window not in self._masks:
            self._masks[rules.window] = [self._mask(n, rules.window, q.device) for n in range(len(self.groups))]
        query_indices, key_indices, answers = self._indices

        def grouped(x: Tensor, indices: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
            parts = x[0].transpose(0, 1).index_select(0, indices).split([rows * width for rows, width in shapes])
            return [part.unflatten(0, shape).transpose(1, 2) for part, shape in zip(parts, shapes)]

        query_shapes, key_shapes = [g[1].shape for g in self.groups], [g[2].shape for g in self.groups]
        parts = (
            grouped(q, query_indices, query_shapes),
            grouped(k, key_indices, key_shapes),
            grouped(v, key_indices, key_shapes),
        )
        outputs = [
            attend(queries, keys, values, mask, rules).transpose(1, 2).flatten(0, 1)
            for queries, keys, values, mask in zip(*parts, self._masks[rules.window])
        ]
        return torch.cat(outputs).index_select(0, answers)[None]
