"""DDP: every rank holds everything, so any optimizer works."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from common.engine.backend import Backend, receive
from common.engine.optimizers import Optimizers


class DDP(Backend):
    def _wrap(self, model: nn.Module, make_optimizers: Callable[[], Optimizers]) -> nn.Module:
        receive(model, self.world, list(model.parameters()))
        self.optimizers = make_optimizers()
        if self.world.size == 1 or not any(parameter in self.optimizers.homes for parameter in model.parameters()):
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

    def deferred_sync(self) -> AbstractContextManager[object]:
        return self.wrapped.no_sync() if isinstance(self.wrapped, DistributedDataParallel) else nullcontext()
