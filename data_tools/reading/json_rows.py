"""Rows from JSON: one a line, in arrays, in a list under a key such as "data", or in a table as pandas writes it."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UserError, require
from data_tools.reading import formats
from data_tools.reading.json_stream import JsonStream
from data_tools.reading.row import Row, is_blank, key, row_of, say_once, some
from data_tools.reading.text_files import open_text

WRAPPERS = ("train", "data", "rows", "examples", "records", "items")
_SPEAKER_KEYS = {"role", "from"}
_SPEECH_KEYS = {"content", "value", "text", "parts", "message", "tool_calls"}


def _names(value: Any) -> set[str]:
    return set(map(key, value)) if isinstance(value, dict) else set()


def _is_message(value: Any) -> bool:
    names = _names(value)
    return bool(names & _SPEAKER_KEYS and names & _SPEECH_KEYS)


def is_record(value: Any) -> bool:
    """An object or a conversation, which unlike a string or a message cannot be a mere part of a row."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], dict)
    return isinstance(value, dict) and not _is_message(value)


def wrapper_of(members: dict[str, Any], known: set[str], is_json: bool) -> str | None:
    """The key whose list holds the rows. An object that has a row's columns is itself the row."""
    if _names(members) & known:
        return None
    kinds = (dict, list, str) if is_json else (dict, list)
    for wrapper in WRAPPERS:
        for name, value in members.items():
            if key(name) == wrapper and isinstance(value, list) and value and isinstance(value[0], kinds):
                return name
    return None


def _table_of_objects(members: dict[str, dict[str, Any]], known: set[str]) -> list[Any] | None:
    """pandas' column -> index -> cell, or index -> column -> cell."""
    inner = list(dict.fromkeys(name for value in members.values() for name in value))
    is_numbered = all(name.removeprefix("-").isdigit() for name in inner)
    has_columns = bool(_names(members) & known)
    is_even = all(len(value) == len(inner) for value in members.values())
    is_labelled = has_columns and is_even and not set(map(key, inner)) & (known | _SPEAKER_KEYS | _SPEECH_KEYS)
    if is_numbered or is_labelled:
        return [{name: column.get(index) for name, column in members.items()} for index in inner]
    has_rows = not has_columns and all(_names(value) & known for value in members.values())
    if has_rows or all(name.isdigit() for name in members):
        return list(members.values())
    return None


def _table_of_lists(members: dict[str, list[Any]]) -> list[Any] | None:
    """column -> cells. One row can have lists too, but of messages, of parts or of numbers."""
    if len({len(column) for column in members.values()}) > 1 or _names(members) & set(WRAPPERS):
        return None
    cells = [cell for column in members.values() for cell in column]
    if any(_is_message(cell) or "type" in _names(cell) for cell in cells):
        return None
    if not any(isinstance(cell, str) or (isinstance(cell, list) and is_record(cell)) for cell in cells):
        return None
    return [dict(zip(members, row)) for row in zip(*members.values())]


def table_of(members: dict[str, Any], known: set[str], is_json: bool) -> list[Any] | None:
    """The rows, if the object is a table. `is_json` says that the file is named .json, and so not one row a line."""
    if all(isinstance(value, dict) for value in members.values()):
        return _table_of_objects(members, known)
    if is_json and all(isinstance(value, list) for value in members.values()):
        return _table_of_lists(members)
    return None


class _Whole(NamedTuple):
    """A look at a file that is one value."""

    members: dict[str, Any]  # if it is an object; a list under one of WRAPPERS keeps only its first element
    is_one_line: bool


def _member(stream: JsonStream, name: str) -> Any:
    """Read piece by piece, because a table's column may be longer than any row."""
    if stream.peek() == "{":
        return {index: stream.value() for index in stream.members()}
    if stream.peek() != "[":
        return stream.value()
    kept: list[Any] = []
    for _, element in stream.elements():
        if not kept or key(name) not in WRAPPERS:
            kept.append(element)
    return kept


def _whole(path: Path) -> _Whole | None:
    """None if the file has several values."""
    with open_text(path) as text:
        stream = JsonStream(text)
        first = stream.peek()
        line = stream.line
        members = {}
        if first == "{":
            members = {name: _member(stream, name) for name in stream.members()}
        elif first == "[":
            for _ in stream.elements():
                pass
        is_one_line = stream.line == line
        return None if stream.peek() else _Whole(members, is_one_line)


def _wrapped_rows(path: Path, members: dict[str, Any], wrapper: str) -> Iterator[Row]:
    header = members.get("columns")  # pandas' orient="split"
    if not (isinstance(header, list) and all(isinstance(name, str | int) for name in header)):
        header = None
    schema = members.get("schema")  # pandas' orient="table"
    has_index = isinstance(schema, dict) and schema.get("primaryKey") == ["index"]
    layout = (wrapper, "columns", "index", "schema")
    if others := [repr(name) for name, value in members.items() if name not in layout and not is_blank(value)]:
        say_once(f"{path}: the rows are those under {wrapper!r}; left out: {some(others)}")
    with open_text(path) as text:
        stream = JsonStream(text)
        for name in stream.members():
            if name != wrapper or stream.peek() != "[":
                _member(stream, name)
                continue
            for line, value in stream.elements():
                where = f"{path}, line {line}"
                if header and isinstance(value, list):
                    require(len(value) == len(header), f"{where}: {len(value)} cells under {len(header)} columns")
                    require(len(set(header)) == len(header), f"{path}: two columns have the same name")
                    value = dict(zip(map(str, header), value))
                if has_index and isinstance(value, dict):
                    value.pop("index", None)
                yield row_of(where, value, "json")


def _holds_rows(path: Path, first_element: Any, is_first_value: bool) -> bool:
    """Whether an array is a list of rows, and not one row like a conversation or ["question", "answer"]."""
    if isinstance(first_element, dict) or is_record(first_element):
        return is_record(first_element)
    whole = _whole(path) if is_first_value else None
    if whole is None:
        return False
    return formats.suffix(path) == ".json" or not whole.is_one_line or isinstance(first_element, list)


def _array_rows(path: Path, stream: JsonStream) -> Iterator[Row]:
    may_hold_text = formats.suffix(path) == ".json" or not is_record(stream.first_element())
    for line, value in stream.elements():
        if isinstance(value, str) and not may_hold_text:
            raise UserError(f"{path}, line {line}: an array holds both objects and text")
        yield row_of(f"{path}, line {line}", value, "json")


def _values(path: Path) -> Iterator[Row]:
    with open_text(path) as text:
        stream = JsonStream(text)
        is_first_value = True
        while first := stream.peek():
            if first == "[" and _holds_rows(path, stream.first_element(), is_first_value):
                yield from _array_rows(path, stream)
            elif first == ",":
                stream.skip(",")
            else:
                yield row_of(f"{path}, line {stream.line}", stream.value(), "json")
            is_first_value = False


def read(path: Path, columns: Collection[str]) -> Iterator[Row]:
    with open_text(path) as text:
        is_object = JsonStream(text).peek() == "{"
    whole = _whole(path) if is_object else None
    members = whole.members if whole else {}
    known = {*formats.USUAL_COLUMNS, *columns}
    is_json = formats.suffix(path) == ".json"
    if wrapper := wrapper_of(members, known, is_json):
        yield from _wrapped_rows(path, members, wrapper)
    elif table := table_of(members, known, is_json):
        for number, value in enumerate(table, 1):
            yield row_of(f"{path}, row {number}", value, "json")
    else:
        yield from _values(path)
