"""Attention over a prefix tree, as a few batched SDPA calls on CPU and GPU alike.

The tree lies in depth-first order, so a stretch of it can only see itself and the ancestors of its first token.
Each stretch becomes one attention row, and rows of similar size run together. The cost follows the examples'
lengths and never the square of the micro-batch.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onepan.group import to_device
from onepan.tree import sdpa
from onepan.tree.sdpa import Rules

if TYPE_CHECKING:
    from onepan.tree.recurrence import TreeRecurrence
    from onepan.tree.varlen import VarlenAttention

ALL = slice(None)
ALIKE = 1.25  # rows run together, padded, if their lengths are within this factor


def _size_class(tokens: np.ndarray) -> int:
    return int(math.log(len(tokens), ALIKE))


def _rounded_up(count: int) -> int:
    """Round to 4 binary digits, so that blocks have few shapes. oneDNN keeps memory for each shape that it meets."""
    step = 2 ** max(0, count.bit_length() - 4)
    return math.ceil(count / step) * step


def _stack(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Pad each row by repeating its last token."""
    width = max(map(len, rows))
    return np.stack([row[np.minimum(np.arange(width), len(row) - 1)] for row in rows])


def _in_groups(x: Tensor, indices: Tensor, groups: Sequence[np.ndarray]) -> list[Tensor]:
    """Lay out [1, heads, tokens, dim] as each group's [rows, heads, length, dim]. `indices` joins the groups."""
    parts = x.squeeze(0).transpose(0, 1).index_select(0, indices).split([group.size for group in groups])
    return [part.unflatten(0, group.shape).transpose(1, 2) for part, group in zip(parts, groups)]


class TreeAttention:
    """Attention over one tree, whose tokens have the positions `depth`.

    `segments` has, for each branch in order, its tokens' indices and how many of them are new.
    """

    def __init__(self, segments: Sequence[tuple[np.ndarray, int]], depth: np.ndarray) -> None:
        self.segments, self.depth = segments, depth
        self._run_ends: dict[bool, np.ndarray] = {}  # the last token that each sees, by whether a layer has a window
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
            alike[causal, _size_class(queries), _size_class(keys)].append((queries, keys, count))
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
        self._masks: dict[Hashable, Tensor] = {}  # those that are small enough to keep for the next layers

    def see_both_ways(self, is_marked: np.ndarray, only_in_windows: bool) -> None:
        """Let the tokens of each marked run see all of that run. No branch may fork or end inside one."""
        ends = np.flatnonzero(~(is_marked & np.append(is_marked[1:], False)))
        last_seen = ends[np.searchsorted(ends, np.arange(len(is_marked)))]
        self._run_ends = {True: last_seen} if only_in_windows else {True: last_seen, False: last_seen}

    def _is_one_way(self, rules: Rules) -> bool:
        return bool(rules.window) not in self._run_ends

    def _last_seen(self, tokens: np.ndarray, rules: Rules) -> np.ndarray:
        return tokens if self._is_one_way(rules) else self._run_ends[bool(rules.window)][tokens]

    @cached_property
    def recurrence(self) -> "TreeRecurrence":
        """The same tree for recurrent layers."""
        from onepan.tree.recurrence import TreeRecurrence

        return TreeRecurrence(self.segments)

    @cached_property
    def _varlen(self) -> "VarlenAttention":
        from onepan.tree.varlen import VarlenAttention

        return VarlenAttention(self.segments)

    def _mask(self, group: int, rules: Rules, device: torch.device, at: slice = ALL, seen: slice = ALL) -> Tensor:
        """Build the mask of which of a group's keys `seen` its queries `at` may see."""
        causal, queries, keys, n_keys = self.groups[group]
        columns = torch.arange(keys.shape[1], device=device)
        if causal and self._is_one_way(rules):
            q, k = columns[at, None], columns[seen]
            return (k <= q) & (k >= rules.first_seen(q))
        arrays = queries[:, at, None], keys[:, None, seen], self.subtree_end, self.depth, n_keys[:, None, None]
        q, k, end, depth, count = (to_device(x, device) for x in arrays)
        last = q if self._is_one_way(rules) else to_device(self._last_seen(queries[:, at, None], rules), device)
        is_ancestor = (k <= last) & (q < end[k]) & (columns[seen] < count)
        return (is_ancestor & (depth[k] >= rules.first_seen(depth[q])))[:, None]

    def _attend_block(self, group: int, q: Tensor, k: Tensor, v: Tensor, rules: Rules, at: slice) -> Tensor:
        """Attend with a group's queries `at`, over only the keys that they may see."""
        _, queries, keys, _ = self.groups[group]
        first = max(0, rules.first_seen(self.depth[queries[:, at]].min()))  # no key stands before its own position
        stop = (keys <= self._last_seen(queries[:, at][:, -1:], rules)).sum(1).max()
        seen = slice(first, first + _rounded_up(int(stop - first)))
        return sdpa.attend(q, k[:, :, seen], v[:, :, seen], self._mask(group, rules, q.device, at, seen), rules)

    def _attend(self, group: int, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        is_masked = not (self.groups[group][0] and self._is_one_way(rules)) or rules.first_seen(k.shape[2] - 1) > 0
        size = sdpa.block_size(q, k, v, is_masked, rules)
        if size < q.shape[2]:  # the backward pass recomputes a block's mask and scores, so none is kept
            block = partial(checkpoint, self._attend_block, use_reentrant=False, preserve_rng_state=rules.dropout > 0)
            blocks = enumerate(q.split(size, dim=2))
            return torch.cat([block(group, x, k, v, rules, slice(n * size, (n + 1) * size)) for n, x in blocks], dim=2)
        if is_masked and (group, rules.mask_key) not in self._masks:
            self._masks[group, rules.mask_key] = self._mask(group, rules, q.device)
        return sdpa.attend(q, k, v, self._masks.get((group, rules.mask_key)), rules)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        """Attend over the tree: [1, heads, tokens, dim] in, [1, tokens, heads, dim] out."""
        if rules.varlen and self._is_one_way(rules) and self._varlen.suits(q, v, rules):
            return self._varlen(q, k, v, rules.scale, rules.window)
        _, queries, keys, _ = zip(*self.groups)
        if not self._indices:
            self._indices = [to_device(np.concatenate(x, axis=None), q.device) for x in (queries, keys, [self.answers])]
        at_queries, at_keys, answers = self._indices
        groups = zip(_in_groups(q, at_queries, queries), _in_groups(k, at_keys, keys), _in_groups(v, at_keys, keys))
        outputs = [self._attend(n, x, k, v, rules).transpose(1, 2).flatten(0, 1) for n, (x, k, v) in enumerate(groups)]
        return torch.cat(outputs).index_select(0, answers)[None]
