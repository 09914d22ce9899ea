"""FSDP2: weights, gradients and optimizer state in shards."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from common.engine.backend import Backend, is_like, local, readable_everywhere, receive
from onepan.errors import require
from onepan.optimizers import Optimizers, State, kind, step_alone
from onepan.parts import blocks
from onepan.weights.lazy import part
from onepan.weights.rounding import round_into
from onepan.weights.sharded import Shard


class FSDP(Backend):
    sharded = True
    replicas = 1  # of each shard

    def _mesh(self) -> DeviceMesh:
        world, node = self.world, int(os.environ.get("LOCAL_WORLD_SIZE", self.world.size))
        if not self.cfg.shard_within_node or node == world.size:
            return init_device_mesh(world.device.type, (world.size,))
        require(len(set(world.gather(node))) == 1, "--shard-within-node needs the same number of ranks on every node")
        self.replicas = world.size // node
        return init_device_mesh(world.device.type, (self.replicas, node), mesh_dim_names=("replicate", "shard"))

    def _span(self, shape: torch.Size) -> slice:
        """Return the span of elements in this rank's shard. Each shard has as many rows, until none are left."""
        each = -(-shape[0] // self.mesh.size(-1)) * shape[1:].numel()
        start = each * self.mesh.get_local_rank(self.mesh.ndim - 1)
        return slice(min(start, shape.numel()), min(start + each, shape.numel()))

    def _read_own_rows(self, parameter: Tensor) -> None:
        """Load only this rank's rows of the parameter. `fully_shard` drops the others, which are never touched."""
        span = self._span(parameter.shape)
        values = torch.empty(parameter.numel(), dtype=parameter.dtype, device=self.world.device)
        values[span] = part(parameter, span)
        parameter.data = values.view(parameter.shape)

    def _refuse_hooks(self, model: nn.Module) -> None:
        """Refuse gradient hooks, which would silently never run: gradients reach the parameters' gathered copies."""
        hooked = [name for name, p in model.named_parameters() if p._backward_hooks or p._post_accumulate_grad_hooks]
        require(not hooked, f"--engine fsdp cannot run a gradient hook, as on {hooked[:2]}; use ddp or zero3")

    def _wrap(self, model: nn.Module, make_optimizers: Callable[[], Optimizers]) -> nn.Module:
        self._refuse_hooks(model)
        has_bytes = not all(parameter.is_floating_point() for parameter in model.parameters())
        advice = "use a newer one, or --engine ddp"
        require(
            not has_bytes or torch.__version__ >= "2.13", f"torch before 2.13 cannot shard --quantize's bytes; {advice}"
        )
        self.mesh = self._mesh()
        offload = OffloadPolicy()
        if self.cfg.offload_params or (self.cfg.offload and self.cfg.engine == "fsdp"):
            offload = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda")
        readable = readable_everywhere(model, self.world)
        self._keep_whole(model)
        for module in [*blocks(model), model]:
            whole = [p for p in module.parameters() if not isinstance(p, DTensor) and p not in self.in_fp32]
            receive(module, self.world, [parameter for parameter in whole if parameter not in readable])
            for parameter in readable.intersection(whole):
                self._read_own_rows(parameter)
            is_layer = module is not model  # the recipe's own arguments must not be rounded
            precision = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=is_layer)
            fully_shard(
                module, mesh=self.mesh, mp_policy=precision, offload_policy=offload, ignored_params=self.in_fp32
            )
        if hasattr(model, "set_reduce_scatter_unused_params"):  # an expert may be idle on one rank only
            model.set_reduce_scatter_unused_params(True)  # type: ignore[operator]
        self.optimizers = make_optimizers()
        needs = self.optimizers.needs_beside(self.extras)
        for optimizer, need in needs.items():
            require(
                need != "everything",
                f"--engine {self.cfg.engine} cannot run {kind(optimizer)}, which must see all weights at once; use ddp",
            )
        self.optimizers.split_off(self.extras)  # one kernel cannot update both shards and plain tensors
        self._need_whole = [optimizer for optimizer, need in needs.items() if need == "tensors"]
        return model

    def _round_masters(self) -> None:
        """Make rounded copies of the shards for FSDP to gather, or it would round to nearest in every all-gather."""
        self._reshard()
        states = [module._get_fsdp_state() for module in self.wrapped.modules() if isinstance(module, FSDPModule)]
        states[0]._lazy_init()  # which would undo the lines below
        names = {parameter: name for name, parameter in self.wrapped.named_parameters()}
        groups = [state._fsdp_param_group for state in states if state._fsdp_param_group]
        for shard in [one for group in groups for one in group.fsdp_params if one.orig_dtype == torch.float32]:
            gathered = shard._sharded_param_data
            if gathered.dtype != self.dtype:
                gathered = torch.zeros_like(gathered, dtype=self.dtype, pin_memory=shard.pin_memory)
                shard._sharded_param_data = gathered
            master = self.shard(shard.sharded_param)
            round_into(gathered[: len(master.values)], master.values, names[shard.sharded_param], master.start)

    @contextmanager
    def deferred_sync(self) -> Iterator[None]:
        """Sum across replicas, which are on other nodes, only once an update. Gradients are always sharded at once."""
        assert isinstance(self.wrapped, FSDPModule)
        self.wrapped.set_requires_all_reduce(self.replicas == 1)
        try:
            yield
        finally:
            self.wrapped.set_requires_all_reduce(True)

    def _over_shards(self, squares: float) -> float:
        return self.world.sum(squares)[0] / self.replicas

    def _apply(self) -> None:
        self._reshard()
        self._refuse_hooks(self.wrapped)  # any that came after the engine was made
        for optimizer in self.optimizers.all:
            if optimizer in self._need_whole:
                self._step_whole(optimizer)
            else:
                optimizer.step()

    def _step_whole(self, optimizer: Optimizer) -> None:
        """Step an optimizer such as Muon: every rank gathers one matrix at a time, updates it, and keeps its shard."""
        for group, parameter in [(g, p) for g in optimizer.param_groups for p in g["params"]]:
            whole = nn.Parameter(self.read(parameter))
            whole.grad = self.read(parameter.grad)
            optimizer.state[whole] = self._placed(parameter, self.read_state(parameter), whole.device)
            step_alone(optimizer, group, whole)
            self.write_state(parameter, optimizer.state.pop(whole))
            self.write(parameter, whole.detach())

    def _reshard(self) -> None:
        """Reshard the root. After a forward without a backward it stays gathered, and would miss changed shards."""
        assert isinstance(self.wrapped, FSDPModule)
        self.wrapped.reshard()

    def read(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, DTensor):
            return tensor.detach()
        return tensor.detach().to(self.world.device).full_tensor()  # type: ignore[attr-defined]

    @torch.no_grad()
    def write(self, tensor: Tensor, value: Tensor) -> None:
        self._reshard()
        if not isinstance(tensor, DTensor):
            return super().write(tensor, value)
        if value.shape != tensor.shape:
            value = value.expand(tensor.shape)
        local(tensor).copy_(part(value, self._span(tensor.shape)).view(local(tensor).shape))

    def shard(self, tensor: Tensor) -> Shard:
        if not isinstance(tensor, DTensor):
            return super().shard(tensor)
        return Shard(tensor.shape, self._span(tensor.shape).start, local(tensor.detach()).flatten())

    def state_shards(self, parameter: Tensor) -> State:
        state = super().read_state(parameter)
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = self.shard(value) if is_like(value, parameter.shape) else self.read(value)
        return state

    def read_state(self, parameter: Tensor) -> State:
        state = super().read_state(parameter)
        return state | {key: self.read(value) for key, value in state.items() if isinstance(value, DTensor)}

    def write_state(self, parameter: Tensor, state: State) -> None:
        shards = {}
        for key, value in state.items():
            if isinstance(parameter, DTensor) and is_like(value, parameter.shape):
                shards[key] = torch.empty_like(parameter, dtype=value.dtype)
                self.write(shards[key], value)
        super().write_state(parameter, state | shards)
