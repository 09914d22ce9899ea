"""A Sudoku grid as people write it: on one line, on several with rules and titles, or as a list."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from data_tools.puzzles.board import Grid
from data_tools.rows.row import Row, is_blank, row_of

_SIDES = (4, 9)
_TRIPLE = re.compile(r"\(\s*(\d)\s*,\s*(\d)\s*,\s*(\d)\s*\)")
_RULE = re.compile(r"(?=.*[-+=─━═])[\W_]*")  # a line with a stroke, and no letter or digit
_BETWEEN_CELLS = re.compile(r"""[\s|│┃║,;\[\]"']""")


def _is_title(line: str) -> bool:
    """As in "Grid 01". A line of cells with a wrong mark for its blanks has one letter only, and is no title."""
    letters = set(re.findall(r"[^\W\d_]", line))
    return len(letters) > 1 and len(re.findall(r"[\d.]", line)) < 16


def _characters(text: str) -> str:
    return "".join(_BETWEEN_CELLS.sub("", line) for line in text.splitlines() if not _RULE.fullmatch(line))


def _listed_characters(values: list[Any], row: Row) -> str:
    """Of a list of cells, or of lines."""
    parts = []
    for value in values:
        if isinstance(value, list):
            parts.append(_listed_characters(value, row))
        elif is_blank(value):
            parts.append("0")
        elif isinstance(value, str):
            parts.append(_characters(value))
        elif not isinstance(value, bool) and value in range(10):
            parts.append(str(int(value)))
        else:
            raise row.error(f"{str(value)[:40]} is not a digit of a grid")
    if {len(part) for part in parts} not in ({1}, {len(parts)}, set()):
        raise row.error("a grid must be a list of its cells, or of as many lines as each line has cells")
    return "".join(parts)


def _from_triples(triples: list[tuple[int, ...]], row: Row) -> str:
    """The text around the grid may quote triples as examples, so take a run that lists every cell once."""
    for size, start in itertools.product((9, 4), range(min(len(triples), 200))):
        cells = sorted(triples[start : start + size**2])
        if [cell[:2] for cell in cells] == list(itertools.product(range(1, size + 1), repeat=2)):
            return "".join(str(cell[2]) for cell in cells)
    raise row.error(f"its {len(triples)} (row,col,value) triples do not list each cell of a 4x4 or 9x9 grid")


def parse(value: Any, row: Row) -> Grid:
    if isinstance(value, list):
        text = _listed_characters(value, row)
    elif not isinstance(value, str):
        raise row.error("the puzzle must be text or a list; as a number it loses its leading zeros")
    elif triples := [tuple(map(int, triple)) for triple in _TRIPLE.findall(value)]:
        text = _from_triples(triples, row)
    elif number := re.search(r"\d[.,]\d+E\+\d+", value, re.IGNORECASE):
        raise row.error(f"a spreadsheet has turned the puzzle into the number {number[0]}; store the column as text")
    else:
        text = _characters(value)
    if len(text) not in (16, 81):
        raise row.error(f"a puzzle has 16 or 81 cells, not {len(text)}")
    if wrong := re.search("[^.0-4]" if len(text) == 16 else "[^.0-9]", text):
        raise row.error(f"{wrong[0]!r} is not a digit of this grid, nor a blank (0 or .)")
    return tuple(0 if character == "." else int(character) for character in text)


def _as_line(row: Row) -> str | None:
    """The row's cells, if it is one line of a grid."""
    text = ""
    if isinstance(row.value, str):
        text = _characters(row.value)
    elif isinstance(row.value, list):
        text = _listed_characters(row.value, row)
    return text if len(text) in _SIDES else None


def _unfinished(first: Row, lines: list[str]) -> Exception:
    side = len(lines[0])
    return first.error(f"the grid that starts here stops after {len(lines)} of its {side} lines of {side} cells")


def one_a_row(rows: Iterator[Row], titles: list[str]) -> Iterator[Row]:
    """A file's rows, with the lines of each grid joined into one. Lines that are taken for titles go to `titles`."""
    first: Row | None = None
    lines: list[str] = []
    for row in rows:
        text = row.value.strip() if isinstance(row.value, str) else None
        if text is not None and (text.startswith("#") or not _characters(text)):
            continue
        is_title = row.origin == "text" and _is_title(row.value)
        line = None if is_title else _as_line(row)
        if line is None and is_blank(row.value):
            continue
        if first and (line is None or len(line) != len(lines[0])):
            raise _unfinished(first, lines)
        if is_title:
            titles.append(row.value)
        elif line is None:
            yield row
        else:
            first = first or row
            lines.append(line)
            if len(lines) == len(line):
                yield row_of(first.where, "".join(lines), first.origin)
                first, lines = None, []
    if first:
        raise _unfinished(first, lines)
