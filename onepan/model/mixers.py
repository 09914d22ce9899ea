"""Recurrent layers on the tree: gated delta nets, Mamba and short convolutions.

Such a mixer treats each token by itself, except in a convolution and a scan. transformers calls both as functions of
the model's module, which use fused kernels where those are installed. Here each function gets a wrapper. While a layer
runs with `onepan=`, the wrapper passes the call to that object's `recurrence`; otherwise it calls the original.
"""

import math
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from torch import Tensor, nn

from onepan.model import routing
from onepan.parts import mixers, text_blocks
from onepan.tree.recurrence import Convolution, Recurrence, Scan

Kernel = Callable[..., Any]

_has_convolved = ContextVar("onepan_has_convolved", default=False)  # in the layer that is running


def _chunk_size(x: Tensor, usual: int) -> int:
    """Cap the chunk size at the row length on a CPU, since the plain kernels pad every row to whole chunks."""
    return min(usual, x.shape[1]) if x.is_cpu else usual


def _convolve(
    recurrence: Recurrence, kernel: Kernel, x: Tensor, weight: Tensor, bias: Tensor | None = None, **given: Any
) -> Tensor:
    """Run a causal convolution through `recurrence`. Input and output are [rows, channels, tokens]."""
    _has_convolved.set(True)
    options = {name: given[name] for name in ("activation", "dilation") if name in given}

    def run(rows: Tensor, *weights: Tensor) -> Tensor:
        return kernel(rows.mT, *weights, **options).mT

    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
    return recurrence.convolve(Convolution(run, [weight] if bias is None else [weight, bias], reach), x.mT).mT


def _delta_rule(
    recurrence: Recurrence, kernel: Kernel, step_kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, **given: Any
) -> tuple[Tensor, None]:
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": given["use_qk_l2norm_in_kernel"]}

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        chunks = {"chunk_size": _chunk_size(q, 64)} if q.is_cpu else {}
        return kernel(q, k, v, g=g, beta=beta, initial_state=state, **options, **chunks)

    def step(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return step_kernel(q, k, v, g=g, beta=beta, initial_state=state, **options)

    return recurrence.scan(Scan(run, step), [q, k, v, given["g"], given["beta"]]), None


def _mamba2(recurrence: Recurrence, kernel: Kernel, step_kernel: Kernel, *inputs: Tensor, **given: Any) -> Tensor:
    """Run Mamba-2's scan through `recurrence`. The time step is computed first, so that padding's can be zero."""
    x, dt, a, b, c = inputs
    dt = F.softplus(dt.float() + given["dt_bias"]).clamp(*given.get("dt_limit", (0.0, math.inf)))

    def run(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, state: Tensor | None) -> Any:
        chunk_size = _chunk_size(x, given["chunk_size"])
        return kernel(x, dt, a, b, c, chunk_size=chunk_size, D=d, initial_states=state, return_final_states=True)

    def step(x: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, state: Tensor) -> Any:
        x, dt, b, c = (tensor[:, 0] for tensor in (x, dt, b, c))
        a, d = a[:, None, None].expand(state.shape[1:]), d[:, None].expand(x.shape[1:])
        no_bias = d.new_zeros(len(d), 1).expand_as(d)  # the fused kernel needs one
        return step_kernel(state, x, dt[..., None].expand_as(x), a, b, c, d, dt_bias=no_bias)[:, None], state

    return recurrence.scan(Scan(run, step, [a, given["D"]]), [x, dt, b, c])


def _mamba1(recurrence: Recurrence, kernel: Kernel, step_kernel: Kernel, *inputs: Tensor, **given: Any) -> Tensor:
    """Run Mamba's scan on [rows, channels, tokens] through `recurrence`. Each channel is a head; all share B and C."""
    x, dt, a, b, c = inputs
    dt = F.softplus(dt.mT.float() + given["delta_bias"]).to(x.dtype)

    def run(x: Tensor, dt: Tensor, z: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, state: None) -> Any:
        output, last = kernel(x.mT, dt.mT, a, b[:, :, 0].mT, c[:, :, 0].mT, D=d, z=z.mT, return_last_state=True)
        return output.mT, last

    def step(x: Tensor, dt: Tensor, z: Tensor, b: Tensor, c: Tensor, a: Tensor, d: Tensor, state: Tensor) -> Any:
        x, dt, z, b, c = x[:, 0], dt[:, 0], z[:, 0], b[:, 0, 0], c[:, 0, 0]
        return step_kernel(state, x, dt, a, b, c, d, z=z, dt_bias=torch.zeros_like(d))[:, None], state

    scan = Scan(run, step, [a, given["D"]], forks=False)
    return recurrence.scan(scan, [x.mT, dt, given["z"].mT, b.mT[:, :, None], c.mT[:, :, None]]).mT


def _decline(*args: object, **given: object) -> None:
    """Return None in place of a kernel for the whole mixer, so that the mixer calls the separate kernels."""


# A function's name -> its replacement, and the name of its single-token counterpart.
_KERNELS: dict[str, tuple[Kernel, ...] | tuple[Kernel, str]] = {
    "causal_conv1d_fn": (_convolve,),
    "torch_chunk_gated_delta_rule": (_delta_rule, "torch_recurrent_gated_delta_rule"),
    "chunk_kimi_delta_attention": (_delta_rule, "recurrent_kimi_delta_attention"),
    "mamba2_chunk_scan": (_mamba2, "mamba2_selective_state_update"),
    "mamba_selective_scan": (_mamba1, "mamba_selective_state_update"),
    "mamba2_split_conv1d_scan_combined": (_decline,),
    "mamba_inner_fn": (_decline,),
}


@torch.compiler.disable
def _wrapper(ours: Kernel, kernels: list[Kernel], /, *args: Any, **given: Any) -> Any:
    onepan = routing.current.get()
    return kernels[0](*args, **given) if onepan is None else ours(onepan.recurrence, *kernels, *args, **given)


def _wrap_kernels(module: ModuleType) -> None:
    for name, (ours, *step_names) in _KERNELS.items():
        kernels = [getattr(module, str(one), None) for one in (name, *step_names)]
        if all(kernels) and getattr(kernels[0], "func", None) is not _wrapper:
            setattr(module, name, partial(_wrapper, ours, kernels))


@torch.compiler.disable
def _begin_layer(block: nn.Module, args: object, given: dict[str, Any]) -> None:
    routing.current.set(given.get("onepan"))
    _has_convolved.set(False)


@torch.compiler.disable
def _check(mixer: nn.Module, *hook_arguments: object) -> None:
    """Raise if the mixer bypassed the wrappers, as it might on a GPU even after passing the start-up check on a CPU."""
    if routing.current.get() is not None and not _has_convolved.get():
        raise NotImplementedError(f"its {type(mixer).__name__} mixes tokens in a way of its own")


def slow_kernels(lm: nn.Module) -> str | None:
    """Return why a GPU would run the model's delta rule in plain torch, or None if it would not."""
    files = {type(mixer).__module__ for block in text_blocks(lm) for mixer in mixers(block)}
    kernels = [name for name, (ours, *_) in _KERNELS.items() if ours is _delta_rule]
    if not any(hasattr(sys.modules[file], name) for file in files for name in kernels):
        return None
    if not find_spec("fla"):
        return "flash-linear-attention is missing: pip install flash-linear-attention"
    if Version(transformers.__version__) < Version("5.25"):  # which calls it on the CPU too, and so fails the check
        return "flash-linear-attention needs transformers 5.25 or later here: pip install -U transformers"
    return None


def route(lm: nn.Module) -> None:
    """Route the kernels of the model's mixers through each call's `onepan=` object."""
    for block in text_blocks(lm):
        for mixer in mixers(block):
            block.register_forward_pre_hook(_begin_layer, with_kwargs=True)
            _wrap_kernels(sys.modules[type(mixer).__module__])
            mixer.register_forward_hook(_check)
