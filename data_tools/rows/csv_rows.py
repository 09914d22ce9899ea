"""Rows from a table whose cells are separated by commas, semicolons, tabs or bars."""

import csv
import itertools
import re
from collections.abc import Collection, Iterator

from data_tools.rows.row import Row, key, repeated, row_of, say_once
from data_tools.rows.text_files import MAX_ROW, Text, extension
from onepan.errors import UserError, require

# Between tabs, many programs write no quotes of their own, and none that does so by need would enclose this.
_NEEDLESS_QUOTES = re.compile(r'(^|\t)"[^"\t,;\n]+"(\t|$)')
_TWO_READINGS = "its quotes may enclose a cell or belong to the text"


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(start: list[str], delimiters: str, columns: Collection[str]) -> tuple[str, int]:
    """Find the delimiter and the index of the line that name the most known columns, or else the most columns."""

    def merit(candidate: tuple[str, int]) -> tuple[int, ...]:
        delimiter, index = candidate
        names = [key(cell) for cell in _cells(start[index], delimiter)]
        known = len(set(names) & set(columns))
        width = sum(map(bool, names[1:]))  # pandas leaves the first column without a name
        return known, -index if known else 0, width, any(names), -index

    return max(itertools.product(delimiters, range(len(start))), key=merit)


def _unambiguous(line: str) -> str:
    if _NEEDLESS_QUOTES.search(line):
        raise csv.Error(_TWO_READINGS)
    return line


def _record(header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    if any(cell.strip() for cell in cells[len(header) :]):
        raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
    for number, (name, cell) in enumerate(zip(header, cells), 1):
        if not name and cell.strip() and not (number == 1 and cell.isdigit()):  # which is pandas' index
            raise csv.Error(f"column {number} holds text, but has no name in the header")
    lines = "\t".join(cells).split("\n") if delimiter == "\t" and len(header) > 1 else []
    if len(lines) > 1 and all(line.count("\t") == len(header) - 1 for line in lines):  # each would be a whole row
        raise csv.Error(_TWO_READINGS)
    return {name: cell for name, cell in zip(header, cells) if name}


def read(text: Text, columns: Collection[str]) -> Iterator[Row]:
    """Yield the table's rows. `columns` are names that the header may have."""
    csv.field_size_limit(MAX_ROW)
    path, lines = text.path, text.lines()
    start = list(itertools.islice(lines, 30)) or [""]
    delimiter, index = _find_header(start, "\t,;|" if extension(path) == ".tsv" else ",;\t|", columns)
    header = [name.strip() for name in _cells(start[index], delimiter)]
    names = [key(name) for name in header]
    twice = repeated(filter(None, names))
    require(not twice, f"{path}, line {index + 1}: two columns are called {twice}")
    if any(re.search(r"\w", line) for line in start[:index]):
        say_once(f"{path}: line {index + 1} is the header, and what stands above it is left out")

    body: Iterator[str] = itertools.chain(start[index + 1 :], lines)
    if delimiter == "\t" and '"' not in start[index]:
        body = map(_unambiguous, body)
    is_padded = f"{delimiter} " in start[index]  # "a, b, c"
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line = index + 2
    try:
        for cells in reader:
            if [key(cell) for cell in cells] != names:  # joined files repeat their header
                record = _record(header, cells, delimiter)
                row = row_of(f"{path}, line {line}", record, "semicolon csv" if delimiter == ";" else "csv")
                if any(names[len(cells) :]):
                    row.note("with fewer cells than the header")
                yield row
            line = index + 2 + reader.line_num
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}; fix the table, or save it as JSONL") from None
