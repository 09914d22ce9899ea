"""DeepSpeed ZeRO, stages 1 to 3, with offload."""

import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common.engine import MOMENTS, Engine, receive
from common.messages import require

# DeepSpeed compiles an op on first use, and must find ninja even if the virtual environment is not activated.
os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
os.environ.setdefault("LOCAL_RANK", "0")
warnings.filterwarnings("ignore", r"`torch\.distributed\..*` is deprecated", FutureWarning)

import deepspeed  # noqa: E402
from deepspeed import utils as fragments  # noqa: E402


class ZeroEngine(Engine):
    def _settings(self) -> dict[str, Any]:
        cfg = self.cfg
        largest = max(shape.numel() for shape in self.shapes.values())
        bucket = min(2 * 10**8, 4 * largest)  # the default buffers are gigabytes, even for a small model
        zero: dict[str, Any] = {"stage": int(cfg.engine[-1]), "reduce_bucket_size": bucket}
        host = {"device": "cpu", "pin_memory": self.world.device.type == "cuda"}
        if cfg.offload or cfg.offload_params:
            zero["offload_optimizer"] = host
        if cfg.offload_params:
            zero["offload_param"] = host
        return {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,  # an update has as many micro-batches as its tokens need
            "gradient_clipping": cfg.max_grad_norm,
            "zero_force_ds_cpu_optimizer": False,  # the same AdamW under every engine
            "bf16": {"enabled": self.dtype == torch.bfloat16, "check_grad_overflow": True},
            "fp16": {"enabled": self.dtype == torch.float16, "loss_scale": self.loss_scale},
            # At stage 1 this would switch DeepSpeed to another optimizer class, with another layout.
            "data_types": {} if cfg.engine == "zero1" else {"grad_accum_dtype": "fp32"},
            "communication_data_type": "fp32",
        }

    def _wrap(self, model: nn.Module) -> nn.Module:
        supported = self.dtype != torch.float16 or deepspeed.get_accelerator().is_fp16_supported()
        require(supported, "DeepSpeed has no --dtype fp16 on this device")
        self.sharded = self.cfg.engine == "zero3"
        settings = self._settings()
        deepspeed.init_distributed()
        exact = {p: p.data for p in model.parameters() if p.requires_grad and self.dtype != torch.float32}
        for parameter in model.parameters():
            hollow = not self.world.is_main  # casting would touch its pages
            parameter.data = torch.empty_like(parameter, dtype=self.dtype) if hollow else parameter.data.to(self.dtype)
        receive(model, self.world, [] if self.sharded else list(model.parameters()))
        buffers = [(m, name, b.clone()) for m in model.modules() for name, b in m.named_buffers(recurse=False)]
        if self.sharded:  # broadcasts and splits one parameter at a time
            remote = "cpu" if self.cfg.offload_params else None
            deepspeed.zero.Init(module=model, config_dict_or_path=settings, remote_device=remote, dtype=self.dtype)
        wrapped, self.optimizer, _, _ = deepspeed.initialize(model=model, optimizer=self._adamw(model), config=settings)
        for module, name, buffer in buffers:  # RoPE's frequencies must not be rounded to half precision
            setattr(module, name, buffer)
        for parameter in list(exact):  # DeepSpeed has made its masters from the rounded weights
            value = exact.pop(parameter).to(self.world.device).contiguous()
            dist.broadcast(value, 0)
            self._set_master(parameter, None, value)
        return wrapped

    def _set_master(self, parameter: Any, moment: str | None, value: Tensor) -> None:
        set_weight, set_moment = fragments.safe_set_full_fp32_param, fragments.safe_set_full_optimizer_state
        if self.sharded:  # there, the setters of whole tensors fail unless the ranks divide the size
            set_weight, set_moment = fragments.safe_set_local_fp32_param, fragments.safe_set_local_optimizer_state
            size = parameter.ds_tensor.numel()
            mine = value.flatten()[size * self.world.rank :][:size]
            value = nn.functional.pad(mine, (0, size - len(mine)))
        if moment:
            set_moment(parameter, value, moment)
        else:
            set_weight(parameter, value)

    def backward(self, loss: Tensor) -> None:
        if self.dtype == torch.float16:
            self.optimizer.loss_scaler.cur_scale = self.loss_scale
        self.wrapped.backward(loss * self.world.size, scale_wrt_gas=False)  # ZeRO averages over the ranks

    def _step(self) -> float:
        self.wrapped.step()
        if not self.wrapped.was_step_applied():
            return math.inf
        if not self.updates:
            self._link_moments()
        return float(self.wrapped.get_global_grad_norm())

    def read(self, name: str, moment: str | None = None) -> Tensor:
        parameter = self.parameters[name]
        if moment:
            return fragments.safe_get_full_optimizer_state(parameter, moment)
        if parameter.requires_grad:
            return fragments.safe_get_full_fp32_param(parameter)
        with deepspeed.zero.GatheredParameters([parameter], enabled=self.sharded):
            return parameter.detach().clone()

    @torch.no_grad()
    def write(self, name: str, moment: str | None, value: Tensor) -> None:
        parameter = self.parameters[name]
        self._set_master(parameter, moment, value)
        if not moment:
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0, enabled=self.sharded):
                parameter.copy_(value)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        masters = (
            self.optimizer.fp32_partitioned_groups_flat
            if self.sharded
            else self.optimizer.single_partition_of_fp32_groups
        )
        for master in masters:
            step = torch.tensor(float(self.updates), device=master.device)
            self.optimizer.optimizer.state[master] = {"step": step, **{m: torch.zeros_like(master) for m in MOMENTS}}
        self._link_moments()
        yield

    def _link_moments(self) -> None:
        """Stages 1 and 2 map parameters to their moments once, when only the first group of them has any."""
        if not self.sharded:
            self.optimizer._hp_optimizer_states_linked = False
            self.optimizer._lazy_init_hp_params_optimizer_state()
