"""oneDNN, torch's second library of CPU kernels. On AMD processors its products are twice as fast as MKL's."""

from functools import cache

import torch
from torch import Tensor

_SETTINGS = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
USUAL_ROWS = 8  # oneDNN lays a weight out for products with this many rows. Any other number works too.


@cache
def supports(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())


def is_used_for(dtype: torch.dtype) -> bool:
    """Tell whether `use_for_fp32` has taken effect, and products in this dtype go to oneDNN too."""
    return _SETTINGS.fp32_precision == "bf16" and supports(torch.bfloat16) and supports(dtype)


def use_for_fp32() -> None:
    """Send this process's fp32 products to oneDNN, if they stay exact.

    torch has only a switch that also permits bf16 arithmetic, which oneDNN takes up on a processor with AMX.
    """
    x = torch.rand(512, 512, generator=torch.Generator().manual_seed(0)) - 0.5
    before, expected = _SETTINGS.fp32_precision, x @ x
    _SETTINGS.fp32_precision = "bf16"
    if not (supports(torch.bfloat16) and (x @ x - expected).norm() < 1e-5 * expected.norm()):
        _SETTINGS.fp32_precision = before


def packed(weight: Tensor) -> Tensor:
    """Copy a weight to the layout that oneDNN would otherwise convert it to in every product."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), USUAL_ROWS)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


# The compiler would want the strides of a packed weight, so it gets an operator that it cannot look into.
torch.library.define("onepan::packed_linear", torch.library.infer_schema(_linear, mutates_args=()))
torch.library.impl("onepan::packed_linear", "default", _linear)
torch.library.register_fake("onepan::packed_linear", lambda x, weight, bias: x.new_empty(*x.shape[:-1], len(weight)))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a packed weight."""
    return (torch.ops.onepan.packed_linear if torch.compiler.is_compiling() else _linear)(x, weight, bias)
