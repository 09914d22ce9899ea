"""RMSNorm, the gated MLP and LoRA with fewer passes over memory and fewer saved tensors.

These are `forward` methods for the Hugging Face modules that patches.py chooses. The compiler gets the original
norm and MLP, which it fuses itself: torch 2.11 compiles a Function whose result is made in place to a gradient of zero.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onepan import internals


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(torch.promote_types(x.dtype, weight.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        unit, weight = x * scale, weight.float()
        product = upstream * unit
        d_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along = product.mul_(weight).mean(-1, keepdim=True)
        return (upstream * weight).addcmul_(unit, along, value=-1).mul_(scale), d_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear`. For a decoding step's few rows on a CPU, use `W @ x.T`, which is up to twice as fast."""
    if torch.is_grad_enabled() or bias is not None or not (x.is_cpu and 4 < x.shape[:-1].numel() <= 32):
        return F.linear(x, weight, bias)
    return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)


def linear_forward(self: Any, x: Tensor, onto: Tensor | None = None) -> Tensor:
    """Apply the linear layer. With `onto`, add the product to that matrix in place, to save a tensor and a pass."""
    if onto is None:
        return linear(x, self.weight, self.bias)
    return onto.addmm_(x.to(onto.dtype), self.weight.T.to(onto.dtype))


def norm_forward(self: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return self.hf_class.forward(self, x)
    return _Norm.apply(x, self.weight, self.variance_epsilon)


def mlp_forward(self: Any, x: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return self.hf_class.forward(self, x)
    return self.down_proj(_Gate.apply(self.gate_proj(x), self.up_proj(x)))


def lora_forward(self: Any, x: Tensor, **options: Any) -> Tensor:
    """Apply LoRA. Unlike PEFT, scale the low-rank activations, and add the result within the matrix product."""
    if options or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
        return self.hf_class.forward(self, x, **options)
    a, b, rows = self.lora_A["default"], self.lora_B["default"], x.flatten(0, -2)
    inputs = self.lora_dropout["default"](internals.lora_input(self, rows, a.weight.dtype))
    return b(a(inputs) * self.scaling["default"], onto=self.base_layer(rows)).unflatten(0, x.shape[:-1])
