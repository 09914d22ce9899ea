"""From a checkpoint back into an engine. Each rank reads its own shard of a tensor, if all see the files."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint import store
from common.checkpoint.contents import changing, engines_of, optimized_of, tensors_of
from common.engine.engine import Engine
from onepan import parts
from onepan.errors import require
from onepan.optimizers import kind
from onepan.weights import lazy, tensor_files


def as_format_2(folder: Path, state: dict[str, Any], engine: Engine, changing: list[str]) -> dict[str, Any]:
    """Upgrade a format 1 state, which has AdamW's moments and no index, and names parameters by their module paths."""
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


def _decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return lazy.whole(read(name))
        case {"dict": items}:
            return {key: _decode(inner, read) for key, inner in items.items()}
        case {"list": items}:
            return [_decode(inner, read) for inner in items]
        case {"tuple": items}:
            return tuple(_decode(inner, read) for inner in items)
    return value


def restore(out: Path, state: dict[str, Any], engine: Engine, weights_only: bool = False) -> None:
    world, folder = engine.world, out / f"checkpoint-{state['step']}"
    if state["format"] == 1:
        state = world.on_main(lambda: as_format_2(folder, state, engine, changing(engine)))
    tensors, optimized, weights = tensors_of(engine), optimized_of(engine), set(state["weights"])
    unknown = weights.difference(tensors)
    lacking = set(changing(engine)) - weights - engine.written  # `written` weights stay as the recipe just made them
    differing = sorted(unknown | lacking | set(state["optimizer"]).symmetric_difference(optimized))
    require(not differing, f"{folder} holds other weights than this model trains, such as {differing[:2]}")
    for name, (backend, parameter) in optimized.items():
        before, now = state["optimizer"][name]["class"], kind(backend.optimizers.param_groups[parameter][0])
        require(now == before, f"{folder} trained {name} with {before}, not {now}")
    contents = cache(lambda file: tensor_files.contents(folder / file))
    all_see_it = not world.any(not store.holds(folder, state))

    def read(name: str) -> Tensor:
        if name == "updates":
            return torch.tensor(float(state["updates"]))
        file, key = state["tensors"][name]
        if not (all_see_it or world.is_main):
            return world.broadcast(None)
        value = lazy.LazyParameter(contents(file)[key], partial(tensor_files.read, folder / file, key))
        return value if all_see_it else world.broadcast(lazy.whole(value))

    for prefix, one in engines_of(engine).items():
        counters = state["companions"][prefix] if prefix else state
        one.updates, one.skips = counters["updates"], counters["skips"]
        if one.dtype == torch.float16 and counters["loss_scale"] > 1:
            one.loss_scale = counters["loss_scale"]
    for name in state["weights"]:
        if f"weight/{name}" in state["tensors"]:
            owner, own_name = tensors[name]
            value, shape = read(f"weight/{name}"), tuple(owner.shapes[own_name])
            require(value.shape == shape, f"{folder} holds {name} with shape {tuple(value.shape)}, not {shape}")
            owner.write(own_name, value)
    for name, (backend, parameter) in () if weights_only else optimized.items():
        stored = state["optimizer"][name]
        own_state = {  # the backend reads its own shard of each tensor
            key: read(value["tensor"]) if isinstance(value, dict) and "tensor" in value else _decode(value, read)
            for key, value in stored["state"]["dict"].items()
        }
        if own_state:
            backend.write_state(parameter, own_state)
        optimizer, group = backend.optimizers.param_groups[parameter]
        group.update(_decode(stored["group"], read))
        vars(optimizer).update(_decode(stored["attributes"], read))
