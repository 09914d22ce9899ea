"""What a checkpoint holds: the model in Hugging Face's format, and beside it all else that a resume needs.

Tensors are whole and go by name, so any engine on any number of ranks can resume them. An index says which file has
which. Nothing is pickled. docs/resume.md has the format.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from common.checkpoint.export import extra_place, file_keys, is_bf16, name_base
from common.checkpoint.store import TRAINING, Save
from common.engine.backend import Backend
from common.engine.engine import Engine
from common.models.model import Model
from common.world import join
from onepan import parts
from onepan.errors import require
from onepan.optimizers import kind
from onepan.weights import lazy, model_files
from onepan.weights.sharded import Entry, Shard
from onepan.weights.source import ADAPTER_WEIGHTS, EXTRAS

_TUPLE = "onepan:tuple"

FILE_BYTES = 2**31
STORED_CLASS = "stored_class"  # the folder for the config of the class that an adapter is merged into
_MODEL_FILES, _TRAINING_FILES = "model-{:05d}.safetensors", TRAINING + "/tensors-{:05d}.safetensors"


def _state_as_json(value: object, name: str) -> Any:
    """Encode a recipe's state as JSON that a resume gets back exactly, or raise an error that calls it `name`."""
    if isinstance(value, dict):
        for key in value:
            require(isinstance(key, str), f"cannot save {name}: a resume would turn its key {key!r} into a string")
        return {key: _state_as_json(inner, f"{name}[{key!r}]") for key, inner in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) in (int, float) else _state_as_json(item, name) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    is_plain = isinstance(value, str | int | float | None)
    require(is_plain, f"cannot save {name}: it holds a {type(value).__name__}, which is no JSON value")
    return value


def state_from_json(value: Any) -> Any:
    if isinstance(value, dict) and _TUPLE in value:
        return tuple(state_from_json(value[_TUPLE]))
    if isinstance(value, dict):
        return {key: state_from_json(inner) for key, inner in value.items()}
    return list(map(state_from_json, value)) if isinstance(value, list) else value


def _of_first_rank(tensor: Tensor) -> Shard:
    """Make a shard that only the first rank fills, for a tensor that differs by rank, such as a running mean."""
    shard = Shard.whole(tensor)
    return shard if join().is_main else shard._replace(values=shard.values[:0])


def _encode(name: str, value: object, entries: dict[str, Entry]) -> object:
    """Encode optimizer state as JSON, and add its tensors to `entries` under names that start with `name`."""
    if isinstance(value, Tensor | Shard):
        entries[name] = Entry(_TRAINING_FILES, name, value if isinstance(value, Shard) else _of_first_rank(value))
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": {key: _encode(f"{name}/{key}", inner, entries) for key, inner in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(f"{name}/{n}", inner, entries) for n, inner in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    return value


def engines_of(engine: Engine, prefix: str = "") -> dict[str, Engine]:
    """Collect the engine and its extra engines, each under the prefix that its tensors' names get."""
    found = {prefix: engine}
    for name, extra_engine in engine.extra_engines.items():
        found |= engines_of(extra_engine, f"{prefix}{name}.")
    return found


def tensors_of(engine: Engine) -> dict[str, tuple[Engine, str]]:
    """Map every tensor's full name to its engine and its name in that engine."""
    return {prefix + name: (one, name) for prefix, one in engines_of(engine).items() for name in one.shapes}


def changing(engine: Engine) -> list[str]:
    """List the tensors that a resume restores: all but the Hugging Face parameters that are still as loaded."""
    names = []
    for prefix, one in engines_of(engine).items():
        as_loaded = set(one.hf_names).intersection(one.parameters).difference(one.trained, one.written)
        names += [prefix + name for name in one.shapes if name not in as_loaded]
    return names


def optimized_of(engine: Engine) -> dict[str, tuple[Backend, Tensor]]:
    trainers = {prefix: one for prefix, one in engines_of(engine).items() if one.backend.optimizers.all}
    return {p + name: (one.backend, one.parameters[name]) for p, one in trainers.items() for name in one.trained}


def _counters(engine: Engine) -> dict[str, float]:
    return {"updates": engine.updates, "skips": engine.skips, "loss_scale": engine.loss_scale}


def _weights(engine: Engine, keys: Mapping[str, str]) -> dict[str, Entry]:
    """Give each weight a file: the model's where Hugging Face looks, and the recipe's own where an export has them."""
    is_adapter = engine.inner is not None and parts.is_adapted(engine.inner.lm)
    places = {name: (ADAPTER_WEIGHTS if is_adapter else _MODEL_FILES, key) for name, key in keys.items()}
    for name in changing(engine):
        if name in engine.shapes and name not in engine.hf_names:
            file, key = extra_place(name)
            places.setdefault(name, (f"{EXTRAS}/{file}", key))
        places.setdefault(name, (_TRAINING_FILES, f"weight/{name}"))
    tensors, trained, entries = tensors_of(engine), set(engine.trained), {}
    first_name = parts.first_names(engine.inner.base) if engine.inner else {}
    for name, (file, key) in places.items():
        owner, own_name = tensors[first_name.get(name, name)]
        shard = owner.shard(own_name) if own_name in owner.parameters else _of_first_rank(owner.read(own_name))
        entries[f"weight/{name}"] = Entry(file, key, shard, must_be_finite=name in trained)
    return entries


def _unloaded(model: Model) -> dict[str, Entry]:
    """Make entries for the weights that came with the model but that its class does not load. Rank 0 holds them."""
    held = {key: lazy.whole(tensor) for key, tensor in parts.unloaded(model.lm).items() if join().is_main}
    kinds = join().on_main(lambda: {key: (tensor.shape, tensor.dtype) for key, tensor in held.items()})
    shards = {
        key: Shard(shape, 0, held.get(key, torch.empty(0, dtype=dtype)).flatten())
        for key, (shape, dtype) in kinds.items()
    }
    return {key: Entry(_MODEL_FILES, key, shard, must_be_finite=False) for key, shard in shards.items()}


def _save_configs(model: Model, folder: Path) -> None:
    name_base(model)
    model_files.save_configs(model.lm, folder, model.stored_config)
    if model.stored_config and parts.is_adapted(model.lm):  # beside an adapter, it would pass for a whole model's
        model.stored_config.save_pretrained(folder / STORED_CLASS)
    if model.source:
        model_files.save_tokenizer(model.source.tokenizer, folder, None if model.stored_config else model.base)
    model_files.add_old_spellings(folder)


def save(
    out: Path,
    step: int,
    engine: Engine,
    state: dict[str, Any],
    commit: Callable[[dict[str, Any]], None],
    attached: Mapping[str, bytes],
) -> Save:
    """Begin a checkpoint of the engine as it is now. Once its files are written, the first rank calls `commit`."""
    saving, model = Save(out, step), engine.inner
    keys = file_keys(engine) if set(engine.trained).intersection(engine.hf_names) else {}
    entries, optimizer_state = _weights(engine, keys), {}
    if model and keys and not (model.stored_config or parts.is_adapted(model.lm)):
        unloaded = _unloaded(model)
        entries |= {f"weight/{key}": entry for key, entry in unloaded.items()}
        keys |= {key: key for key in unloaded}
    model_bytes = sum(entry.nbytes for entry in entries.values() if entry.file == _MODEL_FILES)
    for name, (backend, parameter) in optimized_of(engine).items():
        optimizer, _ = backend.optimizers.param_groups[parameter]
        optimizer_state[name] = {
            "class": kind(optimizer),
            "state": _encode(f"optimizer/{name}", backend.state_shards(parameter), entries),
            "group": _encode(f"group/{name}", backend.optimizers.group_state(parameter), entries),
            "attributes": _encode(f"attribute/{name}", backend.optimizers.attribute_state(optimizer), entries),
        }
    extra_counters = {prefix: _counters(one) for prefix, one in engines_of(engine).items() if prefix}
    counters = {"step": step, **_counters(engine), "companions": extra_counters, "bf16": is_bf16(engine)}
    contents = {"weights": changing(engine), "attached": list(attached), "optimizer": optimizer_state}
    own = {"recipe": _state_as_json(state.get("recipe", {}), "run.state")}
    as_of_now = json.dumps({**counters, **state, **own, **contents})

    def write_small_files() -> None:
        if model and keys:
            _save_configs(model, saving.folder)
        for name, content in attached.items():
            (saving.folder / name).write_bytes(content)

    def finish(checksums: dict[str, int], places: dict[str, tuple[str, str]]) -> None:
        if model_bytes:
            file_of = {key: places[f"weight/{name}"][0] for name, key in keys.items()}
            model_files.save_index(saving.folder, file_of, model_bytes)
        commit(json.loads(as_of_now) | {"files": checksums, "tensors": places})

    saving.on_main(write_small_files)
    saving.start(entries, FILE_BYTES, finish)
    return saving
