"""Writing files so that a kill leaves the old content or the new, and never half of either."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from onepan.errors import Failure, UserError, first_line, require


def cache_folder(cache_dir: str | None) -> Path:
    """For what onepan can compute again."""
    usual = cache_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ONEPAN_CACHE") or Path(usual, "onepan")).expanduser()


def sync(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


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
    """A hard link, which keeps its content when the file is replaced or removed. Returns whether `other` exists now."""
    try:
        other.hardlink_to(path.resolve())
    except OSError:  # they do not cross file systems, and some have none
        if or_copy:
            shutil.copyfile(path, other)
    return other.exists()


def new_file(name: str) -> Path:
    """Check, before the work is done, that --out can be written and would replace nothing."""
    path = Path(name)
    require(not path.exists(), f"--out {name} already exists")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out {name} cannot be written: {error.strerror}") from None
    return path


def new_folder(name: str) -> Path:
    path = Path(name)
    empty = path.is_dir() and all(child.name.startswith(".") for child in path.iterdir())
    return path if empty else new_file(name)


def lock(out: Path, holder: str = "a run") -> int:
    """A file descriptor that keeps other writers out of --out until it is closed."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(out / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise UserError(f"--out {out} cannot be used as a folder: {error.strerror}") from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise UserError(f"--out {out} is in use by {holder} that is still going") from None
    except OSError:
        pass  # some cluster file systems have no locks
    return descriptor


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` once all of them are written."""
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
