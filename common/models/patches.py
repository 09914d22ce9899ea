"""Every change that onepan makes to a stock model. None touches a stock class, a weight or a name.

A module is patched by giving it a subclass of its class, so copies keep the patch and no reference cycle arises.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from common.errors import is_out_of_memory
from common.models import fused
from common.models.head import Head
from common.tree.attention import Rules

TREE_ATTENTION, VARLEN_ATTENTION = "onepan_tree", "onepan_varlen"
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Features(NamedTuple):
    """What runs in place of the model's own code. Each can be on without the others."""

    tree: bool = False  # a micro-batch is one prefix tree, not padded rows
    head: bool = False  # logits exist only at targets, a chunk at a time
    fused: bool = False  # the layers of fused.py
    decoder: bool = False  # sampling has onepan's KV cache, and mixes prompts in a batch

    @classmethod
    def without(cls, obstacles: Collection[str], disabled: Collection[str] = ()) -> "Features":
        """All the others. The decoder attends as the tree does, so an obstacle to that is one to both."""
        off = {*obstacles, *disabled, *(["decoder"] if "tree" in obstacles else [])}
        return cls(*(name not in off for name in cls._fields))


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    """Read from the config, because some models apply their window only through the mask that we replace."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


@torch.compiler.disable
def attention_forward(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, onepan: Any, varlen: bool = False, **given: Any
) -> tuple[Tensor, None]:
    """transformers calls this in every layer, with the `onepan=` object that the model was called with."""
    if mask is not None or given.get("s_aux") is not None or given.get("position_bias") is not None:
        raise NotImplementedError("its attention has sinks, a bias or a mask of its own")
    window = window_of(module.config, module.layer_idx) if hasattr(module, "config") else given.get("sliding_window")
    rules = Rules(module, given.get("scaling"), given.get("dropout", 0.0), window, given.get("softcap"), varlen)
    return onepan(q.to(v.dtype), k.to(v.dtype), v, rules), None


def set_attention(lm: PreTrainedModel, name: str) -> None:
    """A model that does not use transformers' attention interface silently keeps its own."""
    AttentionInterface.register(TREE_ATTENTION, attention_forward)
    AttentionInterface.register(VARLEN_ATTENTION, partial(attention_forward, varlen=True))
    lm.set_attn_implementation(name)


def lend_head(lm: PreTrainedModel) -> None:
    if type(lm.get_output_embeddings()) is nn.Linear:
        lm.get_output_embeddings().__class__ = Head


def _behaves_like(module: nn.Module, forward: Callable[..., Tensor], width: int, **parts: nn.Module | Tensor) -> bool:
    """Does the module's own forward give the values and gradients of ours? `parts` stand in for its weights."""
    twin = copy.copy(module)
    twin._modules, twin._parameters, twin.training = dict(module._modules), dict(module._parameters), True
    for name, part in parts.items():
        setattr(twin, name, part)
    x = torch.randn(3, width) * torch.tensor([[1e-3], [1.0], [1e3]])  # small shows an epsilon, and large a clamp
    upstream = torch.randn(3, width)

    def results(function: Callable[..., Tensor]) -> Tensor:
        inputs = x.clone().requires_grad_()
        outputs = function(twin, inputs[None])[0]
        return torch.stack([outputs.detach(), torch.autograd.grad(outputs, inputs, upstream)[0]])

    def half_dtype(function: Callable[..., Tensor]) -> torch.dtype:
        return function(twin, x[None].bfloat16()).dtype

    own = type(module).forward
    try:
        ours, theirs = results(forward), results(own)
        same_dtype = "weight" not in parts or half_dtype(forward) == half_dtype(own)
    except Exception as error:  # unknown model code can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    is_close = bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())
    return is_close and same_dtype and len(inspect.signature(own).parameters) == 2


def _fused_forward(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return fused.linear_forward
    if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
        is_plain = list(module.lora_A) == ["default"] and not (module.lora_variant or module.lora_bias["default"])
        return fused.lora_forward if is_plain else None
    if hasattr(module, "variance_epsilon") and [(n, p.ndim) for n, p in module.named_parameters()] == [("weight", 1)]:
        weight = nn.Parameter(torch.randn(len(module.weight)))
        return fused.norm_forward if _behaves_like(module, fused.norm_forward, len(weight), weight=weight) else None
    if {name for name, _ in module.named_children()} == {*_MLP_PROJECTIONS, "act_fn"}:
        projections = {name: nn.Linear(16, 16) for name in _MLP_PROJECTIONS}
        return fused.mlp_forward if _behaves_like(module, fused.mlp_forward, 16, **projections) else None
    return None


@cache
def _subclass(stock: type, forward: Callable[..., Tensor]) -> type:
    return type(stock.__name__, (stock,), {"forward": forward, "stock_class": stock})


@torch.enable_grad()
def fuse(model: nn.Module, on: bool) -> None:
    """A norm or MLP is fused only if it computes what the fused one does, which a small trial of each decides."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # every rank must reach the same verdicts
        for module in model.modules():
            stock = getattr(type(module), "stock_class", None)
            if stock and not on:
                module.__class__ = stock
            elif on and not stock and (forward := _fused_forward(module)):
                module.__class__ = _subclass(type(module), forward)  # type: ignore[arg-type]


def without_dropout(model: nn.Module) -> None:
    """Unlike `eval()`, this leaves gradient checkpointing on."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or "jitter" in name):
                setattr(module, name, 0.0)


def without_input_casts(model: nn.Module) -> None:
    """Autocast would only undo LoRA's cast of its input."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # type: ignore[assignment]


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """The base model alone. PEFT's own switch also flips requires_grad, which the engines do not expect."""
    layers: list[Any] = [module for module in model.modules() if isinstance(getattr(module, "scaling", None), dict)]
    scales = [layer.scaling for layer in layers]
    try:
        for layer in layers:
            layer.scaling = dict.fromkeys(layer.scaling, 0.0)
        yield
    finally:
        for layer, scale in zip(layers, scales):
            layer.scaling = scale
