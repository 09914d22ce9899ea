"""What a checkpoint holds: the model as stock readers know it, and beside it all else that a resume needs.

Tensors are whole and go by name, so any engine on any number of ranks can resume them. An index says which file has
which, so any rank may have written any. Nothing is pickled. docs/scaling.md has the format.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from common import files
from common.engine.backend import Backend
from common.engine.engine import Engine
from common.engine.trial import kind
from common.errors import Failure, first_line, require
from common.models import parts
from common.models.source import ADAPTER_WEIGHTS
from common.run import store
from common.run.export import file_keys, save_configs
from common.world import join

FILE_BYTES = 2**31


class _Writer:
    """Takes tensors on every rank, and writes them on the first, a file at a time."""

    def __init__(self, out: Path, step: int) -> None:
        self.out, self.step, self.world = out, step, join()
        self.checksums: dict[str, int] = {}
        self.index: dict[str, tuple[str, str]] = {}  # each tensor's file, and its key there
        self._waiting: dict[str, tuple[str, Tensor | None]] = {}
        self._bytes = 0
        self._unsound = False
        self._pattern = ""

    def on_main(self, work: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                work()
            except (OSError, SafetensorError) as error:
                store.discard(self.out)
                final = self.out / f"checkpoint-{self.step}"
                raise Failure(f"cannot save {final}: {first_line(error)}. Earlier checkpoints are untouched") from None

        self.world.on_main(attempt)

    def start(self, pattern: str) -> None:
        """Further tensors go to files of this name. With {} in it for a number, there may be several."""
        self.flush()
        self._pattern = pattern

    def add(self, name: str, tensor: Tensor, key: str = "", finite: bool = True) -> None:
        kept = tensor.to("cpu").contiguous() if self.world.is_main else None
        if kept is not None and finite and not kept.sum().isfinite():
            self._unsound = True
        self._waiting[name] = key or name, kept
        self._bytes += tensor.nbytes
        if self._bytes >= FILE_BYTES and "{" in self._pattern:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            file = self._pattern.format(len({file for file, _ in self.index.values()}))
            self.on_main(lambda: self._write(file))
            self.index |= {name: (file, key) for name, (key, _) in self._waiting.items()}
            self._waiting, self._bytes = {}, 0

    def _write(self, file: str) -> None:
        if self._unsound:
            raise OSError("the weights or the optimizer hold NaN or infinity")
        path = self.out / store.PARTIAL / file
        path.parent.mkdir(exist_ok=True)
        tensors, seen = {}, set()
        for key, tensor in self._waiting.values():
            assert tensor is not None
            tensors[key] = tensor.clone() if tensor.data_ptr() in seen else tensor  # ZeRO has one step count for many
            seen.add(tensor.data_ptr())
        save_file(tensors, path, {"format": "pt"})
        files.sync(path)
        self.checksums[file] = store.crc(path)

    def encode(self, name: str, value: object) -> object:
        """Optimizer state as JSON, with its tensors added under names that start with `name`."""
        if isinstance(value, Tensor):
            self.add(name, value)
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": {key: self.encode(f"{name}/{key}", inner) for key, inner in value.items()}}
        if isinstance(value, list | tuple):
            items = [self.encode(f"{name}/{n}", inner) for n, inner in enumerate(value)]
            return {"list" if isinstance(value, list) else "tuple": items}
        return value


def _decode(value: Any, read: Callable[[str], Tensor]) -> Any:
    match value:
        case {"tensor": name}:
            return read(name)
        case {"dict": items}:
            return {key: _decode(inner, read) for key, inner in items.items()}
        case {"list": items}:
            return [_decode(inner, read) for inner in items]
        case {"tuple": items}:
            return tuple(_decode(inner, read) for inner in items)
    return value


def _engines(engine: Engine, prefix: str = "") -> dict[str, Engine]:
    """The engine and those among its extras, each under the prefix that its names get."""
    found = {prefix: engine}
    for name, companion in engine.companions.items():
        found |= _engines(companion, f"{prefix}{name}.")
    return found


def _tensors(engine: Engine) -> dict[str, tuple[Engine, str]]:
    """For every tensor, its engine and its name there."""
    return {prefix + name: (one, name) for prefix, one in _engines(engine).items() for name in one.shapes}


def _changing(engine: Engine) -> list[str]:
    """What a resume restores: all but the stock parameters that are still as they were loaded."""
    names = []
    for prefix, one in _engines(engine).items():
        as_loaded = set(one.stock_names).intersection(one.parameters).difference(one.trained, one.written)
        names += [prefix + name for name in one.shapes if name not in as_loaded]
    return names


def _optimized(engine: Engine) -> dict[str, tuple[Backend, Tensor]]:
    trainers = {prefix: one for prefix, one in _engines(engine).items() if one.backend.optimizers.all}
    return {p + name: (one.backend, one.parameters[name]) for p, one in trainers.items() for name in one.trained}


def _counters(engine: Engine) -> dict[str, float]:
    return {"updates": engine.updates, "skips": engine.skips, "loss_scale": engine.loss_scale}


def save(out: Path, step: int, engine: Engine, state: dict[str, Any], keep: int) -> None:
    writer, model, trained = _Writer(out, step), engine.inner, set(engine.trained)
    writer.on_main(lambda: store.begin(out))
    keys = file_keys(engine) if trained.intersection(engine.stock_names) else {}
    is_adapter = model is not None and parts.is_adapted(model.lm)
    writer.start(ADAPTER_WEIGHTS if is_adapter else "model-{:05d}.safetensors")
    for name, key in keys.items():
        writer.add(f"weight/{name}", engine.read(name), key, finite=name in trained)
    writer.start("training/tensors-{:05d}.safetensors")
    weight_map = {key: file for file, key in writer.index.values()}
    tensors, changing = _tensors(engine), _changing(engine)
    for name in changing:
        if name not in keys:
            owner, own_name = tensors[name]
            writer.add(f"weight/{name}", owner.read(own_name), finite=name in trained)
    optimizer_state = {}
    for name, (backend, parameter) in _optimized(engine).items():
        optimizer, _ = backend.optimizers.homes[parameter]
        optimizer_state[name] = {
            "class": kind(optimizer),
            "state": writer.encode(f"optimizer/{name}", backend.read_state(parameter)),
            "group": writer.encode(f"group/{name}", backend.optimizers.group_state(parameter)),
            "attributes": writer.encode(f"attribute/{name}", backend.optimizers.attribute_state(optimizer)),
        }
    writer.flush()

    def commit() -> None:
        if model and keys:
            save_configs(model, out / store.PARTIAL)
        if keys and not is_adapter:
            index = {"metadata": {}, "weight_map": weight_map}
            files.write_json(out / store.PARTIAL / "model.safetensors.index.json", index)
        companions = {prefix: _counters(one) for prefix, one in _engines(engine).items() if prefix}
        counters = {"step": step, **_counters(engine), "companions": companions}
        contents = {"files": writer.checksums, "tensors": writer.index, "weights": changing}
        store.commit(out, {**counters, **state, **contents, "optimizer": optimizer_state}, keep)

    writer.on_main(commit)


def _from_format_1(folder: Path, state: dict[str, Any], engine: Engine) -> dict[str, Any]:
    """It has AdamW's moments and no index, and names a parameter by its path in the engine's module."""
    file_of = {key: file for file in state["files"] for key in safe_open(folder / file, "pt").keys()}  # noqa: SIM118
    name_of = {path: name for name, path in engine.paths.items()}
    index, optimizer = {key: (file, key) for key, file in file_of.items()}, {}
    for path in [key.removeprefix("weight/") for key in file_of if key.startswith("weight/")]:
        name = name_of.get(path, path)
        index[f"weight/{name}"] = index[f"weight/{path}"]
        moments = {moment: {"tensor": f"{moment}/{path}"} for moment in ("exp_avg", "exp_avg_sq")}
        adam = {"step": {"tensor": "updates"}, **moments} if state["updates"] else {}
        optimizer[name] = {"class": "AdamW", "state": {"dict": adam}, "group": {"dict": {}}, "attributes": {"dict": {}}}
    buffers = [name for name in _changing(engine) if name in engine.paths and name not in engine.trained]
    return state | {"tensors": index, "optimizer": optimizer, "weights": [*optimizer, *buffers], "companions": {}}


def load(out: Path, state: dict[str, Any], engine: Engine) -> None:
    world, folder = engine.world, out / f"checkpoint-{state['step']}"
    if state["format"] == 1:
        state = world.on_main(lambda: _from_format_1(folder, state, engine))
    tensors, optimized, weights = _tensors(engine), _optimized(engine), set(state["weights"])
    unknown = weights.difference(tensors)
    lacking = set(_changing(engine)) - weights
    differing = sorted(unknown | lacking | set(state["optimizer"]).symmetric_difference(optimized))
    require(not differing, f"{folder} holds other weights than this model trains, such as {differing[:2]}")
    for name, (backend, parameter) in optimized.items():
        before, now = state["optimizer"][name]["class"], kind(backend.optimizers.homes[parameter][0])
        require(now == before, f"{folder} trained {name} with {before}, not {now}")
    opened = cache(lambda file: safe_open(folder / file, "pt"))

    def read(name: str) -> Tensor:
        if name == "updates":
            return torch.tensor(float(state["updates"]))
        file, key = state["tensors"][name]
        return world.broadcast(opened(file).get_tensor(key) if world.is_main else None)

    for prefix, one in _engines(engine).items():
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
    for name, (backend, parameter) in optimized.items():
        stored = state["optimizer"][name]
        if own_state := _decode(stored["state"], read):
            backend.write_state(parameter, own_state)
        optimizer, group = backend.optimizers.homes[parameter]
        group.update(_decode(stored["group"], read))
        vars(optimizer).update(_decode(stored["attributes"], read))
