"""Checkpoint folders on disk: each appears whole or not at all, is verified before use, and is pruned with care."""

import json
import re
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import files
from common.console import say
from common.errors import Failure, first_line, require

FORMAT = 2
STATE = "state.json"
PARTIAL = ".checkpoint.partial"
# What is ours in a folder whose STATE cannot be read.
_TENSOR_FILES = ("tensors-[0-9]*.safetensors", "model-[0-9]*.safetensors", "training/tensors-[0-9]*.safetensors")


def crc(path: Path) -> int:
    value = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**24):
            value = zlib.crc32(chunk, value)
    return value


def _folders(out: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in out.glob("checkpoint-*/")]
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def _names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def _remove(folder: Path) -> None:
    """Whatever else someone has put in the folder stays. STATE goes last, so that a kill leaves the list behind."""
    ours = {str(path.relative_to(folder)) for pattern in _TENSOR_FILES for path in folder.glob(pattern)}
    with suppress(FileNotFoundError, ValueError, KeyError):
        state = json.loads((folder / STATE).read_bytes())
        ours |= {*state["files"], *state.get("configs", ())}
    for name in _names(folder):
        if name in ours:
            (folder / name).unlink()
    for path in {(folder / name).parent for name in ours} - {folder}:
        with suppress(OSError):  # not empty
            path.rmdir()
    (folder / STATE).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def begin(out: Path) -> None:
    discard(out)
    (out / PARTIAL).mkdir()


def discard(out: Path) -> None:
    shutil.rmtree(out / PARTIAL, ignore_errors=True)


def commit(out: Path, state: dict[str, Any], keep: int) -> None:
    """Give the scratch folder its name, and only then prune. `state["files"]` has the tensor files' checksums."""
    partial, final = out / PARTIAL, out / f"checkpoint-{state['step']}"
    names = _names(partial)
    configs = [name for name in names if name not in state["files"]]
    for name in configs:
        files.sync(partial / name)
    files.write_json(partial / STATE, {"format": FORMAT, **state, "configs": configs})
    _remove(final)
    if final.exists():  # with someone's own files
        for name in [*names, STATE]:
            (final / name).parent.mkdir(exist_ok=True)
            (partial / name).replace(final / name)
        discard(out)
    else:
        partial.replace(final)
    files.sync(out)
    for folder in [path for step, path in _folders(out) if step <= state["step"] and (path / STATE).exists()][keep:]:
        _remove(folder)


def newest(out: Path) -> dict[str, Any] | None:
    """The state of the newest checkpoint whose tensor files are all there and unchanged."""
    for step, folder in _folders(out):
        try:
            state = json.loads((folder / STATE).read_bytes())
            require(state["format"] <= FORMAT, f"{folder} was written by a newer onepan")
            for name, expected in state["files"].items():
                if crc(folder / name) != expected:
                    raise ValueError(f"{name} is truncated or changed")
            return {**state, "step": step}
        except (FileNotFoundError, ValueError, KeyError) as error:
            say(f"skipping the damaged {folder}: {first_line(error)}")
        except OSError as error:  # it may be intact, so do not train over it
            raise Failure(f"cannot read {folder}: {first_line(error)}") from None
    return None
