"""Writing files so that a kill leaves the old content or the new, and never half of either."""

import json
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from onepan.errors import Failure, first_line


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def crc(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**24):
            value = zlib.crc32(chunk, value)
    return value


def write_bytes(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def link(path: Path, other: Path, or_copy: bool = True) -> bool:
    """Hard-link `other` to the file, to outlast its replacement or removal. Return whether `other` exists now."""
    try:
        other.hardlink_to(path.resolve())
    except OSError:  # they do not cross file systems, and some have none
        if or_copy:
            shutil.copyfile(path, other)
    return other.exists()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files move into `folder` once all of them are written."""
    partial = folder / ".export.partial"
    shutil.rmtree(partial, ignore_errors=True)
    try:
        partial.mkdir(parents=True)
        yield partial
        for path in partial.iterdir():
            sync(path)
        for path in partial.iterdir():
            path.replace(folder / path.name)
    except (OSError, SafetensorError) as error:
        raise Failure(f"cannot write to {folder}: {first_line(error)}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
