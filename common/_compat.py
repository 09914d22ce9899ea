"""The import paths and spellings of release 8695a8e, on today's code. Nothing else mentions them.

HOMES, at the end, says where each released module's names are now, and SPELLINGS has those that have changed.
_released.py brings an import here only when it asks for one of them.
"""

import copy
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

import common
from common import example, files, flags
from common.console import progress, say
from common.models import head, loading, patches
from common.models.source import Source
from common.run import checkpoint, export, folder, store
from common.run.best import Goal
from common.run.restore import restore
from common.sampling import decoders, sampler
from common.sampling.options import Options
from common.sampling.stock_cache import StockCache
from common.tree import attention
from common.world import World, join
from data_tools.reading import (
    chat,
    chunks,
    corpus,
    examples,
    held_out,
    pairs,
    prompts,
    puzzles,
    references,
    rows,
    shapes,
    templates,
    thoughts,
)
from data_tools.reading.flags import ChatFlags, PromptFlags
from data_tools.reading.row import Row
from data_tools.rewards import functions, sudoku

MOMENTS = ("exp_avg", "exp_avg_sq")


def at_least(config: object, low: float, *names: str) -> None:
    for name in names:
        flags.Rule(at_least=low).check(name, getattr(config, name))


def between(config: object, low: float, high: float, *names: str) -> None:
    for name in names:
        flags.Rule(at_least=low, at_most=high).check(name, getattr(config, name))


# Examples had no values, but one number for the two sides of a pair.


@dataclass(frozen=True)
class Example:
    branches: Sequence[example.Branch]
    split: int = 0

    n_targets = example.Example.n_targets
    n_tokens = example.Example.n_tokens
    with_branches = example.Example.with_branches

    @property
    def values(self) -> dict[str, np.ndarray]:
        return {"split": np.asarray(self.split)} if self.split else {}

    @property
    def target_values(self) -> dict[str, np.ndarray]:
        counts = [int(b.is_target.sum()) for b in self.branches]
        return {"is_rejected": np.repeat(np.arange(len(counts)) >= self.split, counts)} if self.split else {}


def _with_split(new: Any) -> Any:
    return new and Example(new.branches, int(new.values.get("split", 0)))


class Encoder(chat.Encoder):
    def example(self, chat: shapes.Chat) -> Any:
        return _with_split(super().example(chat))


def encoder_for(source: Source, cfg: ChatFlags) -> Encoder:
    templates.set_template(source, cfg.chat_template)
    length = cfg.max_length or source.context
    fits = not source.context or (length or 0) <= source.context
    common.require(fits, f"--max-length is beyond the context, {source.context}")
    encoder = Encoder(source.tokenizer, length, cfg.last_turn_only)
    encoder.follow(cfg)
    return encoder


class Encoded(examples.Encoded):
    def __init__(self, spec: str, encode: Any, notes: Counter[str], columns: Any, world: World) -> None:
        super().__init__(spec, encode, notes, columns)

    def __getitem__(self, index: int) -> Any:
        return _with_split(super().__getitem__(index))


class ChatData(examples.ChatData):
    def __init__(self, cfg: ChatFlags, encoder: chat.Encoder, world: World, encode: Any = None) -> None:
        def conversation(row: Any) -> Any:
            return encoder.example(shapes.conversation(row, cfg.prompt_column, cfg.completion_column))

        super().__init__(cfg, encoder, encode or conversation)
        self.held_out = held_out.HeldOut(map(_with_split, self.held_out[: cfg.eval_rows or None]))

    def __getitem__(self, row: int) -> Any:
        return _with_split(super().__getitem__(row))


@dataclass(kw_only=True)
class SampledPromptFlags(PromptFlags):
    sample_batch: int = flags.flag(128, at_least=1, may_change=True)
    """Samples decoded together on a rank. Changes memory and speed, never the samples."""
    sample_sharded: bool = flags.flag(False, may_change=True)
    """Under fsdp or zero3, sample without gathering the weights: slower, for a model too large for one device."""


def split_prompts(cfg: PromptFlags, encoder: chat.Encoder, context: int | None) -> tuple[list[Any], list[Any]]:
    encoder.follow(cfg)
    options = encoder, prompts.longest_allowed(cfg, context), cfg.prompt_column, cfg.system_prompt
    rows.items(cfg.data + cfg.eval_data)
    problems = prompts.read(cfg.data, *options)
    if cfg.eval_data:
        evaluated = prompts.read(cfg.eval_data, *options, limit=cfg.eval_rows)
        held_out.warn_of_overlap(prompts.keys(problems), prompts.keys(evaluated))
        return problems, evaluated
    train, held = held_out.hold_out(prompts.keys(problems), cfg.eval_rows)
    return [problems[n] for n in train], [problems[n] for n in held]


class TreeAttention(attention.TreeAttention):
    def __init__(self, twigs: Sequence[tuple[np.ndarray, int]], depth: np.ndarray) -> None:
        super().__init__(twigs, depth)


# A model had the tree and the chunked head together, or neither.


class Output(NamedTuple):
    score: Tensor
    notes: Tensor
    balance: Tensor
    load: Tensor


class TreeLM(common.Model):
    def use_tree(self, tree: bool) -> None:
        self.use(patches.Features(tree, tree, tree, tree))

    def _checked(self, source: Source, cfg: flags.ModelFlags) -> Self:
        super()._checked(source, cfg)
        if not (self.features.tree and self.features.head):
            self.use_tree(False)
        return self

    def scores(self, batch: common.Batch, score: head.Score | None = None, summed: bool = False) -> Output:  # type: ignore[override]
        return Output(*super().scores(batch, score, summed)[:4])


def _read_on_main(model: TreeLM) -> TreeLM:
    for parameter in model.parameters() if join().is_main else ():
        parameter.data = parameter.data
    return model


def trainable(source: Source, cfg: flags.Flags, world: World, dropout: bool = True) -> TreeLM:
    return _read_on_main(TreeLM.load(source, cfg, dropout))


def frozen(source: Source, world: World, dtype: Any = "auto") -> TreeLM:
    return _read_on_main(TreeLM.frozen(source, flags.ModelFlags(dtype=dtype)))


def obstacle(model: TreeLM) -> str | None:
    return next(iter(model.obstacles().values()), None)


def use_lean(model: nn.Module, lean: bool) -> None:
    patches.fuse(model, lean)


def teach_stopping(model: TreeLM, encoder: chat.Encoder, world: World) -> list[int]:
    model.warn_if_unable_to_stop(encoder.end_of_turn, encoder.tokenizer)
    stop = world.on_main(lambda: encoder.stop_ids(model.base.generation_config))
    model.base.generation_config.eos_token_id = stop
    return stop


class Tally:
    def __init__(self, coefficient: float, n_examples: int) -> None:
        self.coefficient, self.n_examples = coefficient, max(1, n_examples)
        self.balance: Any = 0.0
        self.load: Any = 0.0

    def loss(self, output: Any) -> Tensor:
        self.balance += output.balance.detach() / self.n_examples
        self.load = self.load + output.load
        return self.coefficient * output.balance / self.n_examples

    def figures(self, world: World) -> dict[str, Any]:
        if not isinstance(self.load, Tensor) or not self.load.numel():
            return {}
        metrics = common.Metrics()
        metrics.add_routing(self.balance, self.load)
        return metrics.pop()


# An engine made its own AdamW, and named a parameter by its path in the module, with `lm.` before it.


class Engine:
    sharded = False
    _backend: str | None = None

    def __init__(self, model: nn.Module, cfg: flags.Flags, world: World, lr_scales: Mapping[str, float]) -> None:
        paths = {parameter: path for path, parameter in model.named_parameters()}
        self.trained = [path for parameter, path in paths.items() if parameter.requires_grad]
        self.shapes = {path: parameter.shape for parameter, path in paths.items()}
        self.cfg, self._lr_scales = cfg, lr_scales
        if self._backend and not (self._backend == "fsdp" and cfg.engine == "zero3" and not self.trained):
            cfg = copy.copy(cfg)
            cfg.engine = self._backend  # type: ignore[assignment]
        self.new = common.Engine(model, cfg, self._adamw if self.trained else None)
        self.new.cfg = self.cfg
        self.new.reshaped = False  # a recipe that changed the stock model wrote its own export
        self.new.backend.optimizers.set_lr = self._set_lr  # type: ignore[method-assign]
        self._names = {path: name for name, path in self.new.paths.items()}
        self.parameters = {path: self.new.parameters[self._names[path]] for path in self.shapes}
        self.sharded, self.wrapped = self.new.sharded, self.new.backend.wrapped

    def _adamw(self, parameters: dict[str, Tensor]) -> torch.optim.AdamW:
        """A prefix may be of the path, or of the model's own name."""
        groups: dict[tuple[float, float], list[Tensor]] = {}
        unused = set(self._lr_scales)
        for path, (name, parameter) in zip(self.trained, parameters.items(), strict=True):
            is_exempt = parameter.ndim < 2 or name.endswith("bias") or "norm" in name.lower()
            prefixes = [prefix for prefix in self._lr_scales if path.startswith(prefix) or name.startswith(prefix)]
            unused -= set(prefixes)
            scale = self._lr_scales[prefixes[0]] if prefixes else 1.0
            groups.setdefault((0.0 if is_exempt else self.cfg.weight_decay, scale), []).append(parameter)
        for prefix in sorted(unused):
            say(f"warning: lr_scales: no trained parameter starts with {prefix!r}")
        options = [{"params": group, "weight_decay": decay, "scale": scale} for (decay, scale), group in groups.items()]
        return torch.optim.AdamW(options, self.cfg.lr, self.cfg.betas, self.cfg.eps, fused=True)

    def _set_lr(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr * group["scale"]

    @property
    def optimizer(self) -> Any:
        return getattr(self.new.backend, "zero", None) or self.new.backend.optimizers.all[0]

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        optimizer.__class__ = type("AdamW", (type(optimizer),), {})  # which is what format 1 takes any for
        self.new.backend.optimizers.all = [optimizer]
        self.new.backend.optimizers._index()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "new"), name)

    def __setattr__(self, name: str, value: object) -> None:
        is_theirs = name in ("micro_tokens", "updates", "skips", "loss_scale")
        object.__setattr__(self.new if is_theirs else self, name, value)

    def autocast(self) -> torch.autocast:
        return self.new.autocast()

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.new.forward(*args, **options)

    def accumulate(self, examples: Sequence[Any]) -> Iterator[common.Batch]:
        return self.new.accumulate(examples)

    def evaluate(self, examples: Sequence[Any]) -> Iterator[common.Batch]:
        return self.new.evaluate(examples)

    def backward(self, loss: Tensor) -> None:
        self.new.backward(loss)

    def step(self, lr: float) -> float:
        return self.new.step(lr)

    def gathered(self) -> Any:
        return self.new.gathered()

    def whole_copy(self, names: Sequence[str], device: torch.device | None, dtype: torch.dtype) -> Any:
        return self.new.whole_copy([self._names[path] for path in names], device, dtype)

    def read(self, name: str, moment: str | None = None) -> Tensor:
        return (
            self.new.backend.read_state(self.parameters[name])[moment] if moment else self.new.read(self._names[name])
        )

    def write(self, name: str, moment: str | None, value: Tensor) -> None:
        if moment:
            state = self.new.backend.read_state(self.parameters[name])
            self.new.backend.write_state(self.parameters[name], state | {moment: value.clone()})
        else:
            self.new.write(self._names[name], value)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        for name in self.trained:
            moments = {moment: torch.zeros(self.shapes[name]) for moment in MOMENTS}
            self.new.backend.write_state(self.parameters[name], {"step": torch.tensor(float(self.updates)), **moments})
        yield


class DDPEngine(Engine):
    _backend = "ddp"


class FSDPEngine(Engine):
    sharded = True
    _backend = "fsdp"


class ZeroEngine(Engine):
    pass


def start(model: nn.Module, cfg: flags.Flags, world: World, lr_scales: Mapping[str, float] | None = None) -> Engine:
    kind: type[Engine] = FSDPEngine if cfg.engine in ("fsdp", "zero3") else DDPEngine
    if cfg.engine.startswith("zero") and any(parameter.requires_grad for parameter in model.parameters()):
        kind = ZeroEngine
    return kind(model, cfg, world, lr_scales or {})


def sample_on_ranks(engine: Engine, prompts: Any, options: Options, keys: Any = None, sharded: bool = False) -> Any:
    return sampler.sample_on_ranks(engine.new, prompts, options, keys, sharded)


def draw(logits: Tensor, options: Options, randoms: Sequence[np.random.Generator]) -> Tensor:
    return options.draw(logits, randoms)


# A run saved, stopped and exited by itself.


class Finished(SystemExit):
    """The run in --out is already done. Unless caught, this ends the program with code 0."""


class Run(common.Run):
    def __init__(
        self, recipe: str, cfg: Any, world: World, plan: common.Plan, inputs: Any, free: Collection[str] = ()
    ) -> None:
        self._free = set(free)
        self._engine: Any = None
        super().__init__(recipe, cfg, plan, inputs)
        if self.finished:
            raise Finished(0)

    def _rules(self) -> folder.Rules:
        rules = super()._rules()
        shape_export = {*rules.shape_export, *self._free.intersection(["merge"])}
        return rules._replace(may_change={*rules.may_change, *self._free}, shape_export=shape_export)

    def _features(self) -> flags.RunFlags:
        """A copy may have flags of its own under names that a run has since come to use."""
        asked = copy.copy(self.cfg)
        own = [base for base in type(asked).__mro__ if base is not flags.RunFlags and base is not flags.Flags]
        for name in ("keep_best", "patience", "save_minutes", "merge", "gpus"):
            if any(name in vars(base).get("__annotations__", ()) for base in own):
                setattr(asked, name, getattr(flags.Flags, name))
        return asked

    def finish(self) -> None:
        self._export_merged(self._engine)
        super().finish()

    def resume(self, engine: Any) -> bool:
        self._engine = engine.new
        return super().resume(engine.new)

    def steps(self) -> Iterator[int]:
        return self.remaining_steps()

    def log_train(self, *, loss: float, grad_norm: float, tokens: int, **figures: Any) -> None:
        self.log(loss=loss, grad_norm=grad_norm, tokens=tokens, **figures)

    def log_eval(self, event: str, figures: Mapping[str, float]) -> None:
        super().log_eval(event, figures)

    def end_step(self, engine: Engine, stop: bool = False) -> None:
        stop = self.world.any(stop)
        if self.save_due() or stop:
            self.save(engine.new, last=stop)
            self.wait_for_save()
        if self.interrupted():
            self.exit()


def export_model(engine: Engine, tokenizer: Any, folder: str | Path, merge: bool = False) -> None:
    export.export(engine.new, Path(folder), loading.DTYPES[engine.cfg.export_dtype], merge, tokenizer=tokenizer)


def save_checkpoint(out: Path, step: int, engine: Engine, state: dict[str, Any], keep: int) -> None:
    checkpoint.save(out, step, engine.new, state, lambda whole: store.commit(out, whole, keep), {}).wait()


def load_checkpoint(out: Path, state: dict[str, Any], engine: Engine) -> None:
    restore(out, state, engine.new)


class TreeDecoder(decoders.TreeDecoder):
    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:  # type: ignore[override]
        return super().prefill(prompts)


class StockDecoder:
    def __init__(self, forward: Any, device: torch.device) -> None:
        self.forward, self.device = forward, device

    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        self._cache = StockCache(self.forward, self.device)
        self._rows = [self._cache.add(prompt) for prompt in prompts]
        return self._cache.advance(self._rows)

    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        self._rows = [self._rows[n] for n in keep] if len(keep) < len(self._rows) else self._rows
        for row, token in zip(self._rows, tokens):
            self._cache.append(row, token)
        return self._cache.advance(self._rows)


class Scores(NamedTuple):
    total: np.ndarray
    records: list[dict[str, Any]]
    figures: dict[str, float]


class Rewards(functions.Rewards):
    def __init__(self, specs: Sequence[str], weights: Sequence[float], problems: Sequence[Any]) -> None:
        super().__init__(specs, weights, [name for problem in problems for name in problem.columns], None)

    def __call__(self, problems: Any, samples: Any, tokenizer: Any, world: World, step: int, steps: int) -> Scores:  # type: ignore[override]
        self.tokenizer, self.steps = tokenizer, steps
        return Scores(*super().__call__(problems, samples, step))


# What programs may have imported from the recipes themselves.

FIGURES = ("loss", "margin", "accuracy", "chosen_reward", "rejected_reward", "nll")


def thresholds_of(cfg: Any) -> dict[str, float]:
    return Goal(cfg.stop_at).thresholds


class Corpus(corpus.PackedData):
    def __init__(self, cfg: Any, source: Source) -> None:
        super().__init__(source, cfg.data, cfg.eval_data, cfg.eval_max_batches * cfg.batch_size)

    def place(self, row: int) -> corpus.Address:
        return self._address(row)

    def fingerprints(self) -> dict[str, str]:  # type: ignore[override]
        return self._scan()


def stretch_context(source: Source, factor: float) -> None:
    source.stretch_context(factor)


def pair_of(row: Any, encoder: Any, cfg: Any) -> Example | None:
    reader = SimpleNamespace(sides=lambda row: pairs.sides_of(row, cfg.prompt_column), example=encoder.example)
    reader.note = encoder.note
    pair = import_module("recipes.dpo").example_of(row, reader)
    if pair is None:
        return None
    ends = np.cumsum([b.is_target.sum() for b in pair.branches])
    return Example(pair.branches, int((ends <= (~pair.target_values["is_rejected"]).sum()).sum()))


def pair_figures(batch: common.Batch, logp: Tensor, reference: np.ndarray, cfg: Any) -> Tensor:
    batch = copy.copy(batch)
    batch.values = lambda name: torch.as_tensor(reference, device=logp.device)  # type: ignore[method-assign]
    terms = import_module("recipes.dpo").pair_terms(batch, logp, cfg)
    return torch.stack([terms[name] for name in FIGURES]).sum(1)


def reference_logp(engine: Engine, data: ChatData, plan: common.Plan, path: Path, identity: str) -> np.ndarray:
    class Folder:
        def __truediv__(self, _: str) -> Path:
            return path

    class Scoring:
        evaluate = staticmethod(engine.evaluate)

        def __call__(self, batch: common.Batch) -> Any:
            return SimpleNamespace(logp=engine(batch).score)

    run = SimpleNamespace(out=Folder(), plan=plan, cfg=engine.cfg)
    run.progress = lambda items, name: progress(iterable=items, desc=name, delay=1, leave=False)
    run.write = lambda _, content: engine.world.on_main(lambda: files.write_bytes(path, content))
    return import_module("recipes.dpo").reference_table(Scoring(), data, run, identity)


def cells_of(puzzle: puzzles.Puzzle, cfg: Any, low: int, high: int) -> list[dict[str, Any]]:
    cells = list(puzzles.cells(puzzle, cfg.stage, cfg.total_empties_hint))
    return import_module("recipes.sft_lora_sudoku").sized(cells, low, high)


def read_puzzles(cfg: Any) -> tuple[list[puzzles.Puzzle], list[list[dict[str, Any]]]]:
    data = puzzles.PuzzleData.__new__(puzzles.PuzzleData)  # its constructor needs all ranks
    data._stage, data._hint, data._scratchpad = cfg.stage, cfg.total_empties_hint, False
    data._train, held = puzzles.split(cfg.data, cfg.eval_data, cfg.stage, cfg.limit_train_rows, cfg.eval_rows)
    data.held_out = held_out.HeldOut(cells_of(puzzle, cfg, 0, 0) for puzzle in held[: cfg.eval_rows or None])
    rows = import_module("recipes.sft_lora_sudoku").usable(data, cfg)
    return [data._train[row] for row in rows], data.held_out


def on_gpu(world: World, index: int | None) -> World:
    import_module("recipes.sft_lora_sudoku").choose_gpu(index)
    return join()


def load_seminat(folder: str, world: World, cfg: Any) -> Any:
    cfg = copy.copy(cfg)
    cfg.model = folder
    return import_module("recipes.seminat_fsdp").load_export(cfg)


def export_seminat(engine: Engine, tokenizer: Any, folder: Path) -> None:
    convert = import_module("recipes.seminat_fsdp").save_new_parts
    export.export(engine.new, folder, loading.DTYPES[engine.cfg.export_dtype], True, convert, tokenizer)


def answer_prompts(cfg: Any, world: World, options: Options) -> None:
    given = {name: getattr(options, name) for name in ("max_new_tokens", "temperature", "top_p", "sample_batch")}
    import_module("recipes.seminat_fsdp").answer(replace(cfg, **given))


def reference(row: Any) -> str | None:
    return next(iter(references.accepted(Row("", row))), None)


HOMES = {
    "common.answers": [
        "data_tools.reading.answers",
        "data_tools.reading.references",
        "data_tools.reading.thoughts",
        "data_tools.rewards.checking",
    ],
    "common.attention": ["common.tree.attention", "common.tree.sdpa", "common.models.patches"],
    "common.card": ["common.run.card"],
    "common.chat": ["data_tools.reading.chat", "data_tools.reading.templates", "data_tools.reading.tokenizing"],
    "common.checkpoint": ["common.run.checkpoint", "common.run.store"],
    "common.curves": ["common.run.curves"],
    "common.decoding": ["common.sampling.decoders"],
    "common.engine": ["common.engine.engine", "common.engine.backend"],
    "common.examples": ["data_tools.reading.flags"],
    "common.experts": ["common.models.experts"],
    "common.export": ["common.run.export", "common.run.model_files"],
    "common.forward": ["common.models.parts"],
    "common.head": ["common.models.head"],
    "common.lean": ["common.models.fused"],
    "common.messages": ["common.errors", "common.console"],
    "common.models": [
        "common.models.loading",
        "common.models.source",
        "common.models.patches",
        "common.models.adapters",
    ],
    "common.probe": ["common.models.probe"],
    "common.prompts": ["data_tools.reading.prompts"],
    "common.rows": ["data_tools.reading.rows"],
    "common.run": ["common.run.folder"],
    "common.runlog": ["common.run.log"],
    "common.sampling": ["common.sampling.local", "common.sampling.options", "common.sampling.requests"],
    "common.schedule": ["data_tools.reading.held_out"],
    "common.shapes": ["data_tools.reading.shapes", "data_tools.reading.messages", "data_tools.reading.cells"],
    "common.sources": ["data_tools.reading.sources"],
    "common.torch_engines": [],
    "common.tree": ["common.example", "common.tree.layout", "common.tree.batch", "common.tree.packing"],
    "common.vocab": ["common.models.vocab"],
    "common.zero_engine": [],
    "data_tools.documents": ["data_tools.reading.documents"],
    "data_tools.inference": ["data_tools.shared.inference"],
    "data_tools.packed": ["data_tools.reading.packed"],
    "data_tools.pairs": ["data_tools.reading.pairs"],
    "data_tools.rewards": ["data_tools.rewards.functions"],
    "data_tools.sudoku": ["data_tools.reading.puzzles", "data_tools.rewards.sudoku"],
    "data_tools.sudoku_rules": ["data_tools.reading.sudoku_rules"],
    "data_tools.table": ["data_tools.shared.table"],
}
SPELLINGS: dict[str, dict[str, object]] = {
    "common.answers": {"reference": reference},
    "common.attention": {"NAME": patches.TREE_ATTENTION, "interface": patches.attention_forward}
    | {"TreeAttention": TreeAttention},
    "common.chat": {"Encoder": Encoder, "teach_stopping": teach_stopping},
    "common.checkpoint": {"save": save_checkpoint, "load": load_checkpoint},
    "common.cli": {"flag": flags.spelled, "at_least": at_least, "between": between},
    "common.decoding": {"TreeDecoder": TreeDecoder, "StockDecoder": StockDecoder},
    "common.engine": {"Engine": Engine, "start": start, "MOMENTS": MOMENTS},
    "common.examples": {"ChatData": ChatData, "Encoded": Encoded, "encoder_for": encoder_for},
    "common.experts": {"Tally": Tally},
    "common.export": {"export": export_model},
    "common.flags": {"FREE_ON_RESUME": frozenset(n for n, rule in flags.Flags.rules().items() if rule.may_change)},
    "common.forward": {"TreeLM": TreeLM, "Output": Output},
    "common.lean": {"use": use_lean},
    "common.models": {"trainable": trainable, "frozen": frozen},
    "common.probe": {"obstacle": obstacle},
    "common.prompts": {"split": split_prompts, "PromptFlags": SampledPromptFlags},
    "common.run": {"Run": Run, "Finished": Finished},
    "common.sampling": {"sample_on_ranks": sample_on_ranks, "draw": draw, "survivors": TreeDecoder.survivors},
    "common.torch_engines": {"DDPEngine": DDPEngine, "FSDPEngine": FSDPEngine},
    "common.tree": {"Example": Example},
    "common.zero_engine": {"ZeroEngine": ZeroEngine},
    "data_tools.generate": {"OPEN": thoughts.THINK.opener, "CLOSE": thoughts.THINK.closer},
    "data_tools.rewards": {"Rewards": Rewards, "Scores": Scores},
    "data_tools.sudoku": {"score": sudoku.score_cell},
    "recipes.cpt_packed": {"Corpus": Corpus, "Place": corpus.Address, "stretch_context": stretch_context},
    "recipes.dpo": {"FIGURES": FIGURES, "pair_of": pair_of, "pair_figures": pair_figures}
    | {"reference_logp": reference_logp},
    "recipes.grpo": {"adapter_off": patches.adapter_off, "thresholds_of": thresholds_of},
    "recipes.seminat_fsdp": {"load": load_seminat, "export": export_seminat, "answer_prompts": answer_prompts}
    | {"SHAPE_FILE": chunks.SHAPE_FILE, "FORMAT": chunks.FORMAT, "Chunk": chunks.Chunk},
    "recipes.sft_lora_sudoku": {"cells_of": cells_of, "read_puzzles": read_puzzles, "on_gpu": on_gpu},
}
_ORIGINALS: dict[tuple[str, str], object] = {}


def _namespaces(module: str) -> list[dict[str, Any]]:
    return [SPELLINGS.get(module, {}), *(vars(import_module(home)) for home in HOMES.get(module, ()))]


def attribute(module: str, name: str) -> object:
    for namespace in _namespaces(module):
        if name in namespace:
            return namespace[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Moved(ModuleType):
    """Reads a name where it is now, and sets it there too, as in `head.CPU_CHUNK = 2**20`."""

    def __getattr__(self, name: str) -> object:
        if name == "__all__":
            return [name for namespace in _namespaces(self.__name__) for name in namespace if name[0] != "_"]
        if name.startswith("__") or "__getattr__" in vars(self):
            return super().__getattribute__(name)
        return attribute(self.__name__, name)

    def __setattr__(self, name: str, value: object) -> None:
        is_own = name.startswith("__") or isinstance(value, ModuleType)
        homes = [] if is_own else [namespace for namespace in _namespaces(self.__name__) if name in namespace]
        if homes:
            _ORIGINALS.setdefault((self.__name__, name), homes[0][name])
        for namespace in homes or [vars(self)]:
            namespace[name] = value

    def __delattr__(self, name: str) -> None:
        """This is how a mock undoes its change."""
        if (self.__name__, name) in _ORIGINALS:
            setattr(self, name, _ORIGINALS[self.__name__, name])
        else:
            super().__delattr__(name)


class _Loader(Loader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Moved(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def spec(name: str) -> ModuleSpec | None:
    return ModuleSpec(name, _Loader()) if name in HOMES else None


for _package in ("common.engine", "common.models", "common.run", "common.sampling", "common.tree"):
    sys.modules[_package].__class__ = _Moved
