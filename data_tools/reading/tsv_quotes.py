"""Whether the quotes in a tab-separated file enclose cells, as pandas and Excel write them, or belong to the text."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from pathlib import Path

from data_tools.reading.row import say_once
from data_tools.reading.text_files import MAX_ROW, open_text


def _records(lines: Iterator[str]) -> Iterator[tuple[str, list[str] | None]]:
    """Each record as it is written, and its cells if quotes enclose cells. They are None where that reading fails."""
    written: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    try:
        for cells in csv.reader(remembered(), delimiter="\t", strict=True):
            yield "".join(written), cells
            written.clear()
    except csv.Error:
        yield "", None


class _Sign(Enum):
    """What a cell shows, if quotes are taken to enclose cells."""

    NEEDED = auto()  # it is enclosed, and holds a quote, a tab or a line end
    COMMA = auto()  # it is enclosed, and holds a comma, which is enough for Excel
    NEEDLESS = auto()  # it is enclosed for no reason
    SWALLOWS = auto()  # it is enclosed, across lines that would each be a whole row
    BARE = auto()  # it is not enclosed
    BARE_COMMA = auto()  # it is not enclosed, and holds a comma
    STRAY = auto()  # it has a quote where no writer of CSV puts one


def _enclosed_sign(cell: str, lines_are_rows: bool) -> _Sign:
    if lines_are_rows and re.search("[\t\n]", cell):
        return _Sign.SWALLOWS
    if re.search('["\t\n]', cell):
        return _Sign.NEEDED
    return _Sign.COMMA if "," in cell else _Sign.NEEDLESS


def _signs(written: str, cells: list[str], width: int) -> Iterator[_Sign]:
    lines_are_rows = all(line.count("\t") == width - 1 for line in written.split("\n") if line)
    at = 0
    for cell in cells:
        is_enclosed = written.startswith('"', at)
        at += len(cell) + 1
        if is_enclosed:
            at += cell.count('"') + 2
        if cell and is_enclosed:
            yield _enclosed_sign(cell, lines_are_rows)
        elif cell:
            yield _Sign.BARE
            if "," in cell:
                yield _Sign.BARE_COMMA
            if '"' in cell:
                yield _Sign.STRAY


def _first_lines(path: Path, header_line: int, width: int) -> dict[_Sign, int]:
    """The first line that shows each sign."""
    found: dict[_Sign, int] = {}
    line = header_line + 1
    with open_text(path) as text:
        for written, cells in _records(itertools.islice(text.lines(MAX_ROW), header_line, None)):
            if cells is None:
                found.setdefault(_Sign.STRAY, line)
                break
            for sign in _signs(written, cells, width):
                found.setdefault(sign, line)
            line += written.count("\n")
    return found


def _are_text(signs: Collection[_Sign], width: int) -> bool:
    if _Sign.NEEDED in signs:
        return False
    return (
        _Sign.STRAY in signs
        or (_Sign.SWALLOWS in signs and width > 1)
        or (_Sign.NEEDLESS in signs and _Sign.BARE in signs)
        or (_Sign.COMMA in signs and _Sign.BARE_COMMA in signs)
    )


def are_enclosing(path: Path, header: str, header_line: int) -> bool:
    """Warns where the file could be read either way."""
    if re.search(r'(^|\t) ?"', header):  # from a writer that quotes everything
        return True
    width = header.count("\t") + 1
    signs = _first_lines(path, header_line, width)
    are_text = _are_text(signs, width)
    if are_text:
        doubtful = [] if _Sign.STRAY in signs else [_Sign.SWALLOWS]
    elif _Sign.NEEDED in signs:
        doubtful = [_Sign.NEEDLESS, _Sign.SWALLOWS]
    else:
        doubtful = [_Sign.NEEDLESS, _Sign.SWALLOWS, _Sign.COMMA]
    if lines := [signs[sign] for sign in doubtful if sign in signs]:
        reading = "belong to the text" if are_text else "enclose a cell, and are removed"
        say_once(f"warning: {path}, line {min(lines)}: quotes are taken to {reading}; if not, save it as CSV or JSONL")
    return not are_text
