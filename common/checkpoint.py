"""Checkpoints: whole fp32 tensors by parameter name, so that any engine on any number of ranks can resume them.

The first rank writes and reads, a file at a time. Nothing is pickled.
"""

import json
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from common import files
from common.engine import MOMENTS, Engine
from common.messages import Failure, first_line, require, say

FORMAT = 1
FILE_BYTES = 2**31
STATE = "state.json"


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as stream:
        while chunk := stream.read(2**24):
            crc = zlib.crc32(chunk, crc)
    return crc


def _folders(out: Path) -> list[tuple[int, Path]]:
    """Newest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in out.glob("checkpoint-*/")]
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def _remove(folder: Path) -> None:
    """Whatever else someone has put in the folder stays."""
    for path in [folder / STATE, *folder.glob("tensors-[0-9]*.safetensors")]:
        path.unlink(missing_ok=True)
    if folder.is_dir() and not any(folder.iterdir()):
        folder.rmdir()


def _groups(engine: Engine) -> list[list[tuple[str, str | None]]]:
    groups: list[list[tuple[str, str | None]]] = []
    size = FILE_BYTES
    for name in engine.trained:
        for moment in (None, *MOMENTS) if engine.updates else (None,):
            if size >= FILE_BYTES:
                groups.append([])
                size = 0
            groups[-1].append((name, moment))
            size += 4 * engine.shapes[name].numel()
    return groups


def save(out: Path, step: int, engine: Engine, state: dict[str, Any], keep: int) -> None:
    world, partial, final = engine.world, out / ".checkpoint.partial", out / f"checkpoint-{step}"
    listing: dict[str, int] = {}
    tensors: dict[str, torch.Tensor] = {}

    def begin() -> None:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()

    def write() -> None:
        path = partial / f"tensors-{len(listing):05d}.safetensors"
        if not all(tensor.sum().isfinite() for tensor in tensors.values()):
            raise OSError("the weights or the optimizer hold NaN or infinity")
        save_file(tensors, path)
        files.sync(path)
        listing[path.name] = _crc(path)

    def commit() -> None:
        counters = {"updates": engine.updates, "skips": engine.skips, "loss_scale": engine.loss_scale}
        files.write_json(partial / STATE, {"format": FORMAT, "step": step, "files": listing, **counters, **state})
        _remove(final)
        for stranger in final.glob("*"):
            stranger.rename(partial / stranger.name)
        partial.replace(final)
        files.sync(out)
        for folder in [path for n, path in _folders(out) if n <= step and (path / STATE).exists()][keep:]:
            _remove(folder)

    def attempt(work: Any) -> None:
        try:
            work()
        except (OSError, SafetensorError) as error:
            _remove(partial)
            raise Failure(f"cannot save {final}: {first_line(error)}. Earlier checkpoints are untouched") from None

    world.on_main(lambda: attempt(begin))
    for group in _groups(engine):
        tensors.clear()
        for name, moment in group:
            value = engine.read(name, moment)
            if world.is_main:
                tensors[f"{moment or 'weight'}/{name}"] = value.to("cpu").contiguous()
        world.on_main(lambda: attempt(write))
    world.on_main(lambda: attempt(commit))


def newest(out: Path) -> dict[str, Any] | None:
    """The state of the newest checkpoint whose files are all there and unchanged."""
    for step, folder in _folders(out):
        try:
            state = json.loads((folder / STATE).read_bytes())
            require(state["format"] <= FORMAT, f"{folder} was written by a newer onepan")
            for name, crc in state["files"].items():
                if _crc(folder / name) != crc:
                    raise ValueError(f"{name} is truncated or changed")
            return {**state, "step": step}
        except (FileNotFoundError, ValueError, KeyError) as error:
            say(f"skipping the damaged {folder}: {first_line(error)}")
        except OSError as error:  # it may be intact, so do not train over it
            raise Failure(f"cannot read {folder}: {first_line(error)}") from None
    return None


def load(out: Path, state: dict[str, Any], engine: Engine) -> None:
    world, folder = engine.world, out / f"checkpoint-{state['step']}"
    engine.updates, engine.skips = state["updates"], state["skips"]
    if engine.dtype == torch.float16 and state["loss_scale"] > 1:
        engine.loss_scale = state["loss_scale"]
    readers = [safe_open(folder / name, "pt") for name in state["files"]] if world.is_main else []
    reader_of = {key: reader for reader in readers for key in reader.keys()}  # noqa: SIM118 (not a dict)
    stored = world.on_main(lambda: {key.split("/", 1)[1] for key in reader_of})
    require(stored == set(engine.trained), f"{folder} holds other weights than this model trains")
    with engine.restoring():
        for name, moment in (entry for group in _groups(engine) for entry in group):
            value = torch.empty(engine.shapes[name], device=world.device)
            if world.is_main:
                key = f"{moment or 'weight'}/{name}"
                value.copy_(reader_of[key].get_tensor(key))
            if world.size > 1:
                dist.broadcast(value, 0)
            engine.write(name, moment, value)
