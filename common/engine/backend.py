"""What the Engine needs of DDP, FSDP2 or ZeRO, and the update that the first two have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from common.flags import EngineFlags
from common.world import World, join
from onepan.optimizers import Optimizers, State
from onepan.parts import kept_in_fp32
from onepan.weights.lazy import LazyParameter, whole
from onepan.weights.sharded import Shard


def receive(module: nn.Module, world: World, parameters: Sequence[nn.Parameter]) -> None:
    """Move these parameters and the module's buffers to the device, and give them the first rank's values."""
    for tensor in [*parameters, *module.buffers()]:
        if world.is_main or not isinstance(tensor, LazyParameter):
            tensor.data = tensor.data.to(world.device).contiguous()
        else:
            tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype, device=world.device)
        if world.size > 1:
            dist.broadcast(tensor.data, 0)


def readable_everywhere(model: nn.Module, world: World) -> set[nn.Parameter]:
    """Find the parameters whose shards each rank can read itself: all see the file, and none has changed the values."""
    mine = [isinstance(parameter, LazyParameter) and parameter.read is not None for parameter in model.parameters()]
    return {parameter for parameter, *votes in zip(model.parameters(), *world.gather(mine)) if all(votes)}


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def is_like(value: object, shape: torch.Size) -> bool:
    return isinstance(value, Tensor) and value.shape == shape


def squared_norm(gradients: Sequence[Tensor]) -> float:
    # A CPU sums one long fp32 vector in sequence, and loses three digits on an embedding matrix.
    chunks = [chunk for g in gradients for chunk in (g.flatten().split(2**16) if g.is_cpu else [g])]
    return float(torch.stack(torch._foreach_norm(chunks)).double().square().sum()) if chunks else 0.0


def gradients_of(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return this rank's gradient shards. Idle experts get zeros, so decay and momentum apply under every engine."""
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return [local(parameter.grad) for parameter in parameters]  # type: ignore[arg-type]


class Backend(ABC):
    """A model spread over the ranks. Weights that are no longer lazy get the first rank's values.

    `extras` are trained too, and stay whole on every rank.
    """

    sharded = False  # whether a rank holds only part of the weights
    optimizers: Optimizers

    def __init__(
        self,
        model: nn.Module,
        cfg: EngineFlags,
        dtype: torch.dtype,
        extras: Sequence[Tensor],
        make_optimizers: Callable[[], Optimizers],
    ) -> None:
        self.cfg, self.dtype, self.world, self.extras = cfg, dtype, join(), list(extras)
        self.in_fp32 = kept_in_fp32(model, dtype)
        self._versions: list[int] | None = None  # of the masters, when they were last rounded
        self.wrapped = self._wrap(model, make_optimizers)
        self._masters = list(model.parameters())
        optimized = self.optimizers.param_groups.keys() - set(self.extras)
        self.trained = [parameter for parameter in self._masters if parameter in optimized]

    @abstractmethod
    def _wrap(self, model: nn.Module, make_optimizers: Callable[[], Optimizers]) -> nn.Module:
        """Read or receive the weights, shard them, and set `optimizers`."""

    def _keep_whole(self, model: nn.Module) -> None:
        """Treat the weights that stay in fp32 as extras, for a library that would round all that it manages."""
        kept = [parameter for parameter in model.parameters() if parameter in self.in_fp32]
        receive(nn.Module(), self.world, kept)
        self.extras += [parameter for parameter in kept if parameter.requires_grad]

    def _round_masters(self) -> None:  # noqa: B027
        """Make the half-precision weights that the forward pass uses. ZeRO does so in its step instead."""

    def masters_changed(self) -> None:
        self._versions = None

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Wrap a forward or backward pass. The masters are rounded only if they have changed, so once an update."""
        if self.dtype != torch.float32 and self._versions != (versions := [p._version for p in self._masters]):
            self._round_masters()
            self._versions = versions
        yield

    def deferred_sync(self) -> AbstractContextManager[object]:
        """Put off the gradient sync. The engine wraps each micro-batch but the last in this."""
        return nullcontext()

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        (loss * (self.world.size * loss_scale)).backward()  # every backend averages over the ranks

    @torch.no_grad()
    def step(self, loss_scale: float) -> float:
        """Clip and apply the gradient if it is finite, and return its norm."""
        gradients, extra = gradients_of(self.trained), self._extra_gradients()
        norm = math.sqrt(self._over_shards(squared_norm(gradients)) + squared_norm(extra)) / loss_scale
        if math.isfinite(norm):
            factor = self._clip_factor(norm) / loss_scale
            if factor != 1:
                torch._foreach_mul_(gradients + extra, factor)
            self._apply()
        for optimizer in self.optimizers.all:
            # Under DDP the gradients are views of its buckets, and new ones would be a second copy.
            optimizer.zero_grad(set_to_none=self.sharded or self.world.size == 1)
        return norm

    def _extra_gradients(self) -> list[Tensor]:
        gradients = gradients_of(self.extras)
        for gradient in gradients if self.world.size > 1 else ():
            dist.all_reduce(gradient.div_(self.world.size))
        return gradients

    def _clip_factor(self, norm: float) -> float:
        return min(1.0, (self.cfg.max_grad_norm or math.inf) / (norm + 1e-6))

    def _over_shards(self, squares: float) -> float:
        return squares

    def _apply(self) -> None:
        for optimizer in self.optimizers.all:
            optimizer.step()

    def read(self, tensor: Tensor) -> Tensor:
        """Return a whole master weight. All ranks call this method, and those below, together."""
        return tensor.detach()

    @torch.no_grad()
    def write(self, tensor: Tensor, value: Tensor) -> None:
        """Set a master weight. If `value` is lazy, a backend reads only this rank's shard."""
        tensor.copy_(whole(value))

    def shard(self, tensor: Tensor) -> Shard:
        """Return this rank's shard of a master weight."""
        return Shard.whole(tensor)

    def state_shards(self, parameter: Tensor) -> State:
        """Return what `read_state` does, with this rank's Shard in place of each tensor of the parameter's shape."""
        state = self.read_state(parameter)
        return state | {key: Shard.whole(value) for key, value in state.items() if is_like(value, parameter.shape)}

    def read_state(self, parameter: Tensor) -> State:
        """Return the optimizer's state for one parameter, as it would be in one process."""
        optimizer, _ = self.optimizers.param_groups[parameter]
        return dict(optimizer.state.get(parameter, {}))

    def write_state(self, parameter: Tensor, state: State) -> None:
        optimizer, _ = self.optimizers.param_groups[parameter]
        optimizer.state[parameter] = self._placed(parameter, state, local(parameter).device)

    def _placed(self, parameter: Tensor, state: State, device: torch.device) -> State:
        """Move optimizer state to the device. torch keeps a step count on the host, unless the update is one kernel."""
        _, group = self.optimizers.param_groups[parameter]
        on_host = () if group.get("fused") or group.get("capturable") else ("step",)
        tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
        return state | {key: whole(value).to("cpu" if key in on_host else device) for key, value in tensors.items()}
