"""Folding an adapter into its model, each layer only when its weight is read."""

import copy
from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.weights import lazy
from onepan.weights.lazy import LazyParameter


def _is_adapted(layer: nn.Module) -> bool:
    return hasattr(layer, "get_base_layer")


def _adapted_layers(module: nn.Module) -> Iterator[Any]:
    if _is_adapted(module):
        yield module
    else:
        for child in module.children():
            yield from _adapted_layers(child)


def merged(lm: PreTrainedModel) -> PreTrainedModel:
    """Return the Hugging Face model with any adapter merged in. A PEFT model `lm` is taken apart in the process."""
    if not parts.is_adapted(lm):
        return lm

    @lru_cache(maxsize=1)
    def fold(layer: Any) -> nn.Module:
        layer = copy.deepcopy(layer)
        while _is_adapted(layer):  # an expert's matrices have one each
            layer.merge()
            layer = layer.base_layer
        return layer

    def read(layer: nn.Module, name: str, span: slice) -> Tensor:
        return lazy.part(fold(layer).get_parameter(name), span)

    for layer in _adapted_layers(lm):
        if tied := getattr(layer, "tied_adapter", None):  # a head whose trained rows are the embeddings'
            layer.base_layer.weight = tied.base_layer.weight
            continue
        original = copy.deepcopy(layer, {id(parameter): parameter for parameter in layer.parameters()})
        lazy.replace(layer.get_base_layer(), lambda name, p, of=original: LazyParameter(p, partial(read, of, name)))  # type: ignore[misc]
    for parent in list(lm.modules()):
        for name, child in list(parent.named_children()):
            if "modules_to_save" in dict(child.named_children()):  # a trained copy, which unloading would drop
                setattr(parent, name, child.modules_to_save["default"])
    hf_model = lm.unload()
    if hf_model.get_input_embeddings().weight is not hf_model.get_output_embeddings().weight:
        hf_model.config.tie_word_embeddings = False
    return hf_model
