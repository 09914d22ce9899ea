"""What a recipe trains on: token ids, which of them are targets, and any values that its loss needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

FIRST_PICTURE = 2**62  # an id from here on is a picture's, and each of its tokens has it: see images/album.py


def without_pictures(ids: Sequence[int] | np.ndarray) -> list[int]:
    return [token for token in np.asarray(ids).tolist() if token < FIRST_PICTURE]


class Branch(NamedTuple):
    """Tokens that see each other causally. `is_target[i]`: token i is predicted from those before it."""

    ids: np.ndarray
    is_target: np.ndarray


def branch(ids: Sequence[int] | np.ndarray, first_target: int = 1) -> Branch:
    """Make a branch whose targets are all tokens from `first_target` on. The first token is never a target."""
    return Branch(np.asarray(ids, np.int64), np.arange(len(ids)) >= max(1, first_target))


def _numbers(values: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    arrays = {name: np.asarray(value) for name, value in values.items()}
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf":
            raise TypeError(f"an example's value {name!r} must be a number or an array of them, not {values[name]!r}")
    return arrays


@dataclass(frozen=True)
class Example:
    """Branches that stay in one micro-batch: a block's documents, a chat's turns, the two sides of a pair."""

    branches: Sequence[Branch]
    values: Mapping[str, np.ndarray] = field(default_factory=dict)  # each belongs to the whole example
    target_values: Mapping[str, np.ndarray] = field(default_factory=dict)  # each has a row for every target

    @staticmethod
    def of(*sequences: Sequence[int] | np.ndarray, first_target: int = 1) -> "Example":
        """Make an example with a branch for each sequence of ids, and targets from `first_target` on."""
        return Example([branch(ids, first_target) for ids in sequences])

    @staticmethod
    def of_turns(turns: Sequence[Sequence[Sequence[int]]]) -> "Example":
        """Make an example whose targets are the answers of (prompt, answer) pairs.

        A turn that extends the previous one shares its branch.
        """
        branches: list[Branch] = []
        for prompt, answer in turns:
            turn = branch([*prompt, *answer], len(prompt))
            if branches and np.array_equal(branches[-1].ids, prompt[: len(branches[-1].ids)]):
                earlier = branches.pop().is_target
                turn.is_target[: len(earlier)] = earlier
            branches.append(turn)
        return Example(branches)

    def with_branches(self, branches: Sequence[tuple[ArrayLike, ArrayLike]]) -> "Example":
        """Return an example with other (ids, is_target) pairs. It keeps `values`, but not `target_values`."""
        made = [Branch(np.asarray(ids, np.int64), np.asarray(is_target, bool)) for ids, is_target in branches]
        return Example(made, self.values)

    def with_values(self, **values: ArrayLike) -> "Example":
        return Example(self.branches, {**self.values, **_numbers(values)}, self.target_values)

    def with_target_values(self, **values: ArrayLike) -> "Example":
        arrays = _numbers(values)
        for name, array in arrays.items():
            if array.shape[:1] != (self.n_targets,):
                raise ValueError(f"{name!r} has shape {array.shape}, but the example has {self.n_targets} targets")
        return Example(self.branches, self.values, {**self.target_values, **arrays})

    @cached_property
    def n_targets(self) -> int:
        return sum(int(b.is_target.sum()) for b in self.branches)

    @cached_property
    def n_tokens(self) -> int:
        return sum(len(b.ids) for b in self.branches)
