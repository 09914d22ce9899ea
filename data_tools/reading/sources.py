"""From what a user types after --data to files, and from a file to clean text."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from common.console import say
from common.errors import UserError, first_line, require

KINDS = {".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".csv": "csv", ".tsv": "csv"}
KINDS |= {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet"}
_UNPACK: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh.1AY": bz2.open, b"\xfd7zXZ": lzma.open}
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_infos?\.json|~\$.*", re.IGNORECASE)

_say_once = cache(say)


def kind(path: Path) -> str | None:
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    return KINDS.get(Path(name).suffix)


def resolve(spec: str) -> list[Path] | str:
    """The files that a path, folder or glob names, in order; or the name of a hub dataset."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        inside = (p for p in path.rglob("*") if not any(part.startswith(".") for part in p.relative_to(path).parts))
        found = sorted(p for p in inside if p.is_file() and kind(p) and not _NOT_DATA.fullmatch(p.name))
        require(found, f"{spec} holds no data file ({' '.join(KINDS)})")
        splits = [p.name for p in found if re.match(r"(test|val|valid|validation|dev)\b", p.name.replace("_", " "))]
        if splits and any("train" in p.name for p in found):
            _say_once(f"warning: {spec} is read whole, with {splits[0]} beside its training files")
        return found
    if re.search(r"[*?\[]", spec):
        found = sorted(p for p in map(Path, glob.glob(str(path), recursive=True)) if p.is_file())
        require(found, f"{spec} matches no file")
        return found
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", spec) and not kind(path) and not path.parent.is_dir()
    require(on_hub or spec.startswith("hf:"), f"{spec}: no such file or folder")
    return spec.removeprefix("hf:")


def fingerprint(specs: Sequence[str]) -> str:
    """A digest of the files' content, whatever they are called. A hub dataset counts by its name."""
    digest = hashlib.sha256()
    for found in map(resolve, specs):
        for item in [found] if isinstance(found, str) else found:
            if isinstance(item, str):
                digest.update(item.encode())
            else:
                with item.open("rb") as stream:
                    digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()[:16]


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    for name, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
        if 2 * high.count(0) > len(high) and not low.count(0):
            return name
    return "utf-8-sig"


class Text:
    """A file as text with \\n line ends, whatever its compression, byte-order mark and line ends."""

    def __init__(self, path: Path, stream: io.TextIOWrapper) -> None:
        self.path, self._stream, self._line = path, stream, 1

    def _checked(self, text: str) -> str:
        if bad := _NOT_TEXT.search(text):
            line = self._line + text.count("\n", 0, bad.start())
            cause = "holds a NUL byte" if bad[0] == "\0" else "not UTF-8 or UTF-16 text; save the file as UTF-8"
            raise UserError(f"{self.path}, line {line}: {cause}")
        self._line += text.count("\n")
        return text

    def read(self, size: int) -> str:
        return self._checked(self._stream.read(size))

    def lines(self, limit: int) -> Iterator[str]:
        while line := self._stream.readline(limit + 1):
            require(len(line) <= limit, f"{self.path}, line {self._line}: longer than {limit:,} characters")
            yield self._checked(line)


@contextmanager
def open_text(path: Path) -> Iterator[Text]:
    try:
        with path.open("rb") as probe:
            magic = probe.read(8)
        require(not magic.startswith(b"PK\x03\x04"), f"{path} is a zip file or a workbook; unpack it or save it as CSV")
        opener = next((opener for mark, opener in _UNPACK.items() if re.match(mark, magic)), open)
        with opener(path, "rb") as raw:
            encoding = _encoding(raw.read(256))
            raw.seek(0)
            errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"  # so that the line can be named
            yield Text(path, io.TextIOWrapper(raw, encoding, errors))
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None
