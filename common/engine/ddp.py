"""DDP: every rank holds everything, so any optimizer works."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from common.engine.backend import Backend, receive
from onepan.optimizers import Optimizers
from onepan.weights.rounding import rounded


class _Rounded(torch.autograd.Function):
    """A master in half precision. It saves nothing, so all the backward passes of an update can go through it."""

    @staticmethod
    def forward(ctx: Any, master: Tensor, dtype: torch.dtype, name: str) -> Tensor:
        return rounded(master, dtype, name)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream, None, None


class DDP(Backend):
    def _wrap(self, model: nn.Module, make_optimizers: Callable[[], Optimizers]) -> nn.Module:
        receive(model, self.world, list(model.parameters()))
        self.optimizers = make_optimizers()
        exact = self._left_in_fp32(model)
        self._names = {p: name for name, p in model.named_parameters() if p.dtype == torch.float32 and p not in exact}
        self._slots = [(m, name, p) for m in model.modules() for name, p in m._parameters.items() if p in self._names]
        self._rounded: dict[Tensor | None, Any] = {}
        if self.world.size == 1 or not any(
            parameter in self.optimizers.param_groups for parameter in model.parameters()
        ):
            return model
        # Looking for unused parameters allows idle experts. It also stops DDP from regrouping its buckets after
        # the first update, which would change the order of sums between a resumed run and an unbroken one.
        # DDP complains if it finds none, so it gets one.
        model.register_parameter("spare", nn.Parameter(torch.zeros(1, device=self.world.device)))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.13 renames broadcast_buffers
            return DistributedDataParallel(
                model,
                init_sync=False,
                broadcast_buffers=False,
                find_unused_parameters=True,
                gradient_as_bucket_view=True,
            )

    def _left_in_fp32(self, model: nn.Module) -> set[nn.Parameter]:
        """Find the weights that stay in fp32. In fp16, embeddings and vectors do, so the residuals cannot overflow."""
        if self.dtype != torch.float16:
            return self.in_fp32 if self.dtype == torch.bfloat16 else set(model.parameters())
        embeddings = {p for m in model.modules() if isinstance(m, nn.Embedding) for p in m.parameters()}
        return self.in_fp32 | embeddings | {p for p in model.parameters() if p.ndim < 2}

    @torch.enable_grad()
    def _round_masters(self) -> None:
        self._rounded.clear()
        for master, name in self._names.items():
            self._rounded[master] = weight = _Rounded.apply(master, self.dtype, name)
            weight._is_param = True  # so that it passes for a Parameter, as in get_parameter
            if weight.grad_fn:  # autograd runs later nodes first, and all gradients would wait in memory until the end
                weight.grad_fn._set_sequence_nr(2**63)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Give the modules the rounded weights in place of the masters, until the block ends."""
        before = [module._parameters[name] for module, name, _ in self._slots]
        try:
            with super().computing():
                for module, name, master in self._slots:
                    module._parameters[name] = self._rounded[master]
                yield
        finally:
            for (module, name, _), weight in zip(self._slots, before):
                module._parameters[name] = weight

    def deferred_sync(self) -> AbstractContextManager[object]:
        return self.wrapped.no_sync() if isinstance(self.wrapped, DistributedDataParallel) else nullcontext()
