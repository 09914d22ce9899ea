"""Linear layers made ready once for a whole rollout, whose steps would otherwise repeat the same work on each weight.

An adapter is merged, NF4 is unpacked, and on a CPU the weight gets the blocked layout that oneDNN multiplies in.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onepan import onednn, parts
from onepan.group import free_bytes
from onepan.model import fused, patches
from onepan.model.head import Head
from onepan.weights.rounding import rounded

MEMORY_SHARE = 1 / 3  # of what is free. If the copies need more, the layers stay as they are.


def _forward(self: Any, x: Tensor, *work: Any) -> Tensor:
    if work:  # the chunked head asks for the plain weights
        return self.hf_class.forward(self, x, *work)
    linear, weight, bias = self.prepared
    return linear(x.to(weight.dtype), weight, bias)


def _is_lora(module: nn.Module) -> bool:
    return type(module).forward is fused.lora_forward


def _is_plain(module: nn.Module) -> bool:
    return type(module).forward in (fused.linear_forward, Head.forward)


def _layers(module: nn.Module, name: str, packs: bool) -> Iterator[tuple[str, Any]]:
    """Find the layers that gain. Another kind of adapter keeps running, on its prepared base."""
    if _is_lora(module):
        if fused.is_usual_lora(module):
            yield name, module
    elif type(module).__name__ == "NF4Linear" or (packs and _is_plain(module)):
        yield name, module
    else:
        for part, child in module.named_children():
            yield from _layers(child, f"{name}.{part}", packs)


def _weight_and_bias(name: str, layer: Any) -> tuple[Tensor, Tensor | None]:
    if not _is_lora(layer):
        return layer.weight, layer.bias
    weight, a, b = layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    with torch.autocast(weight.device.type, enabled=False):
        merged = torch.addmm(weight.float(), b.float(), a.float(), alpha=layer.scaling["default"])
    return rounded(merged, weight.dtype, f"{name}.weight"), layer.base_layer.bias  # or a small update would be lost


@contextmanager
def _replaced(layer: Any, weight: Tensor, bias: Tensor | None) -> Iterator[None]:
    vars(layer)["prepared"] = onednn.linear if weight.is_mkldnn else F.linear, weight, bias
    layer.__class__ = patches.subclass(layer.__class__, _forward)
    try:
        yield
    finally:
        layer.__class__ = layer.hf_class
        del layer.prepared


@contextmanager
def prepared(lm: Any) -> Iterator[None]:
    """Give the layers their prepared weights until the block ends. It is for passes without gradients or dropout."""
    like = lm.get_input_embeddings().weight
    packs = like.is_cpu and onednn.supports(like.dtype)
    towers = tuple(f".{name}." for name in parts.towers(lm))  # whose features must be those of training
    layers = [(name, layer) for name, layer in _layers(lm, "", packs) if not f"{name}.".startswith(towers)]
    size = sum(layer.in_features * layer.out_features for _, layer in layers) * like.element_size()
    with ExitStack() as stack, torch.no_grad():
        for name, layer in layers if size <= MEMORY_SHARE * free_bytes(like.device) else ():
            weight, bias = _weight_and_bias(name, layer)
            if packs and onednn.supports(weight.dtype):
                weight = onednn.packed(weight)
            stack.enter_context(_replaced(layer, weight, bias))
        yield
