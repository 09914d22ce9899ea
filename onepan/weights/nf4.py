"""Frozen linear layers in 4 bits (QLoRA, arXiv 2305.14314), through the kernels of bitsandbytes.

A layer's weight is an ordinary frozen parameter, with a row for each block of 64 weights: 32 bytes of codes and their
fp32 scale. So it is sharded like any other, and each rank quantises just the blocks that it reads. It is held as
bytes, because a GPU's copy of floats may rewrite any that look like a NaN.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from torch import Tensor, nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.errors import log, require
from onepan.weights import lazy, tensor_files
from onepan.weights.lazy import LazyParameter
from onepan.weights.source import Source

BLOCK, BLOCK_BYTES, CODE_BYTES = parts.NF4_BLOCK, parts.NF4_BLOCK_BYTES, parts.NF4_BLOCK // 2


def _read_packed(weight: Tensor, device: torch.device, span: slice) -> Tensor:
    start, stop, _ = span.indices(weight.numel() // BLOCK * BLOCK_BYTES)
    if start >= stop:
        return torch.empty(0, dtype=torch.uint8)
    values = lazy.part(weight, slice(start // BLOCK_BYTES * BLOCK, -(-stop // BLOCK_BYTES) * BLOCK))
    codes, state = quantize_4bit(values.view(-1, BLOCK).to(device), blocksize=BLOCK, quant_type="nf4")
    packed = torch.cat([codes.view(-1, CODE_BYTES), state.absmax.float().view(-1, 1).view(torch.uint8)], dim=1)
    return packed.flatten()[start % BLOCK_BYTES :][: stop - start].cpu()


def _unpacked(packed: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    codes, scales = (part.contiguous() for part in packed.detach().split(CODE_BYTES, dim=1))
    state = QuantState(scales.view(torch.float32)[:, 0], torch.Size(shape), None, BLOCK, "nf4", dtype)
    return dequantize_4bit(codes.view(-1, 1), state)


class _Product(torch.autograd.Function):
    """A product with a packed weight. The backward pass unpacks it again, so only one layer is unpacked at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return F.linear(x, _unpacked(packed, shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ _unpacked(ctx.saved_tensors[0], ctx.shape, upstream.dtype), None, None


class NF4Linear(nn.Module):
    def __init__(self, linear: nn.Linear, device: torch.device) -> None:
        super().__init__()
        weight = linear.weight
        self.in_features, self.out_features = linear.in_features, linear.out_features
        like = tensor_files.like([weight.numel() // BLOCK, BLOCK_BYTES], torch.uint8)
        lacks_files = isinstance(weight, LazyParameter) and weight.read is None
        self.packed: nn.Parameter = LazyParameter(like, None if lacks_files else partial(_read_packed, weight, device))
        if not isinstance(weight, LazyParameter):  # it is in memory, and perhaps on the first rank alone
            self.packed.data = lazy.whole(self.packed)
        self.bias, self.dtype = linear.bias, weight.dtype

    @property
    def weight(self) -> Tensor:
        """The dequantized weight, for code that reads it directly, such as DoRA."""
        return _unpacked(self.packed, (self.out_features, self.in_features), self.dtype)

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        output = _Product.apply(x, self.packed, (self.out_features, self.in_features))
        return output if self.bias is None else output + self.bias.to(output.dtype)


def quantize(lm: PreTrainedModel, source: Source, device: torch.device) -> None:
    """Convert the layers of `parts.quantizable` to NF4, except those whose weights the source's adapter holds."""
    require(parts.quantizable(lm), f"`quantize` finds no linear layer in the blocks of {source.name}")
    if parts.top_k(lm.config.get_text_config()):
        log.info(f"`quantize` leaves the experts of {source.name} as they are: they are not linear layers")
    kept = source.adapter_keys()
    for name, linear in parts.quantizable(lm).items():
        if parts.base_key(f"{name}.weight") not in kept:
            lm.set_submodule(name, NF4Linear(linear, device))
    if not source.is_adapter:
        _restart_dora(lm)


def _restart_dora(lm: PreTrainedModel) -> None:
    """Reset a new DoRA adapter's magnitudes to those of the quantized weights, so that it starts as a no-op."""
    for layer in lm.modules():
        if getattr(layer, "lora_magnitude_vector", None) and isinstance(base := layer.base_layer, NF4Linear):
            weight = _unpacked(lazy.whole(base.packed), (base.out_features, base.in_features), base.dtype)
            magnitudes = layer.lora_magnitude_vector["default"].weight
            magnitudes.data = weight.float().norm(dim=1).to(magnitudes.dtype)


def restore(lm: PreTrainedModel, unquantized: PreTrainedModel) -> None:
    """Put the original weights back, so that an adapter is merged into those."""
    originals = {parts.in_text_class(name): module for name, module in unquantized.named_modules()}
    for name, layer in list(lm.named_modules()):
        if isinstance(layer, NF4Linear):
            linear = originals[parts.in_text_class(name).replace(".base_layer", "")].requires_grad_(False)
            linear.bias = layer.bias
            lm.set_submodule(name, linear)
