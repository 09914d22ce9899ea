"""One record of a file: where it stands, and which of its columns have been read."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple

from common.console import say
from onepan.errors import UserError

Origin = Literal["json", "csv", "semicolon csv", "arrow", "text"]  # arrow includes Parquet and the hub
_SURROGATE = re.compile("[\ud800-\udfff]")

say_once = cache(say)


def key(name: Any) -> str:
    return str(name).strip().lower()


def repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, dict | list):
        return all(map(is_blank, value.values() if isinstance(value, dict) else value))
    return value is None or value != value


class Columns(dict[str, Any]):
    """A dict that remembers the keys that were asked for, so that the others can be named as unused."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.used: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.used.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.used.add(name)
        return super().get(name, default)

    def unused(self) -> list[str]:
        """Return the keys that hold something and were never asked for."""
        return [name for name, value in self.items() if name not in self.used and not is_blank(value)]


class Row(NamedTuple):
    where: str
    value: Any  # a dict with lower-case keys, a list, or a line of text
    original: Any = None  # the same with its keys as they were written
    origin: Origin = "json"
    notes: set[str] | None = None  # what the user should know about this row, if anyone collects that

    def error(self, message: str) -> UserError:
        return UserError(f"{self.where}: {message}")

    def check_text(self, text: str) -> str:
        if not text.isascii() and _SURROGATE.search(text):
            raise self.error("holds half of a Unicode character (a lone \\ud800-\\udfff escape)")
        return text

    def peek(self, name: str) -> Any:
        """Return a column's value, or None, without counting it as used."""
        return dict.get(self.value, name) if isinstance(self.value, dict) else None

    def note(self, *remarks: str) -> None:
        """Record remarks about this row. Each is printed after a count, as in "3 with an unused column 'id'"."""
        if self.notes is not None:
            self.notes.update(remarks)

    def remarks(self) -> set[str]:
        """Return the row's notes, and one for each non-blank column that is unused. Call this after reading the row."""
        is_tracked = isinstance(self.value, Columns) and self.value.used  # unless a recipe has read a copy
        unused = self.value.unused() if is_tracked else ()
        return {f"with an unused column {name[:40]!r}" for name in unused} | (self.notes or set())


def row_of(where: str, value: Any, origin: Any = "json") -> Row:
    """Make a row that tracks which of its columns are read."""
    is_object = isinstance(value, dict)
    tracked = Columns({key(name): cell for name, cell in value.items()}) if is_object else value
    row = Row(where, tracked, value, origin, set())
    if is_object and len(row.value) < len(value):
        raise row.error(f"two columns are called {repeated(map(key, value))}")
    return row


def counted(remarks: Counter[str]) -> str:
    """Format the remarks with their counts, to follow a line about a source."""
    return "".join(f"; {count:,} {remark}" for remark, count in sorted(remarks.items()))


def some(names: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
