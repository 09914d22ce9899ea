"""Rows from text files, whatever their compression and encoding: lines of text, CSV and JSON.

A table's cells are separated by commas, semicolons, tabs or bars. JSON has one row a line, an array of rows, a list
under a key such as "data", or a table as pandas writes it.
"""

import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from data_tools.rows.row import Row, is_blank, key, repeated, row_of, say_once, some
from onepan.errors import UserError, first_line, require

PLAIN = (".txt", ".text", ".md", ".rst")
USUAL = ("messages", "conversations", "instruction", "prompt", "question", "text", "completion", "output", "answer")
MAX_ROW = 2**24  # characters in one row
_SAMPLE = 2**18  # bytes, from which the encoding is found
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")
_JSON_LINES = re.compile(r'([\[\s]*\{\s*"[^"\n]+":.*[}\]],?\s*(\n|\Z)){2}|\s*\[\s*\{\s*"[^"\n]+":')
_HEADER = re.compile(rf"[,;\t|]?({'|'.join(USUAL)})([,;\t|]\w+)+\n", re.IGNORECASE)
# Between tabs, many programs write no quotes of their own, and none that does so by need would enclose this.
_NEEDLESS_QUOTES = re.compile(r'(^|\t)"[^"\t,;\n]+"(\t|$)')
_TWO_READINGS = "its quotes may enclose a cell or belong to the text"
MAX_DEPTH = 100
WRAPPERS = ("train", "data", "rows", "examples", "records", "items")
_EMPTY_ARRAY = re.compile(r"\[\s*\]")
_GAP = re.compile(r"[\s,\ufeff\x1a]*")  # joined files have byte-order marks inside, and DOS ends a file with ^Z


def _open_zstd(path: Path) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_UNPACK: dict[str, Callable[[Path], Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNPACK |= {".zst": _open_zstd, ".zstd": _open_zstd}


def extension(path: Path) -> str:
    """Return the extension that names the format: .csv for a.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _UNPACK else path).suffix.lower()


class Text:
    """A file's text, checked as it is read. `notes` names its encoding, unless that is UTF-8."""

    def __init__(self, path: Path, raw: Any, encoding: str) -> None:
        self.path, self._line = path, 1
        self._stream = io.TextIOWrapper(raw, encoding, "surrogateescape")  # which marks each bad byte
        self.notes = set() if encoding.lower().startswith("utf-8") else {f"read as {encoding}"}

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            cause = "holds a NUL" if bad[0] == "\0" else f"not {self._stream.encoding} text"
            raise UserError(f"{self.path}, line {line}: {cause}; save the file as UTF-8 text")
        self._line += text.count("\n")
        return text

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def lines(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_ROW + 1):
            require(len(line) <= MAX_ROW, f"{self.path}, line {self._line}: longer than {MAX_ROW:,} characters")
            yield self._checked(line)


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    import chardet  # here, so that rows from memory need none of it

    unpack = _UNPACK.get(path.suffix.lower(), lambda path: path.open("rb"))
    try:
        with unpack(path) as raw:
            sample = raw.read(_SAMPLE) + raw.readline(_SAMPLE)
        found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=2 * _SAMPLE)["encoding"]
        with unpack(path) as raw:
            yield Text(path, raw, found if found and found != "ascii" else "utf-8")
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None


def require_prose(path: Path, start: str) -> None:
    """Refuse a table that is called .txt, which would be trained with its braces or its header."""
    if extension(path) == ".txt" and (_JSON_LINES.match(start) or _HEADER.match(start)):
        raise UserError(f"{path} begins like a table; call it .jsonl or .csv, or else .text if it is to be plain text")


def _plain_rows(text: Text, columns: Collection[str]) -> Iterator[Row]:
    lines = text.lines()
    start = list(itertools.islice(lines, 3))
    require_prose(text.path, "".join(start))
    for number, line in enumerate(itertools.chain(start, lines), 1):
        yield row_of(f"{text.path}, line {number}", line.rstrip("\n"), "text")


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


def _csv_rows(text: Text, columns: Collection[str]) -> Iterator[Row]:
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


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        raise ValueError(f"the key {repeated(name for name, _ in members)!r} stands twice in one object")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object)


def decode_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Return the JSON value at `start` and its end. Raise ValueError for a repeated key or too deep a nesting."""
    with suppress(RecursionError):
        value, end = _DECODER.raw_decode(text, start)
        if text.count("[", start, end) + text.count("{", start, end) <= MAX_DEPTH or _depth(value) <= MAX_DEPTH:
            return value, end
    raise ValueError(f"the row is nested more than {MAX_DEPTH} deep")


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 1
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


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
                return decode_json(self._buffer, _GAP.match(self._buffer, self._at + offset).end())  # type: ignore[union-attr]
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
            opens = first == "[" and not is_in_array and not _EMPTY_ARRAY.match(self._buffer, self._at)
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


def _json_rows(text: Text, columns: Collection[str]) -> Iterator[Row]:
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


def read(path: Path, columns: Collection[str]) -> Iterator[Row]:
    """Yield a file's rows. The extension picks the reader, and `columns` are names to find a header by."""
    readers = dict.fromkeys(PLAIN, _plain_rows) | dict.fromkeys((".csv", ".tsv"), _csv_rows)
    with open_text(path) as text:
        for row in readers.get(extension(path), _json_rows)(text, {*(columns or USUAL)}):
            row.note(*text.notes)
            yield row
