"""Files in FP8 or MXFP4, read as if they held ordinary weights. Each is dequantised only when it is read."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from common import tensor_files
from common.models import unread
from common.models.unread import Unread

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def _scale_keys(key: str) -> list[str]:
    """Despite its name, the first is a factor too."""
    return [f"{key}_scale_inv", f"{key}_scale", f"{key.removesuffix('.weight')}.scale"]


def _block_shape(settings: Mapping[str, Any]) -> Sequence[int] | None:
    groups = (settings.get("config_groups") or {}).values()
    stated = [settings.get("weight_block_size"), *(group["weights"].get("block_structure") for group in groups)]
    return next(filter(None, stated), None)


def _read_fp8(weight: Unread, scales: Unread, block: Sequence[int] | None, span: slice) -> Tensor:
    """A scale is for the tensor, a row, or a block. The last blocks may be cut short."""
    values, factors = unread.whole(weight).float(), unread.whole(scales)
    factors = (factors.float() - 127).exp2() if factors.dtype == torch.uint8 else factors.float()
    factors = factors.view(*factors.shape, *[1] * (values.ndim - factors.ndim))
    for dim in (-2, -1):
        size, count = values.shape[dim], factors.shape[dim]
        if count not in (1, size):
            each = block[dim] if block else size // count
            if count != -(-size // each):
                raise ValueError(f"scales of shape {tuple(scales.shape)} do not fit {tuple(weight.shape)} weights")
            factors = factors.repeat_interleave(each, dim).narrow(dim, 0, size)
    return (values * factors).flatten()[span]


def _read_mxfp4(blocks: Unread, scales: Unread, span: slice) -> Tensor:
    """Only the experts that the span touches."""
    each = 2 * blocks.shape[1:].numel()
    start, stop, _ = span.indices(len(blocks) * each)
    first, last = start // each, -(-stop // each)

    def experts(x: Unread) -> Tensor:
        size = x.shape[1:].numel()
        return unread.part(x, slice(first * size, last * size)).view(last - first, *x.shape[1:])

    values = convert_moe_packed_tensors(experts(blocks), experts(scales), dtype=torch.float32)
    return values.flatten()[start - first * each : stop - first * each]


def dequantized(stored: Mapping[str, Unread], settings: Mapping[str, Any]) -> dict[str, Unread]:
    """`settings` is the `quantization_config`."""
    plain = dict(stored)
    for key, tensor in stored.items():
        if tensor.dtype in FP8:
            scales = next((plain.pop(name) for name in _scale_keys(key) if name in stored), None)
            if scales is None:
                raise ValueError(f"{key} is in FP8, and has no scale")
            read = partial(_read_fp8, tensor, scales, _block_shape(settings))
            plain[key] = Unread(tensor_files.like(tensor.shape, torch.float32), read)
        elif key.endswith("_blocks"):
            name, (experts, outputs, groups, size) = key.removesuffix("_blocks"), tensor.shape
            like = tensor_files.like([experts, 2 * groups * size, outputs], torch.float32)
            plain[name] = Unread(like, partial(_read_mxfp4, plain.pop(key), plain.pop(f"{name}_scales")))
        elif key.endswith(".weight") and not tensor.is_floating_point():
            raise ValueError(f"{key} is quantized to integers")
    return plain
