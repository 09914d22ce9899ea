"""Which rows are evaluated on and never trained on. The choice follows from their content alone."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from common.console import say
from data_tools.rows import rows
from onepan.errors import require

T = TypeVar("T")


class HeldOut(list[T]):
    """The items to evaluate on. `sources` says, for each item, which of --eval-data it came from."""

    def __init__(self, items: Iterable[T] = (), sources: Iterable[str] = ()) -> None:
        super().__init__(items)
        self.sources = list(sources)

    @staticmethod
    def of(specs: Sequence[str], groups: Iterable[Sequence[T]]) -> "HeldOut[T]":
        """Join the sources' items. Each source is named by its file's stem, unless two would have the same name."""
        stems = [Path(spec).name.removesuffix(".gz").rsplit(".", 1)[0] for spec in specs]
        names = stems if len(set(stems)) == len(stems) and all(stems) else specs
        named = [(item, name) for name, group in zip(names, groups) for item in group]
        return HeldOut((item for item, _ in named), (name for _, name in named))

    def only(self, positions: Sequence[int]) -> "HeldOut[T]":
        return HeldOut((self[n] for n in positions), (self.sources[n] for n in positions if self.sources))

    def by_source(self, evaluate: Callable[[Sequence[T]], Mapping[str, float]]) -> dict[str, float]:
        """Evaluate all items, adding their count `n`. Several sources are first run alone, for `source/metric`."""

        def counted(items: Sequence[T]) -> dict[str, float]:
            metrics = evaluate(items) if items else {}
            return {**metrics, "n": len(items)} if metrics else {}

        names = dict.fromkeys(self.sources)
        of_sources: dict[str, float] = {}
        for name in names if len(names) > 1 else ():
            metrics = counted([item for item, source in zip(self, self.sources) if source == name])
            of_sources |= {f"{name}/{metric}": value for metric, value in metrics.items()}
        return counted(self) | of_sources


def key_of(tokens: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(tokens, digest_size=8).digest(), "little")


def first_groups(hashes: np.ndarray, sizes: np.ndarray, wanted: float, largest: float) -> np.ndarray:
    """Return the hashes of the first groups whose sizes add up to `wanted`, skipping any above `largest`."""
    hashes, sizes = hashes[sizes <= largest], sizes[sizes <= largest]
    return hashes[sizes.cumsum() - sizes < wanted]


class Split:
    """The sources to train and to evaluate on. `old_rules` keeps the split of a stored run that began under them."""

    def __init__(self, data: Sequence[str], eval_data: Sequence[str], most: int, old_rules: bool = False) -> None:
        self._most, self._old_rules = most, old_rules
        if old_rules:
            self.data, self.eval_data = list(map(_read_whole, data)), list(map(_read_whole, eval_data))
        else:
            self.data = list(data)
            self.eval_data = rows.for_evaluation(eval_data) or rows.test_splits(data)
        self._names = eval_data or self.eval_data
        rows.items(self.data + self.eval_data)  # a wrong name fails before any reading

    def choose(self, prompts: Sequence[np.ndarray], keys: Sequence[np.ndarray]) -> tuple[np.ndarray, HeldOut[int]]:
        """Choose the rows to train on and those to evaluate on, numbered through `data` and then `eval_data`.

        For each source, `prompts` has a hash of each row's prompt, and `keys` one of the whole row.
        """
        edges = np.cumsum([0, *map(len, keys)])[len(self.data) :]
        all_keys = np.concatenate(keys)
        groups = all_keys if self._old_rules else np.concatenate(prompts)
        if not self.eval_data:
            return self._held_out_of_data(groups, all_keys)
        samples = map(self._sample, self.eval_data, edges[:-1], edges[1:])
        held_out = HeldOut.of(self._names, samples)
        return np.arange(edges[0]) if self._old_rules else _unseen(groups, all_keys, edges[0]), held_out

    def _sample(self, spec: str, start: int, stop: int) -> list[int]:
        count = min(self._most or stop, stop - start)
        if self._old_rules:
            return list(range(start, start + count))
        some = f"a random sample (seed 0) of {count:,}, as --eval-rows says, of " * bool(count < stop - start)
        say(f"{spec}: evaluating on {some}its {stop - start:,} rows")
        return sorted((start + np.random.RandomState(0).permutation(stop - start)[:count]).tolist())

    def _held_out_of_data(self, groups: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, HeldOut[int]]:
        """Hold out whole groups, in the order of their hashes, until they have a twentieth of the distinct rows."""
        distinct = np.sort(np.unique(keys, return_index=True)[1])
        wanted = min(self._most, len(distinct) // 20) if len(distinct) >= 40 else 0
        hashes, sizes = np.unique(groups[distinct], return_counts=True)
        is_held = np.isin(groups, first_groups(hashes, sizes, wanted, largest=len(distinct) // 10))
        train, held = np.flatnonzero(~is_held), distinct[is_held[distinct]][: self._most]
        if len(held):
            say(f"no --eval-data: {len(held):,} rows of --data are held out, and {len(train):,} are trained on")
        elif self._most:
            say("no --eval-data, and --data has too few distinct prompts to hold any out: there is no evaluation")
        return train, HeldOut(held.tolist())


def _read_whole(spec: str) -> str:
    """Return the spec that the old rules read: every file, since they knew only the splits of `save_to_disk`."""
    is_saved = Path(spec, "dataset_dict.json").expanduser().exists()
    return rows.with_split(spec, "train" if is_saved else "all") or spec


def _unseen(prompts: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
    """Return those of the first `count` rows whose prompt is in none of the remaining, held-out rows."""
    hashes = prompts if (prompts != prompts[0]).any() else keys  # all rows may have one prompt, as in "Write a poem"
    train = np.flatnonzero(~np.isin(hashes[:count], hashes[count:]))
    require(len(train), "every prompt of --data is also in --eval-data, so none is left to train on")
    if dropped := count - len(train):
        say(f"{dropped:,} rows of --data are dropped from training, since their prompts are held out")
    return train
