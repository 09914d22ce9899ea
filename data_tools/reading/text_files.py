"""From a file to clean text, whatever its compression, Unicode encoding and line ends."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from common.errors import UserError, first_line, require

MAX_ROW = 2**24  # characters in one row
# Legacy encodings cannot be told apart, so they are read as UTF-8, which fails at their first special character.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


def _open_zstd(path: Path) -> io.BufferedReader:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


_UNPACK: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh.1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,  # pzstd starts with a frame to be skipped
}


def opened(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except OSError as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None


def first_bytes(path: Path) -> bytes:
    with opened(path) as stream:
        return stream.read(8)


def _unpacked(path: Path) -> Any:
    magic = first_bytes(path)
    require(not magic.startswith(b"PK\x03\x04"), f"{path} is a zip file or a workbook; unpack it or save it as CSV")
    for mark, opener in _UNPACK.items():
        if re.match(mark, magic):
            return opener(path)
    return opened(path)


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
        with _unpacked(path) as raw:
            import chardet  # here, so that rows from memory need none of it

            found = chardet.detect(raw.read(4096), include_encodings=_ENCODINGS, no_match_encoding="utf-8")
        with _unpacked(path) as raw:
            # chardet names no encoding for what is full of control characters. Text finds a bad byte by its escape.
            yield Text(path, io.TextIOWrapper(raw, found["encoding"] or "utf-8", "surrogateescape"))
    except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} cannot be read: {first_line(error)}") from None
