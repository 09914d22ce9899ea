"""A format 1 checkpoint holds only the trained weights. The rest of its model follows from the run's settings."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from common import Source
from common.flags import ModelFlags
from common.models.model import lora_of
from common.stored_run import CONFIG
from data_tools.chat.encoder import Encoder
from data_tools.chat.templates import set_template
from onepan import parts
from onepan.errors import require
from onepan.weights import lazy, loading, tensor_files

_SEMINAT_FILE = "seminat_config.json"
_SEMINAT_SHAPE = {"format": 1, "chunk_size_limit": 4, "chunking": "words", "decoder_layers": 2}


def _started_from(record: dict[str, Any], like: Source, model: str | None) -> Source:
    settings = record["settings"]
    source = replace(like, name=model or settings["model"], flag="--model", resumes=record)
    if adapter := settings.get("init_adapter_dir"):
        source = replace(source, name=adapter, on_base=source.base)
    is_same = source.fingerprint() == record["fingerprints"]["model"]
    require(is_same, f"{source.name} is not the model that this run started from; name that with --model")
    if record["recipe"] != "cpt_packed":
        set_template(source, settings.get("chat_template"))
        source.stop_ids = Encoder(source.tokenizer).stop_ids(source.generation_config)
    if settings.get("yarn_factor", 1) > 1:
        source.stretch_context(settings["yarn_factor"])
    return source


def _seminat_shape(source: Source, settings: dict[str, Any]) -> bytes:
    if (path := Path(source.name, _SEMINAT_FILE)).exists():
        return path.read_bytes()
    return json.dumps({name: settings.get(name) or default for name, default in _SEMINAT_SHAPE.items()}).encode()


def restore(
    path: Path, state: dict[str, Any], like: Source, model: str | None
) -> tuple[Source, PreTrainedModel, dict[str, Tensor], dict[str, bytes]]:
    """Return the checkpoint's source, its model with lazy weights, and the recipe's own tensors and files."""
    described = path.resolve().parent / CONFIG
    require(described.is_file(), f"{path} is in format 1, and needs its run's {CONFIG} in the folder above it")
    record = json.loads(described.read_bytes())
    settings, source = record["settings"], _started_from(record, like, model)
    lora = {name: value for name, value in settings.items() if name in ModelFlags.rules() and name.startswith("lora_")}
    lm = loading.trainable(source, torch.float32, lora_of(ModelFlags(**lora), source))
    stored = {
        key.removeprefix("weight/"): lazy.LazyParameter(other, partial(tensor_files.read, path / file, key))
        for file in state["files"]
        for key, other in tensor_files.contents(path / file).items()
        if key.startswith("weight/")
    }
    prefix = "backbone.lm." if record["recipe"] == "seminat_fsdp" else "lm."

    def trained(name: str, loaded: torch.nn.Parameter) -> torch.nn.Parameter:
        found = stored.pop(prefix + name, stored.pop(prefix + parts.in_text_class(name), loaded))
        require(found.shape == loaded.shape, f"{path} holds {name} in another shape than its model has")
        return found

    lazy.replace(lm, trained)
    for tower in parts.towers(parts.base_of(lm)):  # text gave an adapter there no gradient
        stored = {name: tensor for name, tensor in stored.items() if f".{tower}." not in name}
    unplaced = [name for name in stored if name.startswith(prefix) or ".lm." in name]
    require(not unplaced, f"{path} holds weights that its model has no place for, such as {unplaced[:2]}")
    attached = {_SEMINAT_FILE: _seminat_shape(source, settings)} if record["recipe"] == "seminat_fsdp" else {}
    return source, lm, {name: lazy.whole(tensor) for name, tensor in stored.items()}, attached
