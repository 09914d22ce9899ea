"""Counts the kernels and bytes of a micro-batch and of a decoding step on a GPU, at Qwen3's shapes. It needs no GPU.

    python -m benchmarks.count

The tensors are on torch's meta device, so they have shapes and no values. An operator counts as one kernel, which
reads its inputs and writes its outputs once. That is a count, and no speed: it knows nothing of caches or launches.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.gpu_cases import SHAPES
from benchmarks.harness import Record, show
from benchmarks.recipe_flags import GROUP, LORA_R
from common import Example, launch
from onepan.model import patches
from onepan.model.model import Model
from onepan.sampling.cache import PagedCache
from onepan.tree.batch import Batch

META = torch.device("meta")
BYTES_A_SECOND = 2.7e12  # about what an H100 reaches
PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "_varlen_attn", "_varlen_attn_backward"}
FREE = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "lift_fresh"}
LOOKUPS = {"embedding", "index", "index_select", "gather"}  # these read only what they return
SCATTERS = {"index_put_", "scatter_", "scatter_add_", "index_add_"}  # and these write only what they are given
OVERWRITES = {"copy_", "fill_", "zero_", "zeros_like", "new_zeros"}  # these do not read their first argument


@dataclass(kw_only=True)
class Config:
    operators: int = 0
    """Also list so many of the operators that move the most bytes."""


def _bytes(*values: Any) -> int:
    """Count the tensors' bytes. A broadcast dimension is read once."""
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
    return sum(math.prod(n for n, step in zip(x.shape, x.stride()) if step) * x.element_size() for x in tensors)


class Count(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.kernels: Counter[str] = Counter()
        self.bytes: Counter[str] = Counter()  # outside the products

    def __torch_dispatch__(self, operator: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        if operator.is_view or name in FREE or not any(getattr(x, "is_meta", False) for x in tree_leaves(result)):
            return result
        self.kernels[name] += 1
        if name in LOOKUPS:
            self.bytes[name] += 2 * _bytes(result)
        elif name in SCATTERS:
            self.bytes[name] += 2 * _bytes(args[1:])
        elif name not in PRODUCTS:
            self.bytes[name] += _bytes(args[name in OVERWRITES :], result)
        return result


@torch.library.custom_op("onepan_count::rms_norm", mutates_args=())
def _norm_kernel(read: list[Tensor]) -> Tensor:
    return torch.empty_like(read[0])


_norm_kernel.register_fake(lambda read: read[0].new_empty(read[0].shape))


class _FusedNorm(torch.autograd.Function):
    """CUDA's kernels for `F.rms_norm`, which torch takes apart on any other device: one forward, and two backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: object, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x := x.contiguous(), weight)
        return _norm_kernel([x, weight])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), upstream = ctx.saved_tensors, upstream.contiguous()
        d_weight = _norm_kernel([weight, x, upstream]) if ctx.needs_input_grad[2] else None
        return _norm_kernel([x, weight, upstream]), None, d_weight, None


@contextmanager
def as_on_a_gpu() -> Iterator[None]:
    rms_norm = torch.nn.functional.rms_norm
    with (
        patch("torch.nn.functional.rms_norm", lambda x, *rest: (_FusedNorm.apply if x.is_meta else rms_norm)(x, *rest)),
        patch.multiple(torch, autocast=lambda *_, **__: nullcontext(), is_autocast_enabled=lambda _: False),
        patch("onepan.sampling.pages._flash_agrees", lambda *_: True),
        patch("onepan.model.fused.free_bytes", lambda _: math.inf),
    ):
        yield


def model_of(shape: str, lora: bool = False) -> Model:
    with META:
        lm = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **SHAPES[shape]))
        lm = get_peft_model(lm, LoraConfig(r=LORA_R, target_modules="all-linear")) if lora else lm
    model = Model(lm.bfloat16())
    model.use(patches.Features(tree=True, head=True, fused=True, decoder=True))
    with patch("onepan.model.check.varlen_unsupported", lambda *_: None):
        model.try_varlen(META, torch.bfloat16)
    return model


def micro_batch(model: Model, tokens: int, is_ddp: bool) -> Count:
    """Count a micro-batch of SFT that is not its update's first. Under ddp its gradients are added to fp32 masters."""
    half: dict[Tensor, Tensor] = {}
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        master = weight.detach().float().requires_grad_() if is_ddp else weight
        master.grad, half[weight] = torch.empty_like(master), master.bfloat16()
    for module in model.modules():
        module._parameters.update({name: half[p] for name, p in module._parameters.items() if p in half})  # type: ignore[misc]
    rows = np.random.RandomState(0).randint(0, model.config.vocab_size, (8, tokens // 8 + 1))
    batch = Batch([Example.of(row) for row in rows], range(8), META)
    with Count() as count:
        model.train()(batch, summed=True).logp.backward()
    return count


@torch.no_grad()
def decoding_step(model: Model, prompts: int = 8, length: int = 500) -> Count:
    cache = PagedCache(lambda layout: model.eval().next_logits(layout, META)[0], META)
    rows = [cache.add([n] * length) for n in range(prompts) for _ in range(GROUP)]
    with model.prepared():
        cache.advance(rows)
        for row in rows:
            cache.append(row, 1)
        with Count() as count:
            cache.advance(rows)
    return count


def summary(work: str, count: Count) -> Record:
    outside = count.bytes.total()
    record = {"work": work, "kernels": count.kernels.total(), "products": sum(count.kernels[n] for n in PRODUCTS)}
    return record | {"GB outside them": f"{outside / 1e9:.1f}", "as ms": f"{1e3 * outside / BYTES_A_SECOND:.1f}"}


def main(cfg: Config) -> None:
    with as_on_a_gpu():
        counts = {
            "4,608 tokens, Qwen3-0.6B, ddp": micro_batch(model_of("Qwen3-0.6B"), 4608, is_ddp=True),
            "4,608 tokens, Qwen3-8B, bf16 weights": micro_batch(model_of("Qwen3-8B"), 4608, is_ddp=False),
            "4,608 tokens, Qwen3-8B, LoRA": micro_batch(model_of("Qwen3-8B", lora=True), 4608, is_ddp=True),
            "a step of 64 rows, Qwen3-4B": decoding_step(model_of("Qwen3-4B")),
            "a step of 64 rows, Qwen3-4B, LoRA": decoding_step(model_of("Qwen3-4B", lora=True)),
        }
    show([summary(work, count) for work, count in counts.items()])
    for work, count in counts.items() if cfg.operators else ():
        most = count.bytes.most_common(cfg.operators)
        show([{"operator": name, "kernels": count.kernels[name], "GB": size / 1e9} for name, size in most], work)


if __name__ == "__main__":
    launch(main, Config)
