"""A fine-tuning set: each row's example in the cache, and the split for evaluation."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute
from safetensors.numpy import load, save

from common.console import say
from common.fingerprint import Fingerprint
from common.flags import Flags
from data_tools.chat import shapes
from data_tools.chat.encoder import Encoder
from data_tools.chat.flags import ChatFlags
from data_tools.rows import rows
from data_tools.rows.row import Row, counted
from data_tools.sets import batches
from data_tools.sets.cache import Cached, fingerprint_files
from data_tools.sets.held_out import HeldOut, Split, key_of
from onepan.errors import require
from onepan.tree.example import FIRST_PICTURE, Branch, Example

Encode = Callable[[Row], Example | None]
Titles = Callable[[Example], Sequence[str]]

# The branches lie end to end, at five bytes a token, or nine in an example with pictures.
_SCHEMA = pyarrow.schema(
    dict.fromkeys(("key", "prompt"), pyarrow.uint64())
    | {"file": pyarrow.int32(), "place": pyarrow.string()}  # no path, so that a moved file is still in the cache
    | dict.fromkeys(("ids", "is_target", "lengths", "values"), pyarrow.binary())
)


def _record(encoder: Encoder, encode: Encode, files: Mapping[str, int], row: Row) -> dict[str, Any] | None:
    encoder.last_prompt = ""
    example = encode(row)
    if not example or not encoder.accepts(row):
        return None
    dtype = np.dtype(np.int64 if any(b.ids.max(initial=0) >= FIRST_PICTURE for b in example.branches) else np.int32)
    ids = [b.ids.astype(dtype).tobytes() for b in example.branches]
    is_target = [b.is_target.tobytes() for b in example.branches]
    arrays = {f"example/{name}": value for name, value in example.values.items()}
    arrays |= {f"target/{name}": value for name, value in example.target_values.items()}
    key = key_of(b"".join(map(bytes.__add__, ids, is_target)))
    n_asked = example.branches[0].is_target.argmax()
    prompt = encoder.last_prompt.encode() or (ids[0][: dtype.itemsize * n_asked] if n_asked > 1 else b"")
    file, _, place = row.where.rpartition(", ")
    return {
        "file": files.get(file, 0),
        "place": place,
        "key": key,
        "prompt": key_of(prompt) if prompt else key,
        "ids": b"".join(ids),
        "is_target": b"".join(is_target),
        "lengths": np.array([len(b.ids) for b in example.branches], np.int32).tobytes(),
        "values": save({name: np.array(value, order="C") for name, value in arrays.items()}) if arrays else b"",
    }


def _example(record: dict[str, Any]) -> Example:
    edges = np.cumsum(np.frombuffer(record["lengths"], np.int32))[:-1]
    ids = np.split(batches.ids_in(record["ids"], len(record["is_target"])).astype(np.int64), edges)
    is_target = np.split(np.frombuffer(record["is_target"], bool).copy(), edges)
    values: dict[str, dict[str, np.ndarray]] = {"example": {}, "target": {}}
    for path, value in load(record["values"]).items() if record["values"] else ():
        kind, _, name = path.partition("/")
        values[kind][name] = value
    return Example(list(map(Branch, ids, is_target)), values["example"], values["target"])


class Encoded(Cached):
    """The usable rows of one source, in the file's order."""

    def __init__(self, job: batches.Job, cache_dir: str | None) -> None:
        super().__init__(job, cache_dir)
        table, n_read, reasons, _ = self.records
        self.keys, self.prompts = table["key"].to_numpy(), table["prompt"].to_numpy()
        self._columns = {name: table[name] for name in table.column_names}
        require(len(self.keys), f"{job.spec} has no usable row among its {n_read:,}{counted(reasons)}")
        say(f"{job.spec}: {len(self.keys):,} of {n_read:,} rows kept{counted(reasons)}")
        self.say_dropped()

    def __getitem__(self, index: int) -> Example:
        return _example({name: column[index].as_py() for name, column in self._columns.items()})

    def where(self, index: int) -> str:
        return f"{self.files[self._columns['file'][index].as_py()]}, {self._columns['place'][index].as_py()}"

    @property
    def lengths(self) -> np.ndarray:
        return pyarrow.compute.binary_length(self._columns["is_target"]).to_numpy()

    def id_arrays(self) -> Iterator[np.ndarray]:
        return map(batches.ids_in, batches.each(self._columns["ids"]), self.lengths)

    def value_bytes(self) -> Iterator[bytes]:
        """Yield each example's serialised values in order, or nothing if no example has any."""
        if any(batches.each(self._columns["values"])):
            yield from batches.each(self._columns["values"])


class ChatData:
    """A fine-tuning set: `data[row]` for a Plan over `sizes`, and `held_out`.

    A recipe's own `encode` returns a row's example, or None. Which rows are held out follows from their prompts alone.
    The fingerprints cover the examples' values too. `titles` names each branch of the example that is printed.
    """

    def __init__(
        self, cfg: ChatFlags, encoder: Encoder, encode: Encode | None = None, titles: Titles | None = None
    ) -> None:
        columns = shapes.columns_with(cfg.prompt_column, cfg.completion_column)
        convert = partial(_record, encoder, encode or (lambda row: encoder.example(encoder.conversation(row))))
        inputs: object = None if encode or encoder.is_edited else encoder.settings()
        if cfg.cache_examples:
            of_training = {field.name for field in fields(Flags)} - {"seed", "data", "eval_data"}
            of_training.add("picture_processor")  # a source with pictures adds its settings to the key itself
            inputs = encoder.settings(), {name: x for name, x in vars(cfg).items() if name not in of_training}
        split = Split(cfg.data, cfg.eval_data, cfg.eval_rows, encoder.old_rules)
        pictures, specs = encoder.pictures if encoder.takes_pictures else None, split.data + split.eval_data
        sources = []
        for spec in specs:
            files = {str(file): n for n, file in enumerate(rows.resolve(spec))}
            job = batches.Job(spec, columns, partial(convert, files), _SCHEMA, encoder.notes, inputs, pictures)
            sources.append(Encoded(job, cfg.cache_dir))
        self.sources = {spec: source.stamp for spec, source in zip(split.data, sources)}
        self._train, held = split.choose([one.prompts for one in sources], [one.keys for one in sources])
        places = (_at(sources, n) for n in held)
        self.held_out = HeldOut((source[index] for source, index in places), held.sources)
        self._sources, eval_sources = sources[: len(cfg.data)], sources[len(cfg.data) :]
        encoder.give_rows_to(ids for one in sources for ids in one.id_arrays())
        edges = np.cumsum([0, *(len(source.keys) for source in self._sources)])
        self.sizes: list[int] = np.diff(np.searchsorted(self._train, edges)).tolist()
        self.fingerprints = _fingerprints("data", self._sources) | _fingerprints("eval_data", eval_sources)
        _show("the first example, with its [[targets]]", self[0], encoder, titles)
        if cfg.dry_run:
            most_turns = max(map(self.__getitem__, range(min(len(self), 1000))), key=_answers)
            if _answers(most_turns) > _answers(self[0]):
                _show("an example with more turns", most_turns, encoder, titles)

    def __len__(self) -> int:
        return len(self._train)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each row."""
        return np.concatenate([source.lengths for source in self._sources])[self._train]

    def __getitem__(self, row: int) -> Example:
        source, index = _at(self._sources, int(self._train[row]))
        return source[index]

    def where(self, row: int) -> str:
        source, index = _at(self._sources, int(self._train[row]))
        return source.where(index)


def _answers(example: Example) -> int:
    return sum(int((np.diff(branch.is_target.astype(int)) > 0).sum()) for branch in example.branches)


def _show(heading: str, example: Example, encoder: Encoder, titles: Titles | None) -> None:
    shown = [encoder.show(Example([branch])) for branch in example.branches]
    if titles:
        shown = [f"{title}:\n{text}" for title, text in zip(titles(example), shown)]
    say(f"{heading}:\n" + "\n---\n".join(shown) + "\n")


def _fingerprints(flag: str, sources: Sequence[Encoded]) -> dict[str, str]:
    tokens = hashlib.sha256(b"".join(source.keys.tobytes() for source in sources)).hexdigest()[:16]
    found: dict[str, str] = {flag: Fingerprint(tokens, files=fingerprint_files(sources))}
    values = hashlib.sha256()
    for stored in itertools.chain.from_iterable(source.value_bytes() for source in sources):
        values.update(len(stored).to_bytes(8) + stored)
    if values.digest() != hashlib.sha256().digest():
        found[f"{flag}.values"] = values.hexdigest()[:16]
    return found


def _at(sources: Sequence[Encoded], index: int) -> tuple[Encoded, int]:
    for source in sources:
        if index < len(source.keys):
            return source, index
        index -= len(source.keys)
    raise IndexError(index)
