"""Weights as a vLLM server has to be given them, where that differs from how they are stored."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from common.models import kept_base
from common.world import join
from onepan import files, parts
from onepan.weights import lazy, tensor_files
from onepan.weights.loading import lazy_model
from onepan.weights.model_files import save_pretrained
from onepan.weights.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, ships_with_tower, weights_digest


def is_base(root: str, source: Source) -> bool:
    """Whether a server that was started on this name or folder has the source's base."""
    if root == source.base:
        return True
    folders = {path.parent for path in source.weight_files()}
    return Path(root).is_dir() and weights_digest(root) in map(weights_digest, map(str, folders))


def has_masters(source: Source) -> bool:
    """Whether its base is a run's fp32 weights, which a server in half precision would round to nearest."""
    if not kept_base.is_from_a_run(Path(source.base)):
        return False
    tensors = [tensor for path in source.weight_files() for tensor in tensor_files.contents(path).values()]
    return bool(tensors) and max(tensors, key=torch.numel).dtype == torch.float32


def write_rounded_base(source: Source, dtype: torch.dtype, folder: Path) -> None:
    """All ranks call this."""
    lm = lazy_model(source.as_class(with_towers=True))
    lazy.cast(lm, dtype)
    join().on_main(lambda: save_pretrained(lm, source.tokenizer, folder))


def for_served_class(adapter: Path, source: Source, folder: Path) -> Path:
    """vLLM runs a model with its tower, and silently ignores an adapter whose keys are for the text part alone."""
    if not ships_with_tower(source.config):
        return adapter
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    modules = [parts.base_key(name) for name, _ in source.as_class(with_towers=True).on_meta().named_modules()]
    served = {parts.in_text_class(name): name for name in modules}
    renamed, targets = {}, set()
    for key, tensor in tensors.items():
        module, lora, rest = key.partition(".lora_")
        module, wrapper, inner = module.partition(".base_layer")
        renamed[served.get(module, module) + wrapper + inner + lora + rest] = tensor
        targets.add(served.get(module, module).removeprefix(parts.base_key("")))
    config = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    config["target_modules"] = sorted(targets)
    with files.staged(folder) as partial:
        save_file(renamed, partial / ADAPTER_WEIGHTS, {"format": "pt"})
        files.write_json(partial / ADAPTER_CONFIG, config)
    return folder
