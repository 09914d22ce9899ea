"""onepan's features, and its changes to a Hugging Face model's head, dropout and casts.

A module is patched by giving it a subclass of its class, so copies keep the patch and no reference cycle arises. No
patch touches a Hugging Face class, a weight or a name.
"""

from collections.abc import Callable, Collection
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from onepan.model.head import Head


class Features(NamedTuple):
    """What runs in place of the model's own code. Each can be on without the others."""

    tree: bool = False  # a micro-batch is one prefix tree, not padded rows
    head: bool = False  # logits exist only at targets, a chunk at a time
    fused: bool = False  # the layers of fused.py
    decoder: bool = False  # sampling has onepan's KV cache, and mixes prompts in a batch

    @classmethod
    def without(cls, unsupported: Collection[str], disabled: Collection[str] = ()) -> "Features":
        """Turn on all other features. The decoder attends as the tree does, so it is unsupported if the tree is."""
        off = {*unsupported, *disabled, *(["decoder"] if "tree" in unsupported else [])}
        return cls(*(name not in off for name in cls._fields))


def _token_rows_forward(self: Any, x: Tensor, work: Callable[..., Any] | None = None) -> Any:
    """Do as `Head.forward` does, for PEFT's wrapper of a head with some trained rows."""
    layer = self.token_adapter
    if work is None:
        return layer(x)
    return work(x, layer.base_layer.weight if layer.disable_adapters else self.weight, layer.base_layer.bias)


def lend_head(lm: PreTrainedModel) -> None:
    """Let the head pass its weights to `work`, also inside PEFT's wrappers that train a copy of it or some rows."""
    head = lm.get_output_embeddings()
    if type(head).__name__ == "TrainableTokensWrapper" and type(head).forward is not _token_rows_forward:
        head.__class__ = type(type(head).__name__, (type(head),), {"forward": _token_rows_forward})
    for module in head.modules() if type(head).__name__ == "ModulesToSaveWrapper" else [head]:
        if type(module) is nn.Linear:
            module.__class__ = Head


def lends_weights(head: nn.Module) -> bool:
    return isinstance(getattr(head, "original_module", head), Head) or type(head).forward is _token_rows_forward


@cache
def subclass(hf_class: type, forward: Callable[..., Tensor]) -> type:
    return type(hf_class.__name__, (hf_class,), {"forward": forward, "hf_class": hf_class})


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """List the (module, attribute name) of each dropout or jitter rate above 0."""
    found = []
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = "dropout" in name or "jitter" in name or (name == "p" and isinstance(module, nn.Dropout))
            if is_rate and isinstance(value, float) and value > 0:
                found.append((module, name))
    return found


def without_dropout(model: nn.Module) -> None:
    """Set every dropout rate to 0. Unlike `eval()`, this leaves gradient checkpointing on."""
    for module, name in dropout_rates(model):
        setattr(module, name, 0.0)


def without_input_casts(model: nn.Module) -> None:
    """Turn off LoRA's cast of its input, which autocast would only undo."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]


@cache
def _in_own_dtype(hf_class: Any) -> type:
    def forward(self: nn.Module, *args: Any, **options: Any) -> Any:
        with torch.autocast(next(self.parameters()).device.type, enabled=False):
            return hf_class.forward(self, *args, **options)

    return type(hf_class.__name__, (hf_class,), {"forward": forward})


def without_autocast(model: nn.Module, in_fp32: set[nn.Parameter]) -> None:
    """Turn autocast off in modules whose weights are all `in_fp32`, such as a router, or it would round them."""
    for module in model.modules():
        if any(p.ndim > 1 for p in module.parameters(recurse=False)) and in_fp32.issuperset(module.parameters()):
            module.__class__ = _in_own_dtype(type(module))  # type: ignore[arg-type]
