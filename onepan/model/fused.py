"""The `fused` feature: RMSNorm, RoPE and LoRA with fewer passes over memory, and weights prepared for a rollout.

These are `forward` methods for the Hugging Face modules that `fuse` chooses. The compiler gets the original
RoPE, which it fuses itself: torch 2.11 compiles a Function whose result is made in place to a gradient of zero.
"""

import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onepan import internals, onednn, parts
from onepan.errors import is_out_of_memory
from onepan.group import free_bytes
from onepan.model.head import Head
from onepan.model.patches import subclass
from onepan.weights.rounding import rounded

ROPE = "apply_rotary_pos_emb"
MEMORY_SHARE = 1 / 3  # of what is free. If prepared weights need more, the layers stay as they are.


def _rotated(x: Tensor, cos: Tensor, first_sin: Tensor, second_sin: Tensor, sign: int) -> Tensor:
    (first, second), result = x.chunk(2, -1), x * cos
    result[..., : first.shape[-1]].addcmul_(second, first_sin, value=-sign)
    result[..., first.shape[-1] :].addcmul_(first, second_sin, value=sign)
    return result


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(x, cos, first_sin, second_sin, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        first_sin, second_sin = sin.chunk(2, -1)
        return _rotated(upstream, cos, second_sin, first_sin, -1), None, None


def rope(hf_rope: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any) -> Any:
    """Do what Llama's `apply_rotary_pos_emb` does, in half the passes. Any unusual call goes to `hf_rope`."""
    if more or named or cos.shape[-1] != q.shape[-1] or cos.requires_grad:
        return hf_rope(q, k, cos, sin, *more, **named)
    return tuple(_Rope.apply(x, cos.unsqueeze(1), sin.unsqueeze(1)) for x in (q, k))


def _names_around(hf_class: type) -> dict[str, Any]:
    return vars(sys.modules[hf_class.__module__])


def attention_forward(self: Any, *args: Any, **options: Any) -> Any:
    """Run the attention's own `forward`. For that long, its file's RoPE function is `rope`."""
    if torch.compiler.is_compiling():
        return self.hf_class.forward(self, *args, **options)
    names = _names_around(self.hf_class)
    hf_rope, names[ROPE] = names[ROPE], partial(rope, names[ROPE])
    try:
        return self.hf_class.forward(self, *args, **options)
    finally:
        names[ROPE] = hf_rope


def linear_forward(self: Any, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """Apply the linear layer. With `onto`, add the product to that matrix in place, to save a tensor and a pass."""
    if onto is None:
        return F.linear(x, self.weight, self.bias)
    return onto.addmm_(x.to(onto.dtype), self.weight.T.to(onto.dtype))


def norm_forward(self: Any, x: Tensor) -> Tensor:
    """Apply RMSNorm as torch's own operator, which is one kernel on a GPU if all its inputs have one dtype."""
    dtype = torch.promote_types(x.dtype, self.weight.dtype)
    with torch.autocast(x.device.type, enabled=False):  # it would give fp32
        return F.rms_norm(x.to(dtype), x.shape[-1:], self.weight.to(dtype), self.variance_epsilon)


def is_usual_lora(layer: Any) -> bool:
    return not (layer.disable_adapters or layer.merged) and layer.active_adapters == ["default"]


def lora_forward(self: Any, x: Tensor, **options: Any) -> Tensor:
    """Apply LoRA. Unlike PEFT, scale the low-rank activations, and add the result within the matrix product."""
    if options or not is_usual_lora(self):
        return self.hf_class.forward(self, x, **options)
    a, b, rows = self.lora_A["default"], self.lora_B["default"], x.flatten(0, -2)
    inputs = self.lora_dropout["default"](internals.lora_input(self, rows, a.weight.dtype))
    return b(a(inputs) * self.scaling["default"], onto=self.base_layer(rows)).unflatten(0, x.shape[:-1])


def _is_rms_norm(module: Any) -> bool:
    """Tell whether `norm_forward` gives the same values, gradients and dtype as the module's own `forward`."""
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
        (ours, our_dtype), (theirs, their_dtype) = results(norm_forward), results(own)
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
        torch.testing.assert_close(function(q, k, cos, sin), rope(function, q, k, cos, sin))
    except Exception:  # unknown model code can fail in any way
        return False
    return True


def _fused_forward(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return linear_forward
    if (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear"):
        is_plain = list(module.lora_A) == ["default"] and not (module.lora_variant or module.lora_bias["default"])
        return lora_forward if is_plain else None
    if hasattr(module, "variance_epsilon") and [(n, p.ndim) for n, p in module.named_parameters()] == [("weight", 1)]:
        return norm_forward if _is_rms_norm(module) else None
    if hasattr(module, "is_causal") and (rope := _names_around(type(module)).get(ROPE)):
        return attention_forward if _is_llamas_rope(rope) else None
    return None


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


def _prepared_forward(self: Any, x: Tensor, *work: Any) -> Tensor:
    if work:  # the chunked head asks for the plain weights
        return self.hf_class.forward(self, x, *work)
    linear, weight, bias = self.prepared
    return linear(x.to(weight.dtype), weight, bias)


def _is_lora(module: nn.Module) -> bool:
    return type(module).forward is lora_forward


def _layers_to_prepare(module: nn.Module, name: str, packs: bool) -> Iterator[tuple[str, Any]]:
    """Find the layers that gain. Another kind of adapter keeps running, on its prepared base."""
    if _is_lora(module):
        if is_usual_lora(module):
            yield name, module
    elif type(module).__name__ == "NF4Linear" or (packs and type(module).forward in (linear_forward, Head.forward)):
        yield name, module
    else:
        for part, child in module.named_children():
            yield from _layers_to_prepare(child, f"{name}.{part}", packs)


def _weight_and_bias(name: str, layer: Any) -> tuple[Tensor, Tensor | None]:
    if not _is_lora(layer):
        return layer.weight, layer.bias
    weight, a, b = layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    with torch.autocast(weight.device.type, enabled=False):
        merged = torch.addmm(weight.float(), b.float(), a.float(), alpha=layer.scaling["default"])
    return rounded(merged, weight.dtype, f"{name}.weight"), layer.base_layer.bias  # or a small update would be lost


@contextmanager
def prepared(lm: Any) -> Iterator[None]:
    """Prepare each linear layer once for all passes in the block, which must be without gradients or dropout.

    An adapter is merged, NF4 is unpacked, and on a CPU the weight gets the blocked layout that oneDNN multiplies in.
    """
    like = lm.get_input_embeddings().weight
    packs = like.is_cpu and onednn.supports(like.dtype)
    towers = tuple(f".{name}." for name in parts.towers(lm))  # whose features must be those of training
    layers = [(name, layer) for name, layer in _layers_to_prepare(lm, "", packs) if not f"{name}.".startswith(towers)]
    size = sum(layer.in_features * layer.out_features for _, layer in layers) * like.element_size()
    with ExitStack() as undo, torch.no_grad():
        for name, layer in layers if size <= MEMORY_SHARE * free_bytes(like.device) else ():
            weight, bias = _weight_and_bias(name, layer)
            is_packed = packs and onednn.supports(weight.dtype)
            layer.prepared = (onednn.linear, onednn.packed(weight), bias) if is_packed else (F.linear, weight, bias)
            undo.callback(delattr, layer, "prepared")
            undo.callback(setattr, layer, "__class__", type(layer))
            layer.__class__ = subclass(layer.__class__, _prepared_forward)
        yield
