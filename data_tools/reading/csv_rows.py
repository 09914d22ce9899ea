"""Rows from a table whose cells are parted by commas, semicolons, tabs or bars."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from common.errors import UserError, require
from data_tools.reading import formats, tsv_quotes
from data_tools.reading.row import Row, key, row_of, say_once
from data_tools.reading.text_files import MAX_ROW, open_text


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(start: list[str], delimiters: str, columns: Collection[str]) -> tuple[str, int]:
    """The delimiter and the index of the line that name the most known columns, or else the most columns."""

    def merit(candidate: tuple[str, int]) -> tuple[int, ...]:
        delimiter, index = candidate
        names = [key(cell) for cell in _cells(start[index], delimiter)]
        known = len(set(names) & set(columns))
        width = sum(map(bool, names[1:]))  # pandas leaves the first column without a name
        return known, -index if known else 0, width, any(names), -index

    return max(itertools.product(delimiters, range(len(start))), key=merit)


def _record(header: list[str], cells: list[str]) -> dict[str, str]:
    record = {}
    for number, (name, cell) in enumerate(zip(header, cells), 1):
        if name:
            record[name] = cell
        elif number > 1 and cell.strip():  # a first column without a name is pandas' index
            record[f"column {number}"] = cell
    return record


def read(path: Path, columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW)
    with open_text(path) as text:
        lines = text.lines(MAX_ROW)
        start = list(itertools.islice(lines, 30))
        if not start:
            return
        delimiter, index = _find_header(start, "\t,;|" if formats.suffix(path) == ".tsv" else ",;\t|", columns)
        header = [name.strip() for name in _cells(start[index], delimiter)]
        names = [key(name) for name in header]
        twice = sorted({name for name in names if name in columns and names.count(name) > 1})
        require(not twice, f"{path}, line {index + 1}: two columns are called {', '.join(twice)}")
        if any(re.search(r"\w", line) for line in start[:index]):
            say_once(f"{path}: line {index + 1} is the header, and what stands above it is left out")

        is_padded = f"{delimiter} " in start[index]  # "a, b, c"
        is_quoted = delimiter != "\t" or is_padded or tsv_quotes.are_enclosing(path, start[index], index + 1)
        reader = csv.reader(
            itertools.chain(start[index + 1 :], lines),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=is_padded,
            strict=True,
        )
        origin = "semicolon csv" if delimiter == ";" else "csv"
        line = index + 2
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells[len(names) :]):
                    advice = f"quote text that holds {delimiter!r}"
                    raise csv.Error(f"{len(cells)} cells under a header of {len(names)}; {advice}")
                if not is_quoted and len(cells) < len(names) and "".join(cells).count('"') % 2:
                    raise csv.Error("a stray quote, in a row that lacks cells")
                if [key(cell) for cell in cells] != names:  # joined files repeat their header
                    row = row_of(f"{path}, line {line}", _record(header, cells), origin)
                    if any(names[len(cells) :]):
                        row.note("with fewer cells than the header")
                    yield row
                line = index + 2 + reader.line_num
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: not valid CSV ({error})") from None
