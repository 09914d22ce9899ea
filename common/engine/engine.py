"""A model on its ranks: forward, backward, step, and whole tensors by name, whichever backend holds them.

Gradients are summed over micro-batches and ranks, never averaged, so a recipe divides by its own denominator.
"""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from common.console import say
from common.engine.backend import Backend, receive
from common.engine.ddp import DDP
from common.flags import EngineFlags
from common.metrics import Metrics
from common.models.model import find_model
from common.world import join, subgroup
from onepan import parts
from onepan.errors import Failure, require
from onepan.group import all_cores
from onepan.model import check, patches
from onepan.model.cost import Cost
from onepan.model.head import Score
from onepan.model.model import Embed, Output
from onepan.optimizers import Optimizers
from onepan.tree.batch import Batch, pack
from onepan.tree.example import Example
from onepan.weights import lazy, tensor_files
from onepan.weights.loading import changed_base_weights, compute_dtype
from onepan.weights.rounding import LOST_BITS, rounded
from onepan.weights.sharded import Shard

T = TypeVar("T")
MakeOptimizer = Callable[[dict[str, Tensor]], Optimizer | Sequence[Optimizer]]

MAX_SKIPS = 5  # updates in a row without a finite gradient
FIRST_SCALE = 2.0**7  # of an fp16 loss. A higher one could overflow, and that update would be lost.
SCALED_NORM = 2.0**12  # what the first gradient's norm is then scaled up to: a sixteenth of fp16's range
SCALE_PATIENCE = 1000  # good fp16 updates before the loss scale doubles


class Engine:
    """Puts `model`, a Model or a module of the recipe's around one, under --engine.

    `make_optimizer` gets the trained parameters by name. Without it the model is only read, or changed by `write`.
    `extras` are saved and exported with the model. The recipe's own modules and tensors stay whole on every rank, and
    are trained with the model if they require a gradient. Another engine is trained in a loop of its own, if at all.
    """

    def __init__(
        self,
        model: nn.Module,
        cfg: EngineFlags,
        make_optimizer: MakeOptimizer | None = None,
        extras: "Mapping[str, nn.Module | Tensor | Engine] | None" = None,
    ) -> None:
        self.model, self.cfg, self.world = model, cfg, join()
        self.inner = find_model(model)
        self.micro_tokens = cfg.micro_tokens
        self.dtype = compute_dtype(cfg.dtype, self.world.device)
        self.updates = 0  # optimizer steps that were applied
        self.writes = 0  # calls of `write`, the other way in which weights change
        self.skips = 0
        self.written: set[str] = set()  # frozen parameters that have been changed, and which are therefore saved
        self._last_call: tuple[tuple, dict[str, Any]] | None = None  # of a forward pass in training
        self._in_update = False  # inside `accumulate`
        self._has_accumulated = False  # since the last step
        self.tokens = 0  # of the examples that the last step accumulated
        self.routing: dict[str, Any] = {}  # that step's metrics of a mixture of experts
        self._routing, self._update_size = Metrics(), 1
        self.remote: Any = None  # its samplers' connection to --sampler-url, which the run closes
        self.loss_scale = FIRST_SCALE if self.dtype == torch.float16 else 1.0
        self.extra_engines = {name: extra for name, extra in (extras or {}).items() if isinstance(extra, Engine)}
        self.extras = _container({name: x for name, x in (extras or {}).items() if not isinstance(x, Engine)})
        if self.inner:
            self.inner.balance_coef = cfg.balance_coef
            self.inner.check(self.extras)
            require(self.inner.tree or not self.tree, f"{type(model).__name__} needs the prefix tree")
            if self.inner.varlen and not (patches.dropout_rates(model) or patches.dropout_rates(self.extras)):
                check.try_fa3(self.inner.config, self.world.device, self.dtype)
        self._name_tensors()
        self._prepare(trains=make_optimizer is not None)
        # The modules as they are before a backend changes them, without weights: the skeleton of every whole copy.
        self._skeleton = copy.deepcopy(model, {id(p): nn.Parameter(torch.empty(0), False) for p in model.parameters()})
        if cfg.compile:
            from onepan.model.compiling import compile_blocks

            compile_blocks(model)
            if self.inner and not torch._dynamo.config.disable:
                self.inner.compiles_whole = self.world.device.type == "cpu"  # a GPU replays a CUDA graph instead
        patches.without_input_casts(model)
        self.backend = self._start_backend(make_optimizer)
        self.parameters = self._parameters()
        if self.inner and self.inner.tower:
            self.inner.tower.is_sharded = self.sharded

    def _name_tensors(self) -> None:
        """Name the tensors: the Hugging Face model's keep their own names, and the recipe's get their module paths."""
        hf_model = self.inner.base if self.inner else None
        prefix = next((f"{path}." for path, module in self.model.named_modules() if module is hf_model), "?")
        in_model, in_extras = parts.stored_tensors(self.model), parts.stored_tensors(self.extras)
        self.paths = {path.removeprefix(prefix): path for path in in_model}
        self.hf_names = [name for name, path in self.paths.items() if path.startswith(prefix)]
        tensors = {name: in_model[path] for name, path in self.paths.items()} | in_extras
        require(
            len(set(tensors.values())) == len(in_model) + len(in_extras),
            "an added module shares a weight or a name with the model; give it its own",
        )
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.trained = [name for name, tensor in tensors.items() if tensor.requires_grad]
        self.reshaped = self.inner is not None and self.inner.hf_shapes() != self.inner.loaded_shapes

    def _prepare(self, trains: bool) -> None:
        for parameter in [*self.model.parameters(), *self.extras.parameters()]:
            if parameter.requires_grad and parameter.dtype != torch.float32:  # or small updates would be rounded away
                parameter.data = parameter.data.float()
        receive(self.extras, self.world, list(self.extras.parameters()))
        if self.inner:
            with suppress(AttributeError, TypeError):  # a config of an unknown form then only lacks its MFU
                self.inner.cost = Cost.of(self.inner.base)  # while the weights still have their shapes
        if self.inner and (split := self.cfg.context_parallel) > 1:
            size = self.world.size
            require(size % split == 0, f"--context-parallel {split} does not divide the number of ranks, {size}")
            self.inner.split_over(subgroup(split))
        patches.without_autocast(self.model, parts.kept_in_fp32(self.model, self.dtype))
        if trains and self.inner and self.inner.source and parts.is_adapted(self.inner.lm):
            self.written = changed_base_weights(self.inner.base, self.inner.source, self.world)
        if not trains:
            self.model.eval()
        elif self.inner and self.inner.source and self.inner.source.stop_ids:
            self.inner.warn_if_unable_to_stop(self.inner.source.stop_ids[0], self.inner.source.tokenizer)

    def _start_backend(self, make_optimizer: MakeOptimizer | None) -> Backend:
        def make_optimizers() -> Optimizers:
            parameters = self._parameters()
            trained = {name: parameters[name] for name in self.trained} if make_optimizer else {}
            return Optimizers(make_optimizer(dict(trained)) if make_optimizer else [], trained, self.cfg.lr)

        require(self.trained or not make_optimizer, "nothing is left to train: every parameter is frozen")
        trains_model = make_optimizer and any(name in self.paths for name in self.trained)
        backend: type[Backend] = DDP
        if self.cfg.engine.startswith("zero") and trains_model:
            require(find_spec("deepspeed"), f"--engine {self.cfg.engine} needs DeepSpeed: pip install deepspeed")
            require(not (self.inner and self.inner.is_quantized), "--quantize with LoRA needs --engine ddp or fsdp")
            from common.engine.zero import ZeRO as backend
        elif self.cfg.engine in ("fsdp", "zero3"):
            from common.engine.fsdp import FSDP as backend
        extras = [x for x in parts.stored_tensors(self.extras).values() if x.requires_grad and make_optimizer]
        return backend(self.model, self.cfg, self.dtype, extras, make_optimizers)

    def _parameters(self) -> dict[str, Tensor]:
        by_path = dict(self.model.named_parameters())
        in_model = {name: by_path[path] for name, path in self.paths.items() if path in by_path}
        return in_model | {name: x for name, x in parts.stored_tensors(self.extras).items() if x.requires_grad}

    @property
    def sharded(self) -> bool:
        """Whether a rank holds only part of the weights."""
        return self.backend.sharded

    @property
    def tree(self) -> bool:
        """Whether a micro-batch is a prefix tree, rather than padded rows."""
        return getattr(self.model, "tree", self.inner is not None and self.inner.tree)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, *args: object, **options: object) -> Any:
        """Call the module that the engine was given. It has gradients inside `accumulate` only."""
        if is_update := self.model.training and self._in_update:
            self._last_call = args, options | ({"score": _is_varied, "summed": False} if "score" in options else {})
        with self.backend.computing(), torch.set_grad_enabled(self.model.training), self.autocast():
            result = self.backend.wrapped(*args, **options)
        for out in pytree.tree_leaves(result, is_leaf=lambda x: isinstance(x, Output)) if is_update else ():
            if isinstance(out, Output):
                self._routing.add_routing(out.balance / self._update_size, out.load)
        return result

    def has_diverged(self) -> bool:
        """Say whether the last micro-batch now gives NaN, huge values, or an overflow's zeros. All ranks call this."""
        if not self._last_call:
            return False
        with self.reading():
            output = self.forward(*self._last_call[0], **self._last_call[1])
        sizes = [x.float().abs() for x in pytree.tree_leaves(output) if isinstance(x, Tensor)]
        is_dead = any((x.isnan() | ((x > 1e20) & (x < 1e37))).any() for x in sizes)  # a mask's fill is larger still
        if isinstance(output, Output) and "score" in self._last_call[1]:
            is_dead = is_dead or not (output.score.all() and all(state.any() for state in output.branch_ends))
        return self.world.any(is_dead)

    def __call__(
        self,
        batch: Batch,
        score: Score | None = None,
        summed: bool = False,
        hidden: bool = False,
        layers: Sequence[int] = (),
        embed: Embed | None = None,
    ) -> Output:
        """Run a Model's forward pass. `score(logits, at)` replaces the log-probabilities, and `summed` adds them up."""
        return self.forward(batch, score=score, summed=summed, hidden=hidden, layers=layers, embed=embed)

    def call(self, function: Callable[..., T], *args: object) -> T:
        """Run `function(model, *args)` as one forward pass, in which it may use any part of the Model."""
        return self.forward(*args, method=function)

    def logits(self, batch: Batch) -> Callable[[slice], Tensor]:
        """Return a function that gives the logits of the batch's targets `at`, as a teacher needs to."""
        return self.forward(batch, method="logits")

    def _set_mode(self, training: bool) -> None:
        self.model.train(training)
        self.extras.train(training)

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Turn off dropout and gradients inside the block. An update that is under way goes on afterwards."""
        self._set_mode(training=False)
        try:
            yield
        finally:
            self._set_mode(training=self._in_update)

    def _batches(self, examples: Sequence[Example], padded: bool) -> list[Batch]:
        if self.inner:
            self.inner.notice_edits()
        if self.cfg.context_parallel > 1:
            from onepan.tree.context_parallel import partition

            mine = partition(examples, self.world, self.cfg.context_parallel, self.micro_tokens)
        else:
            tokens = 1 if self.inner and self.inner.sees_padding else self.micro_tokens  # each example then runs alone
            mine = pack(examples, self.world.size, tokens, self.tree and not padded)[self.world.rank]
        return [Batch([examples[n] for n in indices], indices, self.world.device, examples) for indices in mine]

    def accumulate(self, examples: Sequence[Example], padded: bool = False) -> Iterator[Batch]:
        """Yield this rank's micro-batches of an update. Every rank passes all examples, and runs each batch it gets.

        With `padded`, --micro-tokens counts a batch as padded rows, for a call that shares no tokens.
        """
        batches = self._batches(examples, padded)
        self._set_mode(training=True)
        self._update_size = max(1, len(examples))
        self.tokens = self.tokens * self._has_accumulated + sum(example.n_tokens for example in examples)
        self._in_update = self._has_accumulated = True
        try:
            for batch in batches:
                with nullcontext() if batch is batches[-1] else self.backend.deferred_sync():
                    yield batch
        finally:
            self._in_update = False

    def evaluate(self, examples: Sequence[Example], padded: bool = False) -> Iterator[Batch]:
        """Yield this rank's micro-batches as `accumulate` does, but without dropout or gradients."""
        with self.reading():
            yield from self._batches(examples, padded)

    def collect(self, found: Sequence[tuple[Batch, Tensor]]) -> list[list[float]]:
        """Gather all ranks' values as a list per example. `found` has this rank's batches and a value per target."""
        mine: dict[int, list[float]] = {}
        for batch, values in found:
            per_example = values.detach().cpu().split([example.n_targets for example in batch.examples])
            mine |= {index: own.tolist() for index, own in zip(batch.indices, per_example)}
        return self.world.in_order(mine)

    def backward(self, loss: Tensor) -> None:
        with self.backend.computing():  # gradient checkpointing runs the layers again
            self.backend.backward(loss, self.loss_scale)

    def step(self, lr: float) -> float:
        """Clip and apply the gradient; return its norm before clipping. If it is not finite, all ranks skip."""
        self.backend.optimizers.set_lr(lr)
        device = self.world.device
        is_on_gpu = device.type == "cuda"
        threads = all_cores() if is_on_gpu and (self.cfg.offload or self.cfg.offload_params) else nullcontext()
        with threads, torch.random.fork_rng(devices=[device] if is_on_gpu else []):
            torch.manual_seed(self.cfg.seed + self.updates)  # or an optimizer's noise would make the replicas differ
            norm = self.backend.step(self.loss_scale)
        self.backend.masters_changed()
        require(norm or self._has_accumulated, "an engine has no gradient: only its own accumulate gives one")
        self._has_accumulated = False
        self.routing = self._routing.pop() if self.inner and self.inner.top_k else {}
        if math.isfinite(norm):
            self.updates, self.skips = self.updates + 1, 0
            if self.dtype == torch.float16:
                self._raise_loss_scale(norm)
        elif self.loss_scale > 1:
            self.loss_scale /= 2
            say(f"fp16 overflow: this update is skipped, and the loss scale is now {self.loss_scale:g}")
        else:
            self.skips += 1
            if self.skips >= MAX_SKIPS:
                raise Failure(f"the gradient was NaN or infinite {self.skips} times in a row; try a lower --lr")
            say("the gradient is NaN or infinite: this update is skipped")
        return norm

    def _raise_loss_scale(self, norm: float) -> None:
        if self.updates == 1 and norm:
            self.loss_scale = 2.0 ** min(16, max(1, math.floor(math.log2(SCALED_NORM / norm))))
        elif self.updates % SCALE_PATIENCE == 0:
            self.loss_scale *= 2

    def _tensor(self, name: str) -> Tensor:
        if name in self.parameters:
            return self.parameters[name]
        if name not in self.shapes:
            raise KeyError(f"no tensor is called {name!r}; they have names like {list(self.shapes)[:2]}")
        return self.model.get_buffer(self.paths[name]) if name in self.paths else self.extras.state_dict()[name]

    def read(self, name: str) -> Tensor:
        """Return a whole weight, in fp32 if it is trained; it may be the live one. All ranks call this together."""
        return self.backend.read(self._tensor(name))

    def shard(self, name: str) -> Shard:
        """Return this rank's shard of what `read` would give."""
        return self.backend.shard(self._tensor(name))

    def write(self, name: str, value: Tensor) -> None:
        """Set a whole weight, the reverse of `read`. All ranks pass the same value."""
        tensor = self._tensor(name)
        if not tensor.requires_grad and tensor.dtype in LOST_BITS and value.dtype == torch.float32:
            value = rounded(lazy.whole(value).expand(self.shapes[name]), tensor.dtype, name)
        self.backend.write(tensor, value)
        self.backend.masters_changed()
        self.writes += 1
        if self.inner and self.inner.tower:
            self.inner.tower.kept.clear()
        if name in self.parameters and not self.parameters[name].requires_grad:
            self.written.add(name)

    def whole_copy(self, names: Sequence[str], device: torch.device | None, dtype: torch.dtype) -> nn.Module:
        """Make a plain, unsharded copy of the model with the named weights. A rank with no `device` keeps none."""
        model = self._empty_copy()
        parameters, in_fp32 = dict(model.named_parameters()), parts.kept_in_fp32(model, dtype)
        for name in names:
            if (parameter := parameters.get(self.paths.get(name, ""))) is not None:
                value = self.read(name)
                if device is not None:
                    is_kept = parameter in in_fp32 or not value.is_floating_point()
                    parameter.data = rounded(value, value.dtype if is_kept else dtype, name).to(device)
        return model.to(device).eval()

    def lazy_copy(self, device: torch.device) -> nn.Module:
        """Make a plain fp32 copy, whose weights are gathered on `device` when used. All ranks must use each."""

        def read(name: str, span: slice) -> Tensor:
            return self.read(name).flatten()[span].to(device, torch.float32, copy=True)

        def weight(path: str, _: nn.Parameter) -> nn.Parameter:
            name = names[path]
            return lazy.LazyParameter(tensor_files.like(self.shapes[name], torch.float32), partial(read, name))

        names, model = {path: name for name, path in self.paths.items()}, self._empty_copy()
        lazy.replace(model, weight)
        return model.eval()

    def _empty_copy(self) -> nn.Module:
        model = copy.deepcopy(self._skeleton)
        for ours, live in zip(model.buffers(), self.model.buffers()):  # the skeleton's are uninitialised on most ranks
            ours.copy_(live)
        return model

    @contextmanager
    def gathered(self) -> Iterator[Any]:
        """Gather the whole model on every rank, so that each can generate at its own pace."""
        model = self.whole_copy(list(self.paths), self.world.device, self.dtype) if self.sharded else self.model
        with self.backend.computing(), self.reading(), torch.no_grad(), self.autocast():
            yield model


def _is_varied(logits: Tensor, _: slice) -> Tensor:
    """Return 1 for a target whose logits make a distribution other than the uniform one, and 0 otherwise."""
    logp = logits.log_softmax(-1)
    return (logp.amin(-1) < logp.amax(-1)).float()


def _container(extras: Mapping[str, nn.Module | Tensor]) -> nn.Module:
    container = nn.Module()
    for name, extra in extras.items():
        require(name.isidentifier() and not hasattr(container, name), f"an extra cannot be called {name!r}")
        if isinstance(extra, nn.Module | nn.Parameter):
            setattr(container, name, extra)
        else:
            container.register_buffer(name, extra)
    return container
