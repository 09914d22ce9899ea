"""The files that hold a source's weights: finding and downloading them, and reading what lies beside the model."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from onepan import internals, parts
from onepan.weights import lazy, tensor_files
from onepan.weights.source import ADAPTER_WEIGHTS, Source

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
EXTRAS = "extras"  # the folder for a recipe's own tensors


def weights_digest(name: str) -> str:
    """Return a hub model's name, or a digest of samples from a folder's weights, which survives moving the folder."""
    if not Path(name).is_dir():
        return name
    samples = hashlib.sha256()
    for file in sorted(path for pattern in ("*.safetensors", "*.bin") for path in Path(name).glob(pattern)):
        size = file.stat().st_size
        with file.open("rb") as stream:
            for offset in range(0, size, max(2**16, size // 256)):
                stream.seek(offset)
                samples.update(stream.read(2**16))
    return samples.hexdigest()[:16]


def fetch(source: Source) -> None:
    """Download one format of the weights, without the copies that many repositories hold in others."""
    if Path(source.base).is_dir():
        return
    with source.loading("weights"):
        for weights in ("model*.safetensors", "pytorch_model*.bin"):
            wanted = ["*.json", "*.py", weights]
            folder = snapshot_download(source.base, allow_patterns=wanted, ignore_patterns="*/*", **source.hub)
            if any(Path(folder).glob(weights)):
                return
        raise OSError("its repository has none")


def weight_files(source: Source) -> list[Path]:
    """List the safetensors files of the full weights, downloaded if need be. Another format has none."""

    def find(name: str, needed: bool) -> str:
        return internals.hub_file(source.base, name, needed, **source.hub)

    with source.loading("weights"):
        if single := find(WEIGHTS, needed=False):
            return [Path(single)]
        index = find(INDEX, needed=False)
        names = set(json.loads(Path(index).read_bytes())["weight_map"].values()) if index else ()
        return [Path(find(name, needed=True)) for name in sorted(names)]


def processor_place(source: Source) -> tuple[str, dict[str, Any]]:
    """Return the name and the hub's options under which the processor is found. An adapter may have its own."""
    has_own = source.is_adapter and any((source.folder / name).is_file() for name in PROCESSOR_FILES)
    return (str(source.folder), {}) if has_own else (source.base, source.hub)


def processor_files(source: Source) -> dict[str, bytes]:
    """Read the settings that prepare a tower's inputs."""
    with source.loading("processor"):
        place, hub = processor_place(source)
        paths = [internals.hub_file(place, name, needed=False, **hub) for name in PROCESSOR_FILES]
        return {Path(path).name: Path(path).read_bytes() for path in paths if path}


def is_stored_in_bf16(source: Source) -> bool:
    first = weight_files(source)[:1] if source.seed is None else []
    tensors = [*source.adapter_tensors.values(), *(x for file in first for x in tensor_files.contents(file).values())]
    return torch.bfloat16 in {source.config.dtype, *(tensor.dtype for tensor in tensors)}


def read_module(source: Source, name: str) -> dict[str, Tensor]:
    """Read the state dict of a module that is stored beside the language model. It is empty if there is none."""
    places = [(Path(source.name, EXTRAS, f"{name}.safetensors"), "")]
    places += [(source.folder / ADAPTER_WEIGHTS, parts.base_key(f"{name}."))]
    places += [(path, f"{name}.") for path in weight_files(source)]
    for path, prefix in places:
        with source.loading(name):
            held = tensor_files.contents(path) if path.is_file() else {}
            keys = [key for key in held if key.startswith(prefix)]
            values = [tensor_files.read(path, key, lazy.ALL).view(held[key].shape) for key in keys]
        if keys:
            return {key.removeprefix(prefix): value for key, value in zip(keys, values)}
    if weight_files(source) or not parts.is_classifier(source.config):
        return {}
    with source.loading(name) as options:  # from files in another format
        classifier = AutoModelForSequenceClassification.from_pretrained(source.base, **options | source.hub)
        return classifier.get_submodule(name).state_dict()
