"""PyTorch's own engines: DDP and FSDP2."""

import math
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from common.engine import MOMENTS, Engine, receive
from common.forward import blocks
from common.messages import require


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _TorchEngine(Engine):
    """The part that DDP and FSDP have in common: an ordinary optimizer over the module's parameters."""

    replicas = 1  # of each shard

    def backward(self, loss: Tensor) -> None:
        (loss * (self.world.size * self.loss_scale)).backward()  # both engines average over the ranks

    @torch.no_grad()
    def _step(self) -> float:
        parameters = [self.parameters[name] for name in self.trained]
        for parameter in parameters:
            if parameter.grad is None:  # an idle expert decays and coasts, as it does under ZeRO
                parameter.grad = torch.zeros_like(parameter)
        gradients = [_local(parameter.grad) for parameter in parameters]
        # A CPU sums one long fp32 vector in sequence, and loses three digits on an embedding matrix.
        pieces = [piece for g in gradients for piece in (g.flatten().split(2**16) if g.is_cpu else [g])]
        squares = float(torch.stack(torch._foreach_norm(pieces)).double().square().sum())
        norm = math.sqrt(self.world.sum(squares)[0] / self.replicas if self.sharded else squares) / self.loss_scale
        if math.isfinite(norm):
            factor = min(1.0, (self.cfg.max_grad_norm or math.inf) / (norm + 1e-6)) / self.loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients, factor)
            self.optimizer.step()
        # Under DDP the gradients are views of its buckets, and new ones would be a second copy.
        self.optimizer.zero_grad(set_to_none=self.sharded or self.world.size == 1)
        return norm

    def _tensor(self, name: str, moment: str | None) -> Tensor:
        parameter = self.parameters[name]
        return parameter.detach() if moment is None else self.optimizer.state[parameter][moment]

    def read(self, name: str, moment: str | None = None) -> Tensor:
        tensor = self._tensor(name, moment)
        return tensor.to(self.world.device).full_tensor() if isinstance(tensor, DTensor) else tensor  # type: ignore[attr-defined]

    @torch.no_grad()
    def write(self, name: str, moment: str | None, value: Tensor) -> None:
        tensor = self._tensor(name, moment)
        if isinstance(tensor, DTensor):
            value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
        _local(tensor).copy_(_local(value))

    @contextmanager
    def restoring(self) -> Iterator[None]:
        for name in self.trained:
            parameter = self.parameters[name]
            step = torch.tensor(float(self.updates), device=_local(parameter).device)
            self.optimizer.state[parameter] = {"step": step, **{m: torch.zeros_like(parameter) for m in MOMENTS}}
        yield


class DDPEngine(_TorchEngine):
    def _wrap(self, model: nn.Module) -> nn.Module:
        receive(model, self.world, list(model.parameters()))
        if not self.trained:
            return model
        self.optimizer = self._adamw(model)
        if self.world.size == 1:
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

    def _deferred_sync(self) -> AbstractContextManager:
        return self.wrapped.no_sync() if self.world.size > 1 else nullcontext()


class FSDPEngine(_TorchEngine):
    sharded = True

    def _mesh(self) -> DeviceMesh:
        world, node = self.world, int(os.environ.get("LOCAL_WORLD_SIZE", self.world.size))
        if not self.cfg.shard_within_node or node == world.size:
            return init_device_mesh(world.device.type, (world.size,))
        require(len(set(world.gather(node))) == 1, "--shard-within-node needs the same number of ranks on every node")
        self.replicas = world.size // node
        return init_device_mesh(world.device.type, (self.replicas, node), mesh_dim_names=("replicate", "shard"))

    def _wrap(self, model: nn.Module) -> nn.Module:
        mesh = self._mesh()
        precision = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32)
        offload = OffloadPolicy()
        if self.cfg.offload_params or (self.cfg.offload and self.cfg.engine == "fsdp"):
            offload = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda")
        for module in [*blocks(model), model]:
            receive(module, self.world, [p for p in module.parameters() if not isinstance(p, DTensor)])
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
        if hasattr(model, "set_reduce_scatter_unused_params"):  # an expert may be idle on one rank only
            model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        if self.trained:
            self.optimizer = self._adamw(model)
        return model
