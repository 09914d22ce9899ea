"""Common layers with fewer passes over memory and fewer saved tensors: RMSNorm, the gated MLP and LoRA.

A layer is replaced only if its code is Llama's, as it is in most families, and the start-up check covers the result.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(torch.result_type(x, weight))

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
    """With the few rows of a decoding step, a CPU's BLAS is up to twice as fast if the weight comes first."""
    if torch.is_grad_enabled() or bias is not None or not (x.is_cpu and 4 < x.shape[:-1].numel() <= 32):
        return F.linear(x, weight, bias)
    return (weight @ x.flatten(0, -2).T).T.contiguous().view(*x.shape[:-1], -1)


def _linear(self: Any, x: Tensor) -> Tensor:
    return linear(x, self.weight, self.bias)


def _norm(self: Any, x: Tensor) -> Tensor:
    return _Norm.apply(x, self.weight, self.variance_epsilon)


def _mlp(self: Any, x: Tensor) -> Tensor:
    return self.down_proj(_Gate.apply(self.gate_proj(x), self.up_proj(x)))


def _lora(self: Any, x: Tensor, **options: Any) -> Tensor:
    """PEFT scales the wide output, and we the narrow middle."""
    if options or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
        return type(self).forward(self, x, **options)
    a = self.lora_A["default"]
    inputs = self.lora_dropout["default"](self._cast_input_dtype(x, a.weight.dtype))
    result = self.base_layer(x)
    return (result + self.lora_B["default"](a(inputs) * self.scaling["default"])).to(result.dtype)


def _is_like(module: nn.Module, original: type[nn.Module]) -> bool:
    ours, theirs = getattr(type(module).forward, "__code__", None), original.forward.__code__
    return all(getattr(ours, part, None) == getattr(theirs, part) for part in ("co_code", "co_names", "co_consts"))


def _replacement(module: Any) -> Callable[..., Tensor] | None:
    if type(module) is nn.Linear:
        return _linear
    if _is_like(module, LlamaRMSNorm):
        return _norm
    if _is_like(module, LlamaMLP) and type(module.act_fn).__name__ in ("SiLU", "SiLUActivation"):
        return _mlp
    is_lora = (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")
    if is_lora and list(module.lora_A) == ["default"] and not (module.lora_variant or module.lora_bias["default"]):
        return _lora
    return None


def use(model: nn.Module, lean: bool) -> None:
    for module in model.modules():
        if forward := _replacement(module):
            vars(module).pop("forward", None)
            if lean:
                module.forward = MethodType(forward, module)
