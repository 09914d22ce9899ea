"""Which format a file is in: what its name says, and what its content shows where the name misleads."""

import csv
import io
import json
import re
from collections.abc import Collection
from pathlib import Path

from data_tools.reading.row import key, say_once
from data_tools.reading.text_files import first_bytes, open_text

KINDS = {".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".csv": "csv", ".tsv": "csv"}
KINDS |= {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet", ".arrow": "arrow"}
# Names that mark a row or a header, besides those that the caller reads.
USUAL_COLUMNS = {"messages", "conversations", "instruction", "prompt", "question", "problem", "text", "puzzle"}
USUAL_COLUMNS |= {"completion", "output", "response", "answer", "solution", "chosen", "rejected"}

_SAMPLE = 2**16  # characters
_MAGIC = {b"PAR1\x15": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_INNER_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv)(?![a-z])")
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")
_RECORD = re.compile(r"""\s*(\{\s*["'][^"']*["']\s*:|\[\s*\{\s*["']|\[\s*".*\]\s*$)""")
_COLUMN_NAME = re.compile(r" ?[^\W\d][\w .-]{0,40}")


def _last_suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zstd?)$", "", path.name.lower())).suffix


def kind(path: Path) -> str | None:
    """By the name alone."""
    return KINDS.get(_last_suffix(path))


def suffix(path: Path) -> str:
    """All of a name that bears on how the file is read: ".csv" for a.csv.gz and a.csv.bak, and "" for train."""
    if kind(path):
        return _last_suffix(path)
    inner = _INNER_SUFFIX.search(path.name.lower())
    return inner[0] if inner else ""


def is_cut_short(error: json.JSONDecodeError) -> bool:
    """Whether more text could make the value valid."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


def _is_all_json(sample: str) -> bool:
    decoder = json.JSONDecoder()
    at = 0
    while (at := _BETWEEN_VALUES.match(sample, at).end()) < len(sample):  # type: ignore[union-attr]
        if sample[at] not in "[{":
            return False
        try:
            _, at = decoder.raw_decode(sample, at)
        except json.JSONDecodeError as error:
            ends_here = error.msg.startswith("Unterminated") or not sample[error.pos :].strip()
            return is_cut_short(error) if len(sample) == _SAMPLE else ends_here and bool(_RECORD.match(sample))
        except (RecursionError, ValueError):
            return False
    return bool(sample.strip())


def _is_damaged_json(sample: str) -> bool:
    """Several lines, and most of them, are records. The JSON reader will then name the one that is wrong."""
    lines = [line for line in sample.split("\n") if line.strip()]
    records = sum(bool(_RECORD.match(line)) for line in lines)
    return records > 1 and 2 * records > len(lines)


def _is_header(cells: list[str], body: list[list[str]], known: Collection[str], is_first: bool) -> bool:
    """The fewer names are known, the more it takes."""
    names = [cell for cell in cells if cell]
    if len(cells) < 2 or not body or not all(map(_COLUMN_NAME.fullmatch, names)):
        return False
    n_known = len({key(name) for name in names if key(name) in known})
    is_even = all(len(row) == len(cells) for row in body)
    is_terse = not any(" " in name for name in names)
    if n_known > 1:
        return is_even or is_terse
    if n_known == 1:
        return is_even and not any(name.startswith(" ") for name in names)
    return is_even and is_terse and is_first and len(names) > 1 and len(body) > 1


def _has_header(sample: str, delimiter: str, known: Collection[str]) -> bool:
    try:
        table = [cells for cells in csv.reader(io.StringIO(sample), delimiter=delimiter) if any(cells)]
    except csv.Error:
        return False
    if len(sample) == _SAMPLE and len(table) > 2:
        table.pop()  # it is cut off
    candidates = enumerate(table[:5])  # there may be titles above the header
    return any(_is_header(cells, table[index + 1 :], known, index == 0) for index, cells in candidates)


def _is_table(sample: str, known: Collection[str]) -> bool:
    top = sample.split("\n", 10)[:10]
    if len(top) > 1 and top[0].strip('"') in known:  # a single column
        return True
    return any(_has_header(sample, delimiter, known) for delimiter in ",;\t|" if delimiter in "".join(top))


def _shown_by_content(path: Path, named: str, columns: Collection[str]) -> str:
    magic = first_bytes(path)
    for mark, found in _MAGIC.items():
        if magic.startswith(mark):
            return found
    if named in ("json", "parquet", "arrow"):
        return named
    with open_text(path) as text:
        sample = text.read(_SAMPLE)
    if _is_all_json(sample) or (named == "text" and _is_damaged_json(sample)):
        return "json"
    is_markup = suffix(path) in (".md", ".rst")
    if named == "text" and not is_markup and _is_table(sample, {*USUAL_COLUMNS, *columns}):
        return "csv"
    return named


def format_of(path: Path, columns: Collection[str] = ()) -> str:
    """One of the values of KINDS. `columns` helps to tell a table from text."""
    named = KINDS.get(suffix(path), "text")
    found = _shown_by_content(path, named, columns)
    if kind(path) and found != named:
        say_once(f"{path} is read as {found}, which is what it holds")
    return found
