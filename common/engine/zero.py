"""DeepSpeed ZeRO, stages 1 to 3, with offload. It lays the weights end to end and cuts that into shards."""

import copy
import math
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed import utils as fragments
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from common.engine.backend import Backend, is_like, readable_everywhere, receive, squared_norm
from onepan.errors import require
from onepan.optimizers import Optimizers, State, kind
from onepan.parts import blocks
from onepan.weights.lazy import LazyParameter, part, whole
from onepan.weights.rounding import round_into, rounded
from onepan.weights.sharded import Shard


def _prepare_process() -> None:
    # DeepSpeed may compile an op, and must find ninja even if the virtual environment is not activated.
    programs = str(Path(sys.executable).parent)
    if programs not in os.environ["PATH"].split(os.pathsep):
        os.environ["PATH"] += os.pathsep + programs
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only for inference, and slow to compile
    os.environ.setdefault("LOCAL_RANK", "0")
    warnings.filterwarnings("ignore", r"`torch\.distributed\..*` is deprecated", FutureWarning)


class _Together(torch.autograd.Function):
    """An identity on several tensors. If any of them gets a gradient, the others get zeros."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


def _tie_outputs(module: nn.Module, inputs: object, output: object) -> object:
    """Give all outputs a gradient, whichever the loss uses. ZeRO hangs unless all ranks' backward passes are alike."""
    leaves, structure = pytree.tree_flatten(output)
    trained = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]
    if len(trained) < 2:
        return output
    for n, tied in zip(trained, _Together.apply(*(leaves[n] for n in trained))):
        leaves[n] = tied
    return pytree.tree_unflatten(leaves, structure)


class ZeRO(Backend):
    wrapped: deepspeed.DeepSpeedEngine

    def _settings(self, model: nn.Module) -> dict[str, Any]:
        cfg = self.cfg
        largest = max(parameter.numel() for parameter in model.parameters())
        bucket = min(2 * 10**8, 4 * largest)  # the default buffers are gigabytes, even for a small model
        zero: dict[str, Any] = {"stage": int(cfg.engine[-1]), "reduce_bucket_size": bucket}
        zero["stage3_prefetch_bucket_size"] = min(5 * 10**7, largest)
        if cfg.engine == "zero2" and self.world.size > 1 and not cfg.offload:  # as stage 3 does by default
            zero["overlap_comm"] = True
        host = {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}
        if cfg.offload or cfg.offload_params:
            zero["offload_optimizer"] = host
        if cfg.offload_params:
            zero["offload_param"] = host
        return {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # an update has as many micro-batches as its tokens need
            "gradient_clipping": 0.0,  # its norm would leave the extras out
            "zero_force_ds_cpu_optimizer": False,  # the same optimizer under every engine
            "zero_allow_untested_optimizer": True,  # `_only_optimizer` has tested it
            "bf16": {"enabled": self.dtype == torch.bfloat16, "check_grad_overflow": True},
            "fp16": {"enabled": self.dtype == torch.float16, "loss_scale": 1.0},  # each backward sets it
            # At stage 1 this would switch DeepSpeed to another optimizer class, with another layout.
            "data_types": {} if cfg.engine == "zero1" else {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
            "timers": {"throughput": {"enabled": False}},  # it would wait for the device in every forward
        }

    def _only_optimizer(self) -> Optimizer:
        needs, name = self.optimizers.needs_beside(self.extras), f"--engine {self.cfg.engine}"
        for optimizer, need in needs.items():
            others = "ddp or fsdp" if need == "tensors" else "ddp"
            require(need == "elements", f"{name} cannot run {kind(optimizer)}, which needs whole tensors; use {others}")
        require(len(needs) == 1, f"{name} runs one optimizer, not {' and '.join(map(kind, needs))}; use ddp or fsdp")
        return next(iter(needs))

    def _wrap(self, model: nn.Module, make_optimizers: Callable[[], Optimizers]) -> nn.Module:
        _prepare_process()
        supported = self.dtype != torch.float16 or deepspeed.get_accelerator().is_fp16_supported()
        require(supported, "DeepSpeed has no --dtype fp16 on this device")
        self.sharded = self.cfg.engine == "zero3"
        if not self.sharded:  # stage 3 keeps them in fp32 itself
            self._keep_whole(model)
        self._extra_set = {*self.extras, *(() if self.sharded else self.in_fp32)}
        self.optimizers = make_optimizers()  # while the parameters still have their shapes
        optimizer = self._only_optimizer()
        self._extra_optimizers = self.optimizers.split_off(self.extras)
        settings = self._settings(model)
        deepspeed.init_distributed()
        self._names: dict[Tensor, str] = {p: name for name, p in model.named_parameters()}
        self._shapes = {parameter: parameter.shape for parameter in self._names if parameter not in self._extra_set}
        self._stashed_masters: list[tuple[Tensor, Tensor]] = []  # masters and their values, while they are rounded
        whole_values = {p: p.data for p in self._names if p in self._extra_set}
        readable = readable_everywhere(model, self.world) if self.sharded else set()
        is_rounded = self.dtype != torch.float32  # DeepSpeed makes its masters from the rounded weights
        later = [p for p in self._shapes if p in readable or (is_rounded and (p.requires_grad or p in self.in_fp32))]
        exact = {p: copy.deepcopy(p) if isinstance(p, LazyParameter) else p.data for p in later}
        receive(model, self.world, [])
        buffers = [(m, name, b.clone()) for m in model.modules() for name, b in m.named_buffers(recurse=False)]
        for module in [*blocks(model), model] if self.sharded else [model]:
            self._spread(module, readable, settings)
        wrapped, self.zero, _, _ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
        wrapped.register_forward_hook(_tie_outputs)
        self._unclipped_step, self.zero.optimizer.step = self.zero.optimizer.step, self._clipped_step
        for module, name, buffer in buffers:  # RoPE's frequencies must not be rounded to half precision
            setattr(module, name, buffer)
        for parameter, values in whole_values.items():
            parameter.data = values
        for parameter in later:
            value = exact.pop(parameter)
            if parameter not in readable:
                value = self.world.broadcast(whole(value) if self.world.is_main else None)
            self.write(parameter, value)
        return wrapped

    def _spread(self, module: nn.Module, readable: set[nn.Parameter], settings: dict[str, Any]) -> None:
        """Give every rank the first one's weights, or a shard of them. The `readable` get their values later."""
        for parameter in module.parameters():
            if hasattr(parameter, "ds_id"):  # in shards already
                continue
            if self.world.is_main and parameter not in readable:
                parameter.data = rounded(parameter.data.to(self.world.device), self.dtype, self._names[parameter])
            else:
                parameter.data = torch.empty(parameter.shape, dtype=self.dtype, device=self.world.device)
        if self.sharded:  # broadcasts and splits one parameter at a time
            remote = "cpu" if self.cfg.offload_params else None
            deepspeed.zero.Init(module=module, config_dict_or_path=settings, remote_device=remote, dtype=self.dtype)
        else:
            receive(module, self.world, list(module.parameters()))

    def backward(self, loss: Tensor, loss_scale: float) -> None:
        if self.dtype == torch.float16:
            self.zero.loss_scaler.cur_scale = loss_scale
        self.wrapped.backward(loss * self.world.size, scale_wrt_gas=False)  # ZeRO averages over the ranks

    def _norm(self) -> float:
        return math.hypot(float(self.zero._global_grad_norm), self._extra_norm)

    def _clipped_step(self) -> None:
        """Clip and update one flat shard of the weights. DeepSpeed calls this once it knows the gradient's norm."""
        norm = self._norm()
        if math.isfinite(norm):
            if self._clip_factor(norm) != 1:
                for group in self.zero.optimizer.param_groups:
                    for master in group["params"]:
                        master.grad.mul_(self._clip_factor(norm))
            self._unclipped_step()
        if self.dtype != torch.float32:
            for group in self.zero.optimizer.param_groups:
                for master in group["params"]:
                    self._lend_rounded(master)

    def _lend_rounded(self, master: Tensor) -> None:
        """Swap our rounded values into the master until DeepSpeed's step ends, or it would round to nearest."""
        members = [p for p in self.trained if self._master(p) is master]
        if members[0].dtype == torch.float32:  # stage 3 gives those that stay in fp32 a master of their own
            return
        flat = torch.zeros_like(master, dtype=self.dtype)
        for parameter in members:
            exact = self._within(master, parameter)
            round_into(self._within(flat, parameter).values, exact.values, self._names[parameter], exact.start)
        self._stashed_masters.append((master, master.data))
        master.data = flat

    @torch.no_grad()
    def step(self, loss_scale: float) -> float:
        extra = self._extra_gradients()
        self._extra_norm = math.sqrt(squared_norm(extra)) / loss_scale
        self.wrapped.step()
        while self._stashed_masters:
            master, values = self._stashed_masters.pop()
            master.data = values
        norm = self._norm() if self.wrapped.was_step_applied() else math.inf
        if extra and math.isfinite(norm):
            torch._foreach_mul_(extra, self._clip_factor(norm) / loss_scale)
        for optimizer in self._extra_optimizers:
            if math.isfinite(norm):
                optimizer.step()
            optimizer.zero_grad()
        return norm

    def read(self, tensor: Tensor) -> Tensor:
        if tensor not in self._shapes:
            return super().read(tensor)
        if tensor.requires_grad:
            return fragments.safe_get_full_fp32_param(tensor)
        with deepspeed.zero.GatheredParameters([tensor], enabled=self.sharded):
            return tensor.detach().clone()

    def _master(self, parameter: Tensor) -> Tensor:
        """Return the flat tensor that the optimizer updates in place of this parameter and its neighbours."""
        if self.sharded:
            index = self.zero.grad_position[self.zero.get_param_id(parameter)][0]
            return self.zero.fp32_partitioned_groups_flat[index]
        _, group = self.optimizers.param_groups[parameter]
        return group["params"][0]

    def _shard(self, parameter: Any, values: Tensor) -> Shard:
        """Cut this rank's stage 3 shard from `values`. All ranks hold equally many, and the last ones have padding."""
        shape = self._shapes[parameter]
        start = min(parameter.ds_tensor.numel() * self.world.rank, shape.numel())
        return Shard(shape, start, values.detach()[: min(parameter.ds_tensor.numel(), shape.numel() - start)])

    def _within(self, flat: Tensor, parameter: Any) -> Shard:
        """Return the parameter's shard within a flat master, or within the optimizer's state for that master."""
        if self.sharded:
            return self._shard(parameter, flat[self.zero.grad_position[self.zero.get_param_id(parameter)][1] :])
        if parameter._hp_mapping is None:  # all of it is on other ranks
            return Shard(self._shapes[parameter], 0, flat.detach()[:0])
        ours, masters = parameter._hp_mapping.lp_fragment_address, parameter._hp_mapping.hp_fragment_address
        return Shard(self._shapes[parameter], ours.start, flat.detach().narrow(0, masters.start, masters.numel))

    def shard(self, tensor: Any) -> Shard:
        if tensor in self._shapes and tensor.requires_grad:
            return self._within(self._master(tensor), tensor)
        if tensor in self._shapes and self.sharded:
            return self._shard(tensor, tensor.ds_tensor)
        return super().shard(tensor)

    @torch.no_grad()
    def write(self, tensor: Any, value: Tensor) -> None:
        if tensor not in self._shapes:
            return super().write(tensor, value)
        if value.shape != self._shapes[tensor]:
            value = value.expand(self._shapes[tensor])
        shard, name = self.shard(tensor), self._names[tensor]
        mine = part(value, shard.span).float()
        round_into(shard.values, mine, name, shard.start)
        if self.sharded:
            round_into(self._shard(tensor, tensor.ds_tensor).values, mine, name, shard.start)
        if tensor.numel():  # whole on this rank, as small ones stay even at stage 3
            round_into(tensor.data, whole(value).float(), name)

    def state_shards(self, parameter: Tensor) -> State:
        if parameter in self._extra_set:
            return super().state_shards(parameter)
        state = dict(self.zero.optimizer.state[self._master(parameter)])
        flat = {key: value for key, value in state.items() if isinstance(value, Tensor) and value.ndim}
        return state | {key: self._within(value, parameter) for key, value in flat.items()}

    def write_state(self, parameter: Tensor, state: State) -> None:
        if parameter in self._extra_set:
            return super().write_state(parameter, state)
        master = self._master(parameter)
        held = self.zero.optimizer.state[master]
        flat = {key: value for key, value in state.items() if key != "step" and is_like(value, self._shapes[parameter])}
        held.update(self._placed(parameter, {key: state[key] for key in state if key not in flat}, master.device))
        for key, value in flat.items():
            if key not in held:
                held[key] = torch.zeros_like(master, dtype=value.dtype)
            shard = self._within(held[key], parameter)
            shard.values.copy_(part(value, shard.span))
