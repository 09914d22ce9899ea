"""A PEFT adapter as it is stored: what its files hold, and putting them on a model."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from onepan import parts
from onepan.weights import lazy, tensor_files

CONFIG, WEIGHTS, OLD_WEIGHTS = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
_BY_TOKEN = re.compile(r"\.(embed_tokens|embed_in|embed_out|word_embeddings|wte|lm_head)(\.base_layer)?\.weight$")


@dataclass(frozen=True)
class Lora:
    """The settings of a new adapter."""

    r: int
    alpha: float | None = None  # twice the rank by default
    dropout: float = 0.0
    targets: Sequence[str] = ()  # by default every projection; in a mixture of experts, those of attention
    modules_to_save: Sequence[str] = ()  # trained whole
    tokens: Sequence[str] = ()  # tokens whose rows of the embeddings and the head are trained too
    dora: bool = False
    rslora: bool = False
    seed: int = 0
    strict: bool = True  # without it, targets that are no module are left to PEFT, and no end token is added


def tensors(folder: Path) -> dict[str, Tensor]:
    """Return the adapter's tensors on the meta device, without reading their values."""
    if (folder / OLD_WEIGHTS).is_file() and not (folder / WEIGHTS).is_file():
        return torch.load(folder / OLD_WEIGHTS, map_location="meta", weights_only=True)
    return tensor_files.contents(folder / WEIGHTS)


def rows_needed(config: Mapping[str, Any], held: Mapping[str, Tensor]) -> int:
    """Count the embedding rows that an adapter needs for the single rows it trains, or a whole matrix it holds."""
    tokens = config.get("trainable_token_indices") or []
    if isinstance(tokens, dict):
        tokens = [token for ids in tokens.values() for token in ids]
    whole = [len(tensor) for key, tensor in held.items() if _BY_TOKEN.search(key)]
    return max([max(tokens, default=-1) + 1, *whole])


def put_on(lm: PreTrainedModel, folder: Path, keys: Collection[str], trainable: bool) -> PreTrainedModel:
    """Load an adapter onto the model. Raise if its weights match no layer, where PEFT would warn and run the base."""
    from peft import PeftModel

    with lazy.only_looking(lm), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lm = PeftModel.from_pretrained(lm, str(folder), is_trainable=trainable, torch_device="cpu")
    if any("missing adapter keys" in str(warning.message) for warning in caught):
        wanted = parts.adapter_keys(lm, list(parts.stored_tensors(parts.base_of(lm)))).values()
        if not any("lora_" in key and key in keys for key in wanted):
            raise ValueError("its weights are for layers that the base model lacks")
    return lm
