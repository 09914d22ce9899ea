"""From what a user types after --data to rows, each with the place it came from."""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from common.errors import require
from data_tools.reading import csv_rows, folders, formats, json_rows
from data_tools.reading.row import Row, is_blank, row_of
from data_tools.reading.text_files import MAX_ROW, open_text, opened

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}")


def resolve(spec: str) -> list[Path] | str:
    """The files that a path, folder or glob names, in order; or the name of a hub dataset."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return folders.in_folder(path)
    if folders.WILDCARD.search(spec) and not spec.startswith("hf:"):
        return folders.matching(path)
    on_hub = _HUB_NAME.fullmatch(spec) and not formats.kind(path) and not path.parent.is_dir()
    require(on_hub or spec.startswith("hf:"), f"{spec}: no such file or folder")
    return spec.removeprefix("hf:")


def file_digest(path: Path) -> bytes:
    with opened(path) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def fingerprint(specs: Sequence[str]) -> str:
    """A digest of the files' content, whatever they are called. A hub dataset counts by its name."""
    digest = hashlib.sha256()
    for found in map(resolve, specs):
        if isinstance(found, str):
            digest.update(found.encode())
        else:
            digest.update(b"".join(map(file_digest, found)))
    return digest.hexdigest()[:16]


def _lines(path: Path) -> Iterator[Row]:
    with open_text(path) as text:
        for number, line in enumerate(text.lines(MAX_ROW), 1):
            yield row_of(f"{path}, line {number}", line.rstrip("\n"), "text")


def with_blanks(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """Every row of one file or hub dataset."""
    if isinstance(item, str):
        from data_tools.reading import hub_rows  # slow to import

        return hub_rows.read(item, download)
    kind = formats.format_of(item, columns)
    if kind in ("parquet", "arrow"):
        from data_tools.reading import arrow_rows  # slow to import

        return arrow_rows.read(item, kind)
    if kind == "json":
        return json_rows.read(item, columns)
    if kind == "csv":
        return csv_rows.read(item, columns)
    return _lines(item)


def read_one(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """The rows of one file or hub dataset, without the wholly empty ones. `columns` helps to find a CSV's header."""
    for row in with_blanks(item, columns, download):
        if not is_blank(row.original):
            yield row


def items(specs: Sequence[str]) -> list[Path | str]:
    """Every file and hub dataset named. A wrong name fails here, before any reading."""
    found = [resolve(spec) for spec in specs]
    return [item for one in found for item in ([one] if isinstance(one, str) else one)]


def read(specs: Sequence[str], columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """A hub dataset is streamed, or with `download` kept in the cache of `datasets`, where it also works offline."""
    for item in items(specs):
        yield from read_one(item, columns, download)


def content_digest(spec: str) -> str:
    """Changes whenever the source's rows could, and stays when its files are moved. A hub dataset is downloaded."""
    found = resolve(spec)
    if isinstance(found, str):
        from data_tools.reading import hub_rows  # slow to import

        parts = [hub_rows.split_of(found), *(file_digest(path).hex() for path in hub_rows.cached_files(found))]
    else:
        parts = [formats.suffix(path) + file_digest(path).hex() for path in found]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]
