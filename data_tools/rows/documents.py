"""Reading a corpus as documents: a text file is one, and so is each row of a table."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from common.console import say
from data_tools.rows import rows
from data_tools.rows.row import Row, counted, is_blank, key
from data_tools.rows.text_files import PLAIN, extension, open_text, require_prose

COLUMNS = ("text", "content", "document", "body")
PIECE = 2**14  # characters
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\w(?= \w)", r".*\S(?=\n\S)", r".*\S(?=\s)")]


class Piece(NamedTuple):
    text: str
    first: bool  # of its document
    last: bool


def _pieces(chunks: Iterator[str]) -> Iterator[Piece]:
    """Cut a document between words, where no tokenizer's merges cross, so that a huge one takes little memory."""
    text, first = "", True
    for chunk in chunks:
        text += chunk
        while len(text) > PIECE:
            cut = next((match.end() for cut in _CUTS if (match := cut.match(text, 0, PIECE))), PIECE)
            yield Piece(text[:cut], first, False)
            text, first = text[cut:], False
    if text.strip() or not first:
        yield Piece(text, first, True)


def _text(row: Row, columns: Sequence[str]) -> str:
    value = row.value
    if isinstance(value, dict):
        names = [name for name in columns if name in value]
        if not names:
            raise row.error(f"no column {' or '.join(columns)}; found {', '.join(value)}. Name one with --text-column")
        value = next((value[name] for name in names if not is_blank(value[name])), "")
    if not isinstance(value, str):
        raise row.error(f"expected text, found {type(value).__name__}")
    return row.check_text(value)


def read(specs: Sequence[str], column: str | None = None) -> Iterator[Piece]:
    """Yield the documents in pieces. After each source, print any remarks on its rows."""
    columns = (key(column),) if column else COLUMNS
    for spec, items in [(spec, rows.resolve(spec)) for spec in specs]:  # a wrong name fails before any reading
        n_rows, remarks = 0, Counter[str]()
        for item in items:
            if isinstance(item, Path) and extension(item) in PLAIN:
                with open_text(item) as file:
                    require_prose(item, start := file.read(PIECE))
                    yield from _pieces(itertools.chain([start], iter(partial(file.read, PIECE), "")))
                n_rows += 1
                remarks.update(file.notes)
                continue
            for row in rows.read_one(item, columns):
                text = _text(row, columns)
                if not text.strip():
                    row.note("skipped for having no text")
                n_rows += 1
                remarks.update(row.remarks())
                yield from _pieces(text[at : at + PIECE] for at in range(0, len(text), PIECE))
        if remarks:
            say(f"{spec}: {n_rows:,} rows{counted(remarks)}")
