"""Streaming rows from JSON, JSONL, CSV, Parquet, text and hub datasets, each with the place it came from."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from common.errors import UserError, first_line, require
from data_tools.reading import sources
from data_tools.reading.row import Row, is_blank, key, row_of

MAX_ROW = 2**24  # characters in one row
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # joined files have byte-order marks inside, and DOS ends a file with ^Z
_MESSAGES = re.compile(r'\[\s*\{(\s*"[^"]*"\s*:\s*("([^"\\]|\\.)*"|[\w.]+)\s*,)*?\s*"(role|from)"\s*:', re.IGNORECASE)
_WRAPPER = re.compile(r'\{\s*"(data|rows|examples|records|items|train)"\s*:\s*(?=\[\s*[\[{])', re.IGNORECASE)


class _JsonStream:
    """JSON values one after another, which covers JSONL, one big array, and pretty-printed forms of both."""

    def __init__(self, text: sources.Text) -> None:
        self.text, self.buffer, self.at, self.line = text, "", 0, 1
        self.decoder = json.JSONDecoder()

    def _more(self) -> bool:
        more = self.text.read(max(2**18, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _peek(self) -> str:
        """The next character that is not white space, with enough after it to tell what kind of value begins."""
        while True:
            self._move(_SPACE.match(self.buffer, self.at).end())  # type: ignore[union-attr]
            if len(self.buffer) - self.at > 2**16 or not self._more():
                return self.buffer[self.at : self.at + 1]

    def _fail(self, message: str, line: int | None = None) -> UserError:
        return UserError(f"{self.text.path}, line {line or self.line}: {message}")

    def _value(self) -> tuple[int, Any]:
        line = self.line
        while True:
            try:
                value, end = self.decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                fault = line + self.buffer.count("\n", self.at, error.pos)
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                end = len(self.buffer) if cut_short else error.pos
                if end - self.at <= MAX_ROW and cut_short and self._more():
                    continue
                if end - self.at <= MAX_ROW:
                    found = f", at line {fault}" if fault != line else ""
                    raise self._fail(f"not valid JSON ({error.msg.removesuffix(' at')}{found})") from None
            except (RecursionError, ValueError):
                raise self._fail("the row is nested too deeply, or has a number that is too long") from None
            if end - self.at > MAX_ROW:
                raise self._fail(f"the row is longer than {MAX_ROW:,} characters")
            self._move(end)
            return line, value

    def _array(self) -> Iterator[tuple[int, Any]]:
        self._move(self.at + 1)
        while (next_character := self._peek()) != "]":
            if not next_character:
                raise self._fail("the file ends inside its array")
            yield self._value()
            if self._peek() == ",":
                self._move(self.at + 1)
        self._move(self.at + 1)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        if self._peek() and (wrapper := _WRAPPER.match(self.buffer, self.at)):  # {"data": [rows]}
            self._move(wrapper.end())
            yield from self._array()
            if self._peek() != "}":
                raise self._fail(f'expected the file to end after its "{wrapper[1]}" array')
            self._move(self.at + 1)
        while first := self._peek():
            if first == "[" and not _MESSAGES.match(self.buffer, self.at):  # a bare list of messages is one row
                yield from self._array()
            else:
                yield self._value()
            if self._peek() == ",":
                self._move(self.at + 1)


def _csv(text: sources.Text, columns: Collection[str]) -> Iterator[tuple[int, Any]]:
    """The header is the early line that names the most known columns, under whichever delimiter does that."""
    csv.field_size_limit(MAX_ROW)
    lines = text.lines(MAX_ROW)
    start = list(itertools.islice(lines, 30))
    candidates = []
    for delimiter, (skip, line) in itertools.product(",;\t|", enumerate(start)):
        names = [key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
        known = len(set(names) & set(columns))
        candidates.append(((known, -skip if known else 0, sum(map(bool, names)), -skip), delimiter, skip, names))
    if not candidates:
        return
    _, delimiter, skip, names = max(candidates, key=lambda candidate: candidate[0])
    twice = sorted({name for name in names if name in columns and names.count(name) > 1})
    require(not twice, f"{text.path}, line {skip + 1}: two columns are called {', '.join(twice)}")
    padded = f"{delimiter} " in start[skip]  # "a, b, c"
    header = next(csv.reader([start[skip]], delimiter=delimiter, skipinitialspace=True), [])
    body = itertools.chain(start[skip + 1 :], lines)
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=padded, strict=True)
    line_number = skip + 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error(
                    f"{len(cells)} cells under a header of {len(names)}; quote text that holds {delimiter!r}"
                )
            if [key(cell) for cell in cells] != names:  # joined files repeat their header
                yield line_number, {name.strip(): cell for name, cell in zip(header, cells) if name.strip()}
            line_number = skip + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{text.path}, line {line_number}: not valid CSV ({error})") from None


def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=256):
                yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def _hub(spec: str) -> Iterator[Any]:
    """`owner/name`, `owner/name:split` or `owner/name:config:split`."""
    import datasets

    name, *parts = spec.split(":")
    config, split = parts[0] if len(parts) == 2 else None, parts[-1] if parts else None
    try:
        yield from datasets.load_dataset(name, config or None, split=split or "train", streaming=True)
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(f"{spec} is not a file, and cannot be read from the hub: {first_line(error)}") from None


def _values(item: Path | str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(item, str) or sources.kind(item) == "parquet":
        values = _hub(item) if isinstance(item, str) else _parquet(item)
        yield from ((f"{item}, row {n}", value) for n, value in enumerate(values, 1))
        return
    with sources.open_text(item) as text:
        numbered: Any
        if sources.kind(item) == "json":
            numbered = _JsonStream(text)
        elif sources.kind(item) == "csv":
            numbered = _csv(text, columns)
        else:
            numbered = enumerate((line.rstrip("\n") for line in text.lines(MAX_ROW)), 1)
        yield from ((f"{item}, line {n}", value) for n, value in numbered)


def read_one(item: Path | str, columns: Collection[str] = ()) -> Iterator[Row]:
    """The rows of one file or hub dataset, without the wholly empty ones. `columns` helps to find a CSV's header."""
    for where, value in _values(item, columns):
        if not is_blank(value):
            yield row_of(where, value)


def items(specs: Sequence[str]) -> list[Path | str]:
    """Every file and hub dataset named. A wrong name fails here, before any reading."""
    found = [sources.resolve(spec) for spec in specs]
    return [item for one in found for item in ([one] if isinstance(one, str) else one)]


def read(specs: Sequence[str], columns: Collection[str] = ()) -> Iterator[Row]:
    for item in items(specs):
        yield from read_one(item, columns)
