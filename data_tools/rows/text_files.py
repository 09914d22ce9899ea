"""From a file to text with \\n line ends, whatever its compression and encoding."""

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

from onepan.errors import UserError, first_line, require

MAX_ROW = 2**24  # characters in one row
_SAMPLE = 2**18  # bytes, from which the encoding is found
_NOT_TEXT = re.compile("[\x00\udc80-\udcff]")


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
