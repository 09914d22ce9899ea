"""What a recipe needs of an engine, whichever it is: forward, backward, step, and whole tensors on demand.

Gradients are summed over micro-batches and ranks, never averaged, so a recipe divides by its own denominator.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from common import lean, tree
from common.flags import Flags
from common.forward import blocks
from common.messages import Failure, say
from common.models import compute_dtype
from common.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")
MAX_SKIPS = 5  # updates in a row without a finite gradient
SCALE_PATIENCE = 1000  # good fp16 updates before the loss scale doubles


def start(model: nn.Module, cfg: Flags, world: World, lr_scales: Mapping[str, float] | None = None) -> "Engine":
    """Put a model under `--engine`. One with nothing to train has no optimizer, and is sharded if the engine shards.

    `lr_scales` multiplies the learning rate of the parameters whose names start with a prefix.
    """
    from common.torch_engines import DDPEngine, FSDPEngine

    if cfg.engine.startswith("zero") and any(parameter.requires_grad for parameter in model.parameters()):
        from common.zero_engine import ZeroEngine  # DeepSpeed is slow to import

        return ZeroEngine(model, cfg, world, lr_scales or {})
    return (FSDPEngine if cfg.engine in ("fsdp", "zero3") else DDPEngine)(model, cfg, world, lr_scales or {})


def receive(module: nn.Module, world: World, parameters: Sequence[nn.Parameter]) -> None:
    """Move these parameters and the module's buffers to the device, and give them the first rank's values."""
    for tensor in [*parameters, *module.buffers()]:
        tensor.data = tensor.data.to(world.device).contiguous()
        if world.size > 1:
            dist.broadcast(tensor.data, 0)


class Engine(ABC):
    sharded = False  # whether a rank holds only part of the weights
    optimizer: Any

    def __init__(self, model: nn.Module, cfg: Flags, world: World, lr_scales: Mapping[str, float]) -> None:
        self.model: Any = model
        self.cfg, self.world, self._lr_scales = cfg, world, lr_scales
        self.micro_tokens = cfg.micro_tokens
        self.dtype = compute_dtype(cfg.dtype, world.device)
        self.updates = 0  # those applied; Adam's step count
        self.skips = 0
        self.loss_scale = 2.0**16 if self.dtype == torch.float16 else 1.0
        self.trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        self.shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        # The modules as they are before an engine changes them, without weights: the frame of every whole copy.
        self._frame = copy.deepcopy(model, {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()})
        for module in model.modules():
            if hasattr(module, "cast_input_dtype_enabled"):  # autocast would only undo LoRA's cast of its input
                module.cast_input_dtype_enabled = False  # type: ignore[assignment]
        if cfg.compile:
            lean.use(model, False)  # the compiler fuses the stock layers itself, and ours would break its graphs
            for block in blocks(model):
                block.compile(dynamic=True)
        self.wrapped: Any = self._wrap(model)
        self.parameters: dict[str, Any] = dict(model.named_parameters())

    def _adamw(self, model: nn.Module) -> torch.optim.AdamW:
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                exempt = len(self.shapes[name]) < 2 or name.endswith("bias") or "norm" in name.lower()
                scale = next((s for prefix, s in self._lr_scales.items() if name.startswith(prefix)), 1.0)
                groups.setdefault((0.0 if exempt else self.cfg.weight_decay, scale), []).append(parameter)
        options = [
            {"params": parameters, "weight_decay": decay, "scale": scale}
            for (decay, scale), parameters in groups.items()
        ]
        return torch.optim.AdamW(options, self.cfg.lr, self.cfg.betas, self.cfg.eps, fused=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """The model's forward; with gradients inside `accumulate` only."""
        with torch.set_grad_enabled(self.model.training), self.autocast():
            return self.wrapped(*args, **options)

    def _batches(self, examples: Sequence[tree.Example]) -> list[tree.Batch]:
        mine = tree.pack(examples, self.world.size, self.micro_tokens, self.model.tree)[self.world.rank]
        return [tree.Batch([examples[i] for i in indices], indices, self.world.device) for indices in mine]

    def accumulate(self, examples: Sequence[tree.Example]) -> Iterator[tree.Batch]:
        """This rank's micro-batches of an update. Every rank passes all examples, and runs each batch it gets."""
        self.model.train()
        batches = self._batches(examples)
        for batch in batches:
            with nullcontext() if batch is batches[-1] else self._deferred_sync():
                yield batch

    def evaluate(self, examples: Sequence[tree.Example]) -> Iterator[tree.Batch]:
        """The same, without dropout or gradients."""
        self.model.eval()
        yield from self._batches(examples)

    def step(self, lr: float) -> float:
        """Clip and apply the gradient; return its norm before clipping. If it is not finite, all ranks skip."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]
        norm = self._step()
        if math.isfinite(norm):
            self.updates, self.skips = self.updates + 1, 0
            if self.dtype == torch.float16 and self.updates % SCALE_PATIENCE == 0:
                self.loss_scale *= 2
        elif self.loss_scale > 1:
            self.loss_scale /= 2
            say(f"fp16 overflow: this update is skipped, and the loss scale is now {self.loss_scale:g}")
        else:
            self.skips += 1
            if self.skips >= MAX_SKIPS:
                raise Failure(f"the gradient was NaN or infinite {self.skips} times in a row; try a lower --lr")
            say("the gradient is NaN or infinite: this update is skipped")
        return norm

    def whole_copy(self, names: Sequence[str], device: torch.device | None, dtype: torch.dtype) -> Any:
        """A plain, unsharded copy of the model with the named weights. A rank that passes no device only helps."""
        model = copy.deepcopy(self._frame)
        parameters = dict(model.named_parameters())
        for name in names:
            value = self.read(name)
            if device is not None:
                parameters[name].data = value.to(device, dtype, copy=True)
        for ours, live in zip(model.buffers(), self.model.buffers()):  # the frame's are hollow on most ranks
            ours.copy_(live)
        return model.to(device).eval()

    @contextmanager
    def gathered(self) -> Iterator[Any]:
        """The whole model on every rank, which can then generate at its own pace."""
        model = self.whole_copy(list(self.shapes), self.world.device, self.dtype) if self.sharded else self.model.eval()
        with torch.no_grad(), self.autocast():
            yield model

    def _deferred_sync(self) -> AbstractContextManager:
        return nullcontext()

    @abstractmethod
    def _wrap(self, model: nn.Module) -> nn.Module:
        """Send out the first rank's weights, shard them and make the optimizer."""

    @abstractmethod
    def backward(self, loss: Tensor) -> None: ...

    @abstractmethod
    def _step(self) -> float: ...

    @abstractmethod
    def read(self, name: str, moment: str | None = None) -> Tensor:
        """A whole master weight, or one of its Adam moments. All ranks must call this together."""

    @abstractmethod
    def write(self, name: str, moment: str | None, value: Tensor) -> None:
        """The reverse of `read`; only inside `restoring`."""

    @abstractmethod
    def restoring(self) -> AbstractContextManager: ...
