"""Branches as a model's input: one row that holds their prefix tree, or one padded row each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from onepan.tree.attention import TreeAttention
from onepan.tree.example import Branch
from onepan.tree.sdpa import Rules


class Attention(Protocol):
    """A replacement for each layer's attention. Its `recurrence` replaces the kernels of recurrent layers."""

    @property
    def depth(self) -> np.ndarray | Tensor:
        """The position of each token that the model is fed."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor: ...

    @property
    def recurrence(self) -> Any: ...


@dataclass
class Layout:
    """The model's input. Indices refer to the flattened `ids`."""

    ids: np.ndarray  # [rows, length]
    positions: np.ndarray | None  # [rows, length]; None for padded rows
    attention: Attention | None  # None likewise
    paths: list[np.ndarray]  # the indices of each branch's tokens
    sources: np.ndarray  # [targets] the index of the token that predicts each target
    tree: TreeAttention | None = None  # the tree that the first tokens form: all of them, except in a sampler's pass

    @property
    def depths(self) -> np.ndarray:
        """The position of each token, without padding."""
        if self.positions is not None:
            return self.positions.ravel()
        return np.concatenate([np.arange(len(path)) for path in self.paths])

    def latest(self, count: int) -> np.ndarray:
        """Index each source and the tokens before it, oldest first, as [targets, count]. An absent token is -1."""
        parents = np.full(self.ids.size + 1, -1)  # the last entry is the parent of -1
        for path in self.paths:
            parents[path[1:]] = path[:-1]
        columns = [self.sources]
        for _ in range(count - 1):
            columns.append(parents[columns[-1]])
        return np.stack(columns[::-1], axis=1)


def shared_length(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def sort_key(ids: np.ndarray) -> bytes:
    return ids.astype(">u8").tobytes()


def _sources(branches: Sequence[Branch], paths: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([path[np.flatnonzero(b.is_target[1:])] for b, path in zip(branches, paths)])


def _before_last_target(b: Branch) -> np.ndarray:
    """Return the ids before the branch's last target, and at least one."""
    return b.ids[: np.flatnonzero(b.is_target).max(initial=1)]


def as_tree(branches: Sequence[Branch], whole: bool = True, shared: bool = True) -> Layout:
    """Lay out branches as one row in depth-first order. Once sorted, each shares the most with the one before it.

    Unless `whole`, a branch stops short of its last target, whose state predicts nothing. Unless `shared`, every
    branch has all of its own tokens.
    """
    rows = [b.ids if whole else _before_last_target(b) for b in branches]
    paths = [np.empty(0, np.int64)] * len(branches)
    last_ids, last_path, size = np.empty(0, np.int64), np.empty(0, np.int64), 0
    ids, positions, segments = [], [], []
    for index in sorted(range(len(branches)), key=lambda i: sort_key(rows[i])):
        tokens = rows[index]
        prefix = shared_length(last_ids, tokens) if shared else 0
        new = len(tokens) - prefix
        paths[index] = np.concatenate([last_path[:prefix], np.arange(size, size + new)])
        if new:
            ids.append(tokens[prefix:])
            positions.append(np.arange(prefix, len(tokens)))
            segments.append((paths[index], new))
        last_ids, last_path, size = tokens, paths[index], size + new
    depth = np.concatenate(positions)
    tree = TreeAttention(segments, depth)
    return Layout(np.concatenate(ids)[None], depth[None], tree, paths, _sources(branches, paths), tree)


def as_rows(branches: Sequence[Branch]) -> Layout:
    """Lay out one row a branch. Padding goes on the right, where a causal model cannot see it."""
    ids = np.zeros((len(branches), max(len(b.ids) for b in branches)), np.int64)
    for row, b in zip(ids, branches):
        row[: len(b.ids)] = b.ids
    paths = [row * ids.shape[1] + np.arange(len(b.ids)) for row, b in enumerate(branches)]
    return Layout(ids, None, None, paths, _sources(branches, paths))
