"""Unbiased rounding of fp32 weights to half precision. docs/bf16.md explains why rounding to nearest stops learning.

A fixed pseudo-random number, the dither, is added to the bits that will be lost, and they are then cut off. The dither
follows from the weight's name and index alone, so every engine, rank and export rounds a weight in the same way.
"""

import re
import zlib
from functools import cache

import numpy as np
import torch
from torch import Tensor

LOST_BITS = {torch.bfloat16: 16, torch.float16: 13}
PERIOD = 2**16 + 1  # of the dither. It is prime, so the rows of a matrix get different ones.
CPU_CHUNK, GPU_CHUNK = 8 * PERIOD, 64 * PERIOD  # elements at a time. A CPU's chunk stays in its cache.
_PEFT_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save|token_adapter|default)\b")
_FROM_LAYER_NUMBER_OR_MODULE = re.compile(r"\b\d+\..*|[^.]*\.?[^.]*$")


@cache
def _dither(dtype: torch.dtype, device: torch.device, chunk: int) -> Tensor:
    """Build the dither, with enough periods for a chunk to start anywhere in the first."""
    period = np.random.RandomState(0).permutation(PERIOD) % 2 ** LOST_BITS[dtype]
    return torch.tensor(np.tile(period, chunk // PERIOD + 1), dtype=torch.int32, device=device)


@cache
def _offset(name: str) -> int:
    """Return where a weight's dither starts. The wrappers and the classes around a weight do not change it."""
    (stem, *_) = _FROM_LAYER_NUMBER_OR_MODULE.findall(_PEFT_WRAPPERS.sub("", name))
    return zlib.crc32(stem.encode())


@torch.no_grad()
def round_into(out: Tensor, values: Tensor, name: str, start: int = 0) -> Tensor:
    """Copy `values`, the weight's elements from `start` on, to `out`. A value that `out` can hold stays bit for bit."""
    if values.dtype != torch.float32 or out.dtype not in LOST_BITS:
        return out.copy_(values)
    chunk = CPU_CHUNK if values.is_cpu else GPU_CHUNK
    dither = _dither(out.dtype, values.device, chunk)[(_offset(name) + start) % PERIOD :]
    kept_bits = -(2 ** LOST_BITS[out.dtype])
    for bits, target in zip(values.reshape(-1).view(torch.int32).split(chunk), out.view(-1).split(chunk)):
        target.copy_((bits + dither[: len(bits)]).bitwise_and_(kept_bits).view(torch.float32))
    return out


def rounded(values: Tensor, dtype: torch.dtype, name: str, start: int = 0) -> Tensor:
    """Return a copy of the values in this dtype, rounded without bias."""
    return round_into(values.new_empty(values.shape, dtype=dtype), values, name, start)
