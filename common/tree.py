"""Examples, and how they become micro-batches: prefix trees in which every token appears once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from common.attention import TreeAttention
from common.world import to_device


class Branch(NamedTuple):
    """Tokens that see each other causally. `is_target[i]`: token i is predicted from those before it."""

    ids: np.ndarray
    is_target: np.ndarray


def branch(ids: Sequence[int] | np.ndarray, first_target: int = 1) -> Branch:
    """A branch whose targets are all tokens from `first_target` on. The first token has nothing to follow."""
    return Branch(np.asarray(ids, np.int64), np.arange(len(ids)) >= max(1, first_target))


@dataclass(frozen=True)
class Example:
    """Branches that stay in one micro-batch: a block's documents, a chat's turns, the two sides of a pair."""

    branches: Sequence[Branch]
    split: int = 0  # in a pair, how many of the branches are the first side's

    @cached_property
    def n_targets(self) -> int:
        return sum(int(b.is_target.sum()) for b in self.branches)

    @cached_property
    def n_tokens(self) -> int:
        return sum(len(b.ids) for b in self.branches)


@dataclass
class Layout:
    """What the model is fed. Places count through `ids` flattened."""

    ids: np.ndarray  # [rows, length]
    positions: np.ndarray | None  # [rows, length]; None for stock rows
    attention: Any  # stands in for each layer's attention; None for stock rows
    paths: list[np.ndarray]  # the places of each branch's tokens
    sources: np.ndarray  # [targets] the place that predicts each target


def _shared(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length


def _sort_key(ids: np.ndarray) -> bytes:
    return ids.astype(">u4").tobytes()


def _sources(branches: Sequence[Branch], paths: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([path[:-1][b.is_target[1:]] for b, path in zip(branches, paths)])


def as_tree(branches: Sequence[Branch]) -> Layout:
    """One row in depth-first order. Once sorted, a branch shares the most with the branch just before it."""
    paths = [np.empty(0, np.int64)] * len(branches)
    last_ids, last_path, size = np.empty(0, np.int64), np.empty(0, np.int64), 0
    ids, positions, twigs = [], [], []
    for index in sorted(range(len(branches)), key=lambda i: _sort_key(branches[i].ids)):
        tokens = branches[index].ids
        shared = _shared(last_ids, tokens)
        new = len(tokens) - shared
        paths[index] = np.concatenate([last_path[:shared], np.arange(size, size + new)])
        if new:
            ids.append(tokens[shared:])
            positions.append(np.arange(shared, len(tokens)))
            twigs.append((paths[index], new))
        last_ids, last_path, size = tokens, paths[index], size + new
    depth = np.concatenate(positions)
    return Layout(np.concatenate(ids)[None], depth[None], TreeAttention(twigs, depth), paths, _sources(branches, paths))


def as_rows(branches: Sequence[Branch]) -> Layout:
    """One row a branch. Padding goes on the right, where a causal model cannot see it."""
    ids = np.zeros((len(branches), max(len(b.ids) for b in branches)), np.int64)
    for row, b in zip(ids, branches):
        row[: len(b.ids)] = b.ids
    paths = [row * ids.shape[1] + np.arange(len(b.ids)) for row, b in enumerate(branches)]
    return Layout(ids, None, None, paths, _sources(branches, paths))


class Batch:
    """One forward pass. Per-target tensors run through the examples, their branches and their targets in order."""

    def __init__(self, examples: Sequence[Example], indices: Sequence[int], device: torch.device) -> None:
        self.examples = list(examples)
        self.indices = list(indices)  # where each example stands in the list that was packed
        self.branches = [b for example in examples for b in example.branches]
        targets = [b.ids[1:][b.is_target[1:]] for b in self.branches]
        lengths = np.array([len(t) for t in targets], np.int64)
        self.target_ids = np.concatenate([np.empty(0, np.int64), *targets])  # on the host
        self.targets = to_device(self.target_ids, device)
        self.lengths = to_device(lengths, device)  # [branches]
        self.owner = to_device(np.arange(len(lengths)).repeat(lengths), device)  # [targets] the branch of each target

    def layout(self, tree: bool) -> Layout:
        # A batch without examples still runs two tokens, with no target, to keep its rank in step with the others.
        return (as_tree if tree else as_rows)(self.branches or [branch([0, 0], first_target=2)])

    def per_branch(self, values: torch.Tensor) -> torch.Tensor:
        """[targets] -> [branches], summed."""
        return values.new_zeros(len(self.branches)).index_add(0, self.owner, values)


def _tree_size(example: Example) -> int:
    rows = sorted((b.ids for b in example.branches), key=_sort_key)
    return example.n_tokens - sum(map(_shared, rows, rows[1:]))


def pack(examples: Sequence[Example], ranks: int, micro_tokens: int, tree: bool = True) -> list[list[list[int]]]:
    """Deal examples into `[rank][micro-batch]` lists of indices. Every rank gets as many lists; some may be empty.

    Sorting puts examples with a common prefix side by side. That order is cut into the fewest rounds that fit
    `micro_tokens`, and then as evenly as it can be, so that one prompt with many samples still uses every rank.
    """
    if tree:
        order = sorted(range(len(examples)), key=lambda i: _sort_key(examples[i].branches[0].ids))
        firsts = [examples[i].branches[0].ids for i in order]
        alone = [_tree_size(examples[i]) for i in order]
        saved = [0, *map(_shared, firsts, firsts[1:])]
    else:
        widths = [max(len(b.ids) for b in example.branches) for example in examples]
        order = sorted(range(len(examples)), key=lambda i: -widths[i])
        alone = [widths[i] * len(examples[i].branches) for i in order]

    def cut(limit: int) -> list[tuple[int, list[int]]]:
        sizes: list[int] = []
        pieces: list[list[int]] = []
        for place, index in enumerate(order):
            if pieces:
                more = alone[place] - saved[place] if tree else widths[pieces[-1][0]] * len(examples[index].branches)
                if sizes[-1] + more <= limit:
                    sizes[-1] += more
                    pieces[-1].append(index)
                    continue
            sizes.append(alone[place])
            pieces.append([index])
        return list(zip(sizes, pieces))

    rounds = max(1, -(-len(cut(micro_tokens)) // ranks))
    low, high = 0, micro_tokens
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(cut(middle)) <= rounds * ranks else (middle + 1, high)
    # Sharded ranks wait for each other in every round, so a round gets pieces of like size.
    pieces = [sorted(piece) for _, piece in sorted(cut(high), reverse=True)]
    pieces += [[] for _ in range(rounds * ranks - len(pieces))]
    return [[pieces[n * ranks + (~rank % ranks if n % 2 else rank)] for n in range(rounds)] for rank in range(ranks)]
