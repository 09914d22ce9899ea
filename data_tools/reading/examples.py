"""A fine-tuning set: rows encoded once, shared among the ranks, kept in flat arrays, and split for evaluation."""

import bisect
import hashlib
import itertools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from safetensors.numpy import load, save

from common.console import progress, say
from common.errors import Failure, require
from common.example import Branch, Example
from common.world import join
from data_tools.reading import chat, rows, shapes
from data_tools.reading.flags import ChatFlags
from data_tools.reading.held_out import hold_out, warn_of_overlap


class _Flat:
    """Examples end to end, at five bytes a token. Their values lie beside them, serialised."""

    def __init__(self) -> None:
        self.ids, self.is_target, self.keys = array("i"), array("b"), bytearray()
        self.branch_ends, self.example_ends, self.row_numbers = array("q", [0]), array("q", [0]), array("q")
        self.values, self.value_ends = bytearray(), array("q", [0])

    def append(self, example: Example, row_number: int) -> None:
        digest = hashlib.blake2b(digest_size=8)
        for b in example.branches:
            ids, is_target = b.ids.astype(np.int32).tobytes(), b.is_target.tobytes()
            self.ids.frombytes(ids)
            self.is_target.frombytes(is_target)
            self.branch_ends.append(len(self.ids))
            digest.update(ids + is_target)
        self.example_ends.append(len(self.branch_ends) - 1)
        self.row_numbers.append(row_number)
        arrays = {f"example/{name}": value for name, value in example.values.items()}
        arrays |= {f"target/{name}": value for name, value in example.target_values.items()}
        if arrays:
            self.values += save({name: np.array(value, order="C") for name, value in arrays.items()})
        self.value_ends.append(len(self.values))
        self.keys += digest.digest()

    def value_bytes(self, index: int) -> bytes:
        return bytes(self.values[self.value_ends[index] : self.value_ends[index + 1]])

    def __getitem__(self, index: int) -> Example:
        spans = itertools.pairwise(self.branch_ends[self.example_ends[index] : self.example_ends[index + 1] + 1])
        branches = [Branch(np.array(self.ids[a:b], np.int64), np.array(self.is_target[a:b], bool)) for a, b in spans]
        values: dict[str, dict[str, np.ndarray]] = {"example": {}, "target": {}}
        stored = self.value_bytes(index)
        for key, value in load(stored).items() if stored else ():
            kind, _, name = key.partition("/")
            values[kind][name] = value
        return Example(branches, values["example"], values["target"])


class Encoded:
    """The usable rows of one source, in the file's order. Each rank encodes its share, and then all have all."""

    def __init__(
        self, spec: str, encode: Callable[[rows.Row], Example | None], notes: Counter[str], columns: Collection[str]
    ) -> None:
        world = join()

        def located(row: rows.Row) -> Example | None:
            try:
                return encode(row)
            except Exception as error:
                if not isinstance(error, Failure):  # which names its row already
                    error.add_note(f"while encoding {row.where}")
                raise

        def my_share() -> tuple[_Flat, Counter[str], int]:
            flat, count = _Flat(), 0
            notes.clear()
            numbered = enumerate(rows.read([spec], columns), 1)
            bar = progress(desc="encoding", unit=" rows", delay=1, leave=False)
            with bar, ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
                while some := list(itertools.islice(numbered, 256)):
                    mine = {n: row for n, row in some if n % world.size == world.rank}
                    # On long rows most time goes to the tokenizer, which runs outside the interpreter's lock.
                    are_long = len(flat.ids) > 100 * len(flat.row_numbers)
                    for n, example in zip(mine, (threads.map if are_long else map)(located, mine.values())):
                        if example:
                            flat.append(example, n)
                    count += len(some)
                    bar.update(len(some))
            return flat, notes, count

        self._parts, all_notes, counts = zip(*world.each(my_share))
        self._starts = [0, *itertools.accumulate(len(part.row_numbers) for part in self._parts)]
        self._order = np.argsort(np.concatenate([np.array(part.row_numbers) for part in self._parts]))
        self.keys = np.frombuffer(b"".join(part.keys for part in self._parts), "<u8")[self._order]
        reasons = "".join(f"; {n:,} {reason}" for reason, n in sorted(sum(all_notes, Counter()).items()))
        require(len(self.keys), f"{spec} has no usable row among its {counts[0]:,}{reasons}")
        say(f"{spec}: {len(self.keys):,} of {counts[0]:,} rows kept{reasons}")

    def _locate(self, index: int) -> tuple[_Flat, int]:
        position = int(self._order[index])
        part = bisect.bisect_right(self._starts, position) - 1
        return self._parts[part], position - self._starts[part]

    def __getitem__(self, index: int) -> Example:
        part, position = self._locate(index)
        return part[position]

    def value_bytes(self) -> Iterator[bytes]:
        """Each example's values, in order; nothing if no example has any."""
        if any(part.values for part in self._parts):
            for part, position in map(self._locate, range(len(self.keys))):
                yield part.value_bytes(position)


class ChatData:
    """`data[row]` for the rows of a Plan over `sizes`, and `held_out`. `encode` turns a row into an example, or None.

    Which rows are held out follows from their tokens alone. The fingerprints cover the examples' values too.
    """

    def __init__(self, cfg: ChatFlags, encoder: chat.Encoder, encode: Callable[[rows.Row], Example | None]) -> None:
        def read(specs: Sequence[str]) -> tuple[list[Encoded], np.ndarray]:
            columns = [*shapes.COLUMNS, *(rows.key(c) for c in (cfg.prompt_column, cfg.completion_column) if c)]
            found = [Encoded(spec, encode, encoder.notes, columns) for spec in specs]
            return found, np.concatenate([np.empty(0, "<u8"), *(one.keys for one in found)])

        rows.items(cfg.data + cfg.eval_data)
        (self._sources, keys), (eval_sources, eval_keys) = read(cfg.data), read(cfg.eval_data)
        if cfg.eval_data:
            warn_of_overlap(keys, eval_keys)
            self._train = np.arange(len(keys))
            self.held_out = [_at(eval_sources, n) for n in range(min(len(eval_keys), cfg.eval_rows or len(eval_keys)))]
        else:
            self._train, held = hold_out(keys, cfg.eval_rows)
            self.held_out = [_at(self._sources, n) for n in held]
        edges = np.cumsum([0, *(len(source.keys) for source in self._sources)])
        self.sizes: list[int] = np.diff(np.searchsorted(self._train, edges)).tolist()
        named = {"data": keys, "eval_data": eval_keys}
        self.fingerprints = {name: hashlib.sha256(k.tobytes()).hexdigest()[:16] for name, k in named.items()}
        for name, sources in (("data", self._sources), ("eval_data", eval_sources)):
            if digest := _values_digest(sources):
                self.fingerprints[f"{name}.values"] = digest
        say(f"the first example, with its [[targets]]:\n{encoder.show(self[0])}\n")

    def __len__(self) -> int:
        return len(self._train)

    def __getitem__(self, row: int) -> Example:
        return _at(self._sources, int(self._train[row]))


def _values_digest(sources: Sequence[Encoded]) -> str | None:
    digest, count = hashlib.sha256(), 0
    for stored in itertools.chain.from_iterable(source.value_bytes() for source in sources):
        digest.update(len(stored).to_bytes(8) + stored)
        count += 1
    return digest.hexdigest()[:16] if count else None


def _at(sources: Sequence[Encoded], index: int) -> Example:
    for source in sources:
        if index < len(source.keys):
            return source[index]
        index -= len(source.keys)
    raise IndexError(index)
