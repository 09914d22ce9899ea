"""RMSNorm, RoPE and LoRA with fewer passes over memory.

These are `forward` methods for the Hugging Face modules that patches.py chooses. The compiler gets the original
RoPE, which it fuses itself: torch 2.11 compiles a Function whose result is made in place to a gradient of zero.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onepan import internals

ROPE = "apply_rotary_pos_emb"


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


def names_around(hf_class: type) -> dict[str, Any]:
    return vars(sys.modules[hf_class.__module__])


def attention_forward(self: Any, *args: Any, **options: Any) -> Any:
    """Run the attention's own `forward`. For that long, its file's RoPE function is `rope`."""
    if torch.compiler.is_compiling():
        return self.hf_class.forward(self, *args, **options)
    names = names_around(self.hf_class)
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
