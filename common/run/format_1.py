"""Resuming from a checkpoint in format 1."""

from pathlib import Path
from typing import Any

from common import tensor_files
from common.engine.engine import Engine
from common.models import parts


def as_format_2(folder: Path, state: dict[str, Any], engine: Engine, changing: list[str]) -> dict[str, Any]:
    """It has AdamW's moments and no index, and names a parameter by its path in the engine's module."""
    file_of = {key: file for file in state["files"] for key in tensor_files.contents(folder / file)}
    name_of = {old: name for name, path in engine.paths.items() for old in (parts.in_text_class(path), path)}
    towers = tuple(f".{name}." for name in parts.towers(engine.inner.base)) if engine.inner else ()
    index, optimizer = {key: (file, key) for key, file in file_of.items()}, {}
    for path in [key.removeprefix("weight/") for key in file_of if key.startswith("weight/")]:
        if any(tower in path for tower in towers):  # text gave it no gradient
            continue
        name = name_of.get(path, path)
        index[f"weight/{name}"] = index[f"weight/{path}"]
        moments = {moment: {"tensor": f"{moment}/{path}"} for moment in ("exp_avg", "exp_avg_sq")}
        adam = {"step": {"tensor": "updates"}, **moments} if state["updates"] else {}
        optimizer[name] = {"class": "AdamW", "state": {"dict": adam}, "group": {"dict": {}}, "attributes": {"dict": {}}}
    buffers = [name for name in changing if name in engine.paths and name not in engine.trained]
    return state | {"tensors": index, "optimizer": optimizer, "weights": [*optimizer, *buffers], "companions": {}}
