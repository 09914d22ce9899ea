"""Every change that onepan makes to a Hugging Face model. None touches a Hugging Face class, a weight or a name.

A module is patched by giving it a subclass of its class, so copies keep the patch and no reference cycle arises.
"""

import copy
import inspect
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel

from onepan import internals
from onepan.errors import is_out_of_memory
from onepan.group import to_device
from onepan.model import fused
from onepan.model.head import Head
from onepan.tree.sdpa import Rules

TREE_ATTENTION, VARLEN_ATTENTION = "onepan_tree", "onepan_varlen"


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


def window_of(config: PreTrainedConfig, layer: int) -> int | None:
    """Read a layer's sliding window from the config, since some models apply it only in the mask that we replace."""
    kinds = getattr(config, "layer_types", None)
    if kinds and kinds[layer] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def chunk_of(config: PreTrainedConfig, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return config.attention_chunk_size if kinds and kinds[layer] == "chunked_attention" else None


def is_tuned_by_position(module: Any) -> bool:
    return getattr(module, "attn_temperature_tuning", False) and not module.use_rope


def _tuned_by_position(module: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Rescale Llama 4's queries by position. It scaled them by their index in the row, which differs on a tree."""

    def scale(at: Tensor) -> Tensor:
        return torch.log1p(torch.floor((at.float() + 1) / module.floor_scale)) * module.attn_scale + 1

    return q * (scale(positions) / scale(torch.arange(q.shape[2], device=q.device)))[:, None, :, None]


def attention_forward(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, onepan: Any = None, **given: Any
) -> tuple[Tensor, None]:
    """Attend through the `onepan=` object that the model was called with. transformers calls this in every layer."""
    if hasattr(module, "attend_in_graph") and torch.compiler.is_compiling() and not torch.is_grad_enabled():
        return module.attend_in_graph(q, k, v, given), None  # see compiling.py
    return _attend(module, q, k, v, mask, onepan, given), None


@torch.compiler.disable
def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, onepan: Any, given: dict[str, Any]) -> Tensor:
    if onepan is None:
        raise NotImplementedError("it does not hand its arguments down to attention")
    if any(x is not None for x in (mask, given.get("attention_mask"), given.get("position_bias"))):
        raise NotImplementedError("its attention has a bias or a mask of its own")
    if is_tuned_by_position(module):
        q = _tuned_by_position(module, q, to_device(onepan.depth, q.device).view(len(q), -1))
    window, chunk = given.get("sliding_window"), None
    if hasattr(module, "config") and module.layer_idx is not None:  # Zamba's layers share one attention
        window, chunk = window_of(module.config, module.layer_idx), chunk_of(module.config, module.layer_idx)
    scale, dropout, varlen = given.get("scaling"), given.get("dropout", 0.0), given.get("varlen", False)
    rules = Rules(scale, dropout, window, given.get("softcap"), varlen, chunk, given.get("s_aux"))
    return onepan(q.to(v.dtype), k.to(v.dtype), v, rules)


def register_attention() -> None:
    AttentionInterface.register(TREE_ATTENTION, attention_forward)
    AttentionInterface.register(VARLEN_ATTENTION, partial(attention_forward, varlen=True))


def takes_attention(lm: PreTrainedModel) -> bool:
    """Tell whether the language model uses transformers' attention interface. If not, it silently keeps its own."""
    text = lm.config.get_text_config()
    models = [module for module in lm.modules() if isinstance(module, PreTrainedModel) and module.config is text]
    return all(internals.can_set_attention(model) for model in models)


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


def _is_rms_norm(module: Any) -> bool:
    """Tell whether `fused.norm_forward` gives the same values, gradients and dtype as the module's own `forward`."""
    copied, width, own = copy.copy(module), len(module.weight), type(module).forward
    copied._parameters, copied.training = {"weight": nn.Parameter(torch.randn(width))}, True
    x = torch.randn(3, width) * torch.tensor([[1e-3], [1.0], [1e3]])  # small shows an epsilon, and large a clamp
    upstream = torch.randn(3, width)

    def results(function: Callable[..., Tensor]) -> tuple[Tensor, torch.dtype]:
        inputs = x.clone().requires_grad_()
        outputs = function(copied, inputs[None])[0]
        gradients = torch.autograd.grad(outputs, inputs, upstream)[0]
        return torch.stack([outputs.detach(), gradients]), function(copied, x[None].bfloat16()).dtype

    try:
        (ours, our_dtype), (theirs, their_dtype) = results(fused.norm_forward), results(own)
    except Exception as error:  # unknown model code can fail in any way
        if is_out_of_memory(error):
            raise
        return False
    is_close = bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())
    return is_close and our_dtype == their_dtype and len(inspect.signature(own).parameters) == 2


@cache
def _is_llamas_rope(function: Callable[..., Any]) -> bool:
    q, k, cos, sin = torch.randn(1, 2, 3, 8), torch.randn(1, 1, 3, 8), torch.randn(1, 3, 8), torch.randn(1, 3, 8)
    try:
        torch.testing.assert_close(function(q, k, cos, sin), fused.rope(function, q, k, cos, sin))
    except Exception:  # unknown model code can fail in any way
        return False
    return True


def _fused_forward(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return fused.linear_forward
    if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
        is_plain = list(module.lora_A) == ["default"] and not (module.lora_variant or module.lora_bias["default"])
        return fused.lora_forward if is_plain else None
    if hasattr(module, "variance_epsilon") and [(n, p.ndim) for n, p in module.named_parameters()] == [("weight", 1)]:
        return fused.norm_forward if _is_rms_norm(module) else None
    if hasattr(module, "is_causal") and (rope := fused.names_around(type(module)).get(fused.ROPE)):
        return fused.attention_forward if _is_llamas_rope(rope) else None
    return None


@cache
def subclass(hf_class: type, forward: Callable[..., Tensor]) -> type:
    return type(hf_class.__name__, (hf_class,), {"forward": forward, "hf_class": hf_class})


@torch.enable_grad()
def fuse(model: nn.Module, on: bool) -> None:
    """Turn the fused layers on or off. A norm or RoPE is fused only if a small trial shows that the results agree."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # every rank must reach the same verdicts
        for module in model.modules():
            hf_class = getattr(type(module), "hf_class", None)
            if hf_class and not on:
                module.__class__ = hf_class
            elif on and not hf_class and (forward := _fused_forward(module)):
                module.__class__ = subclass(type(module), forward)  # type: ignore[arg-type]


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
