"""Rows from JSON: one a line, in an array, in a list under a key such as "data", or in a table as pandas writes it."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from typing import Any

from data_tools.rows.row import Row, is_blank, key, repeated, row_of, say_once, some
from data_tools.rows.text_files import MAX_ROW, Text, extension
from onepan.errors import UserError, require

MAX_DEPTH = 100
WRAPPERS = ("train", "data", "rows", "examples", "records", "items")
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # joined files have byte-order marks inside, and DOS ends a file with ^Z


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        raise ValueError(f"the key {repeated(name for name, _ in members)!r} stands twice in one object")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def decode(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value at `start` and its end. Raise ValueError for a repeated key or too deep a nesting."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(f"the row is nested more than {MAX_DEPTH} deep") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            level = [x for one in level if isinstance(one, dict | list) for x in _inside(one)]
        if level:
            raise ValueError(f"the row is nested more than {MAX_DEPTH} deep")
    return value, end


def _inside(value: dict | list) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value


def _names(value: Any) -> set[str]:
    return set(map(key, value)) if isinstance(value, dict) else set()


def _is_message(value: Any) -> bool:
    names = _names(value)
    return bool(names & {"role", "from"} and names & {"content", "value", "text", "parts", "tool_calls"})


def _is_record(value: Any) -> bool:
    """Return whether the value is an object or a conversation, and not a string or message that is part of a row."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and not _is_message(value)


class _Stream:
    """Streams a file's JSON values, each with its line number. An array of records yields its elements."""

    def __init__(self, text: Text) -> None:
        self._text, self._buffer, self._at, self._line = text, "", 0, 1
        self.has_array = False

    def _more(self) -> bool:
        more = self._text.read(max(2**18, len(self._buffer) - self._at))
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _move(self, to: int) -> None:
        self._line += self._buffer.count("\n", self._at, to)
        self._at = to

    def _peek(self) -> str:
        """Move to the next significant character and return it, or "" at the end."""
        while True:
            self._move(_GAP.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if len(self._buffer) - self._at > 2**16 or not self._more():  # so that no number is cut in two
                return self._buffer[self._at : self._at + 1]

    def _decode(self, offset: int) -> tuple[Any, int]:
        """Return the value that starts `offset` ahead, and its end. Only in a .json file may it exceed MAX_ROW."""
        where = f"{self._text.path}, line {self._line}"
        while True:
            try:
                return decode(self._buffer, _GAP.match(self._buffer, self._at + offset).end())  # type: ignore[union-attr]
            except json.JSONDecodeError as error:
                is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16
                is_bounded = extension(self._text.path) != ".json"
                is_too_long = is_cut_short and is_bounded and len(self._buffer) - self._at > MAX_ROW
                require(not is_too_long, f"{where}: the row is longer than {MAX_ROW:,} characters")
                fault = self._line + self._buffer.count("\n", self._at, error.pos)
                problem = f"{where}: not valid JSON ({error.msg.removesuffix(' at')} at line {fault})"
                require(is_cut_short and self._more(), problem)
            except ValueError as error:
                raise UserError(f"{where}: {error}") from None

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        is_in_array = False
        while first := self._peek():
            opens = (
                first == "[" and not is_in_array and not re.match(r"\[\s*\]", self._buffer[self._at : self._at + 80])
            )
            if (opens and _is_record(self._decode(1)[0])) or (is_in_array and first == "]"):
                is_in_array, self.has_array = not is_in_array, True
                self._move(self._at + 1)
            else:
                value, end = self._decode(0)
                yield self._line, value
                self._move(end)
        require(not is_in_array, f"{self._text.path}, line {self._line}: the file ends inside its array")


def _unwrapped(document: dict[str, Any], wrapper: str, text: Text) -> list[Any]:
    layout = (wrapper, "columns", "index", "schema")
    if others := [repr(name) for name, value in document.items() if name not in layout and not is_blank(value)]:
        say_once(f"{text.path}: the rows are those under {wrapper!r}; left out: {some(others)}")
    values, header = document[wrapper], document.get("columns")
    if isinstance(header, list) and all(isinstance(value, list) for value in values):  # pandas' orient="split"
        fits = {len(set(map(str, header))), *map(len, values)} == {len(header)}
        require(fits, f"{text.path}: each row needs a cell for each of the columns, and each column a name of its own")
        return [dict(zip(map(str, header), value)) for value in values]
    return list(values)


def _table(document: Any, text: Text, columns: Collection[str]) -> list[Any] | None:
    """Return the rows of a file that is one JSON value, or None if that value is itself the row."""
    if isinstance(document, list):
        is_one_row = any(_is_message(value) or isinstance(value, int) for value in document)  # a chat, or a grid
        return document if extension(text.path) == ".json" and not is_one_row else None
    if not isinstance(document, dict):
        return None
    has_columns = not _names(document).isdisjoint(columns)
    lists = {key(name): name for name, value in document.items() if isinstance(value, list)}
    if not has_columns and (wrapper := next((lists[name] for name in WRAPPERS if name in lists), None)):
        return _unwrapped(document, wrapper, text)
    if not all(isinstance(value, dict) and not _is_message(value) for value in document.values()):
        return None
    if not has_columns:  # pandas' orient="index"
        return list(document.values())
    index = dict.fromkeys(label for column in document.values() for label in column)
    return [{name: column.get(label) for name, column in document.items()} for label in index]


def read(text: Text, columns: Collection[str]) -> Iterator[Row]:
    """Read the file's rows. `columns` are names that a row may have, which tell a row from a table."""
    stream = _Stream(text)
    values = iter(stream)
    start = list(itertools.islice(values, 2))
    if len(start) == 1 and not stream.has_array and (table := _table(start[0][1], text, columns)) is not None:
        return (row_of(f"{text.path}, row {number}", value) for number, value in enumerate(table, 1))
    return _placed(text, itertools.chain(start, values))


def _placed(text: Text, values: Iterator[tuple[int, Any]]) -> Iterator[Row]:
    """Name each value by its line, or by its number if another began on that line, as in an array on one line."""
    previous = 0
    for number, (line, value) in enumerate(values, 1):
        yield row_of(f"{text.path}, row {number}" if line == previous else f"{text.path}, line {line}", value)
        previous = line
