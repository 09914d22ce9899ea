"""Prompts to train on: each row's problem in the cache, and the split for evaluation."""

import datetime
import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

import msgpack
import numpy as np
import pyarrow

from common.console import say
from common.fingerprint import Fingerprint
from data_tools.chat import shapes
from data_tools.chat.encoder import Encoder
from data_tools.chat.flags import PromptFlags
from data_tools.rows import rows
from data_tools.rows.cells import PICTURE_COLUMNS, pictures_of
from data_tools.rows.row import Row, key
from data_tools.sets import batches, prompts
from data_tools.sets.cache import Cached, fingerprint_files
from data_tools.sets.held_out import HeldOut, Split, key_of
from data_tools.sets.prompts import Problem
from onepan.tree.example import Example

_SCHEMA = pyarrow.schema(
    {
        "key": pyarrow.uint64(),
        "prompt": pyarrow.uint64(),  # a hash of its words
        "ids": pyarrow.binary(),
        "length": pyarrow.int64(),
        "has_answer": pyarrow.bool_(),
        "names": pyarrow.string(),  # of the row's columns, as JSON
        "stated": pyarrow.binary(),  # the columns as the fingerprint takes them
        "rest": pyarrow.binary(),  # the problem's other fields, as MessagePack
    }
)
# What a column may hold and MessagePack cannot, with the way back from its text. Any other type stays text.
_TYPES: dict[type, Callable[[str], Any]] = {
    int: int,
    Decimal: Decimal,
    datetime.datetime: datetime.datetime.fromisoformat,
    datetime.date: datetime.date.fromisoformat,
    datetime.time: datetime.time.fromisoformat,
    datetime.timedelta: lambda text: datetime.timedelta(seconds=float(text)),
}


def _tagged(value: Any) -> Any:
    text = str(value.total_seconds() if isinstance(value, datetime.timedelta) else value)
    code = next((code for code, kind in enumerate(_TYPES) if isinstance(value, kind)), None)
    return text if code is None else msgpack.ExtType(code, text.encode())


def _untagged(code: int, text: bytes) -> Any:
    return list(_TYPES.values())[code](text.decode())


def _record(reader: prompts.Reader, row: Row) -> dict[str, Any] | None:
    problem = reader.problem(row)
    if problem is None:
        return None
    rest = [problem.prompt, problem.columns, problem.answers, problem.where]
    stated = problem.columns
    if pictures_of(row):  # which the ids stand for
        stated = {name: cell for name, cell in stated.items() if key(name) not in PICTURE_COLUMNS}
    return {
        "key": key_of(problem.ids.tobytes()),
        "prompt": key_of(reader.encoder.last_prompt.encode()),
        "ids": problem.ids.tobytes(),
        "length": len(problem.ids),
        "has_answer": bool(problem.answer),
        "names": json.dumps(list(problem.columns)),
        "stated": json.dumps(stated, default=str, sort_keys=True).encode(),
        "rest": msgpack.packb(rest, default=_tagged, unicode_errors="surrogatepass"),
    }


class Problems(Sequence[Problem]):
    """The problems at some `positions` of a table, in rising order. Each is read when it is asked for."""

    def __init__(self, table: pyarrow.Table, positions: np.ndarray) -> None:
        self._positions = positions
        self._ids, self._lengths, self._rest = table["ids"], table["length"], table["rest"]

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        position = int(self._positions[index])
        options = {"ext_hook": _untagged, "unicode_errors": "surrogatepass", "strict_map_key": False}
        prompt, columns, answers, where = msgpack.unpackb(self._rest[position].as_py(), **options)
        ids = batches.ids_in(self._ids[position].as_py(), self._lengths[position].as_py()).copy()
        return Problem(ids, prompt, columns, answers, where)

    @property
    def lengths(self) -> np.ndarray:
        """The number of tokens in each prompt."""
        return self._lengths.to_numpy()[self._positions]


def _fingerprint(table: pyarrow.Table, positions: np.ndarray, sources: Sequence[Cached]) -> Fingerprint:
    found, is_wanted = hashlib.sha256(), np.isin(np.arange(len(table)), positions)
    for ids, stated in itertools.compress(zip(batches.each(table["ids"]), batches.each(table["stated"])), is_wanted):
        found.update(ids + stated)
    return Fingerprint(found.hexdigest()[:16], files=fingerprint_files(sources))


class PromptData:
    """A set of prompts: `train` and `held_out`, which are sequences of problems, and the names of their `columns`.

    With `need_answers`, rows that state no answer are dropped.
    """

    read = staticmethod(prompts.read)

    def __init__(self, cfg: PromptFlags, encoder: Encoder, need_answers: bool = False) -> None:
        split = Split(cfg.data, cfg.eval_data, cfg.eval_rows, encoder.old_rules)
        longest = min(filter(None, (cfg.max_prompt_length, (encoder.source.context or 1) - 1)), default=None)
        reader = prompts.Reader(encoder, longest, cfg.prompt_column, cfg.system_prompt)
        sources = [_encoded(spec, reader, cfg.cache_dir) for spec in split.data + split.eval_data]
        table = pyarrow.concat_tables(source.records.table for source in sources)
        hashes = ([source.records.table[name].to_numpy() for source in sources] for name in ("prompt", "key"))
        train, held = split.choose(*hashes)
        self.held_out = HeldOut(Problems(table, np.array(held)), held.sources)
        fingerprinted = np.array(held[: cfg.eval_rows or None], int)  # as stored fingerprints have it
        if need_answers:
            has_answer = table["has_answer"].to_numpy()
            prompts.report_lacking(Problems(table, train), has_answer[train])
            prompts.report_lacking(self.held_out, has_answer[held])
            train, fingerprinted = train[has_answer[train]], fingerprinted[has_answer[fingerprinted]]
            self.held_out = self.held_out.only(np.flatnonzero(has_answer[held]).tolist())
        self.train, self.sizes = Problems(table, train), [len(train)]
        self.lengths = self.train.lengths
        names = map(json.loads, table["names"].unique().to_pylist())
        self.columns = list(dict.fromkeys(name for some in names for name in some))
        self.sources = {spec: source.stamp for spec, source in zip(split.data, sources)}
        for first in self.train[:1]:
            say(f"the first prompt:\n{encoder.show(Example.of(first.ids, first_target=len(first.ids)))}\n")
        encoder.give_rows_to(problem.ids for some in (self.train, self.held_out) for problem in some)
        self.fingerprints = {
            "data": _fingerprint(table, train, sources[: len(cfg.data)]),
            "eval_data": _fingerprint(table, fingerprinted, sources[len(cfg.data) :] or sources),
        }

    def where(self, row: int) -> str:
        return self.train[row].where


def _encoded(spec: str, reader: prompts.Reader, cache_dir: str | None) -> Cached:
    encoder, columns, convert = reader.encoder, shapes.columns_with(reader.column), partial(_record, reader)
    known = [encoder.settings(), reader.longest, reader.column, reader.system, rows.items([spec])]
    inputs, pictures = None if encoder.is_edited else known, encoder.pictures if encoder.takes_pictures else None
    source = Cached(batches.Job(spec, columns, convert, _SCHEMA, encoder.notes, inputs, pictures), cache_dir)
    prompts.report([spec], len(source.records.table), source.records.notes)
    source.say_dropped()
    return source
