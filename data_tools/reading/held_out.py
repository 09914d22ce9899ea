"""Which rows are evaluated on and never trained on. The choice follows from their content alone."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import TypeVar

import numpy as np

from common.console import say

T = TypeVar("T")


class HeldOut(list[T]):
    """What is evaluated on. `sources` says, for each item, which of --eval-data it came from."""

    def __init__(self, items: Iterable[T] = (), sources: Iterable[str] = ()) -> None:
        super().__init__(items)
        self.sources = list(sources)

    @staticmethod
    def of(specs: Sequence[str], groups: Iterable[Sequence[T]]) -> "HeldOut[T]":
        """A source goes by its file's stem, unless two would then have the same name."""
        stems = [PurePath(spec).name.removesuffix(".gz").rsplit(".", 1)[0] for spec in specs]
        names = stems if len(set(stems)) == len(stems) and all(stems) else specs
        named = [(item, name) for name, group in zip(names, groups) for item in group]
        return HeldOut((item for item, _ in named), (name for _, name in named))

    def only(self, positions: Sequence[int]) -> "HeldOut[T]":
        return HeldOut((self[n] for n in positions), (self.sources[n] for n in positions if self.sources))

    def by_source(self, evaluate: Callable[[Sequence[T]], Mapping[str, float]]) -> dict[str, float]:
        """The figures of all items. With several sources, also those of each, as `source/figure`, which run first."""
        names = dict.fromkeys(self.sources)
        of_sources: dict[str, float] = {}
        for name in names if len(names) > 1 else ():
            figures = evaluate([item for item, source in zip(self, self.sources) if source == name])
            of_sources |= {f"{name}/{figure}": value for figure, value in figures.items()}
        return {**evaluate(self), **of_sources}


def key_of(tokens: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(tokens, digest_size=8).digest(), "little")


def warn_of_overlap(keys: np.ndarray, eval_keys: np.ndarray) -> None:
    if count := int(np.isin(eval_keys, keys).sum()):
        say(f"warning: {count:,} of the {len(eval_keys):,} rows of --eval-data are in --data too, so not held out")


def hold_out(keys: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows to train on and rows to evaluate on, given a hash of each. No copy of a held-out row is trained on."""
    distinct, first = np.unique(keys, return_index=True)
    count = min(most, len(distinct) // 20) if len(distinct) >= 40 else 0
    train = np.flatnonzero(~np.isin(keys, distinct[:count]))
    if count:
        say(f"no --eval-data: {count:,} rows of --data are held out, and {len(train):,} are trained on")
    elif most:
        say(f"no --eval-data, and {len(distinct)} distinct rows are too few to hold any out: there is no evaluation")
    return train, np.sort(first[:count])
