"""Whether the quotes in a tab-separated file enclose cells, as pandas and Excel write them, or belong to the text."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from common.errors import require
from data_tools.reading.notices import say_once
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


def _signs(written: str, cells: list[str], width: int) -> Iterator[str]:
    """What each cell of a record says about its writer."""
    lines_are_rows = all(line.count("\t") == width - 1 for line in written.split("\n") if line)
    at = 0
    for cell in cells:
        is_enclosed = written.startswith('"', at)
        at += len(cell) + 1
        if is_enclosed:
            at += cell.count('"') + 2
        if not cell:
            continue
        if not is_enclosed:
            yield "bare"
            if '"' in cell:
                yield "bare quote"
            if "," in cell:
                yield "bare comma"
        elif re.search("[\t\n]", cell) and lines_are_rows:
            yield "either" if len(cells) == width else "broken"
        elif re.search('["\t\n]', cell):
            yield "needed"
        else:
            yield "comma" if "," in cell else "needless"


def _first_lines(path: Path, header_line: int, width: int) -> dict[str, int]:
    """The first line that shows each sign."""
    found: dict[str, int] = {}
    line = header_line + 1
    with open_text(path) as text:
        for written, cells in _records(itertools.islice(text.lines(MAX_ROW), header_line, None)):
            if cells is None:
                found.setdefault("broken", line)
                break
            for sign in _signs(written, cells, width):
                found.setdefault(sign, line)
            line += written.count("\n")
    return found


def are_enclosing(path: Path, header: str, header_line: int) -> bool:
    if re.search(r'(^|\t) ?"', header):  # from a writer that quotes everything
        return True
    width = header.count("\t") + 1
    signs = _first_lines(path, header_line, width)

    def warn(sign: str) -> None:
        say_once(
            f"warning: {path}, line {signs[sign]}: quotes are taken to enclose a cell, and are removed; "
            "if they belong to the text, save the file as CSV or JSONL"
        )

    if "needed" in signs:
        if "needless" in signs and "broken" not in signs:
            warn("needless")
        return True
    if "broken" in signs or "bare quote" in signs:
        return False
    if "needless" in signs and "bare" in signs:
        return False
    if "comma" in signs and "bare comma" in signs:  # Excel encloses every cell that has a comma
        return False
    if "either" in signs:
        require(
            width == 1,
            f"{path}, line {signs['either']}: cannot tell whether the quote opens a cell of several lines or belongs "
            "to the text; save the file as CSV or JSONL",
        )
    if doubtful := [sign for sign in ("either", "needless", "comma") if sign in signs]:
        warn(doubtful[0])
    return True
