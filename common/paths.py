"""Where a program writes: its --out, and the cache."""

import fcntl
import os
from pathlib import Path

from onepan.errors import UserError, require


def cache_folder(cache_dir: str | None) -> Path:
    """Return the folder for files that onepan can compute again."""
    usual = cache_dir or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ONEPAN_CACHE") or Path(usual, "onepan")).expanduser()


def _new_path(name: str) -> Path:
    """Check, before the work is done, that --out can be written and would replace nothing."""
    path = Path(name)
    require(not path.exists(), f"--out {name} already exists; choose another name, or delete it")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"--out {name} cannot be written: {error.strerror}") from None
    return path


def new_jsonl(name: str) -> Path:
    is_table = Path(name).suffix.lower() in (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
    require(not is_table, f"--out {name} would hold JSON lines; end its name in .jsonl")
    return _new_path(name)


def new_folder(name: str) -> Path:
    path = Path(name)
    empty = path.is_dir() and all(child.name.startswith(".") for child in path.iterdir())
    return path if empty else _new_path(name)


def lock_folder(out: Path, holder: str = "a run") -> int:
    """Keep other processes from writing to --out, until the file descriptor that this returns is closed."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(out / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
    except OSError as error:
        raise UserError(f"--out {out} cannot be used as a folder: {error.strerror}") from None
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        os.close(descriptor)
        raise UserError(f"--out {out} is in use by {holder} that is still going") from None
    except OSError:
        pass  # some cluster file systems have no locks
    return descriptor
