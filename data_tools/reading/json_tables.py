"""Telling a JSON object that holds many rows, as pandas and others write them, from one that is a row."""

from typing import Any

from data_tools.reading.row import key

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
