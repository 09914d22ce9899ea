"""Weights as a vLLM server has to be given them, where that differs from how they are stored."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from onepan import files, parts
from onepan.group import Group
from onepan.weights import lazy, tensor_files
from onepan.weights.loading import lazy_model, on_meta, ships_with_tower
from onepan.weights.model_files import save_pretrained
from onepan.weights.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, weight_files, weights_digest


def is_base(root: str, source: Source) -> bool:
    """Tell whether a server that was started on this name or folder has the source's base model."""
    if root == source.base:
        return True
    folders = {path.parent for path in weight_files(source)}
    return Path(root).is_dir() and weights_digest(root) in map(weights_digest, map(str, folders))


def is_stored_in_fp32(source: Source) -> bool:
    """Tell whether the source's base is stored in fp32, which a server in half precision would round to nearest."""
    tensors = [tensor for path in weight_files(source) for tensor in tensor_files.contents(path).values()]
    return bool(tensors) and max(tensors, key=torch.numel).dtype == torch.float32


def write_rounded_base(source: Source, dtype: torch.dtype, folder: Path, group: Group) -> None:
    """Write the base with unbiased rounding. All ranks of the group call this."""
    lm = lazy_model(source, with_towers=True, group=group)
    lazy.cast(lm, dtype)
    group.on_main(lambda: save_pretrained(lm, source.tokenizer, folder))


def for_served_class(adapter: Path, source: Source, folder: Path) -> Path:
    """Rename an adapter's keys for the class with a tower, which vLLM runs. It silently ignores text-only keys."""
    if not ships_with_tower(source.config):
        return adapter
    tensors = load_file(adapter / ADAPTER_WEIGHTS)
    modules = [parts.base_key(name) for name, _ in on_meta(source, with_towers=True).named_modules()]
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
