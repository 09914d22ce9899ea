"""How a flag is declared, and the flags that every recipe has, grouped by the part of common/ that reads them."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, Field, asdict, dataclass, field, fields
from typing import Any, Literal, NamedTuple, TypeVar, cast

from tyro.conf import Suppress

from onepan.errors import require, require_within

T = TypeVar("T")
Given = dict[str, list[str]]  # each flag's name, and the words that follow it; "" has the positional ones

_LIBRARY_ARGUMENT = re.compile(
    r"`((?:lora|sampler?|top)_\w+|trust_remote_code|gradient_checkpointing|quantize|context_parallel|yarn_factor"
    r"|train_tower|max_image_size"
    r"|lr|max_new_tokens|temperature|repetition_penalty|stop_strings|cache_gib)`"
)


def spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(message: str) -> str:
    """Spell as flags the arguments that a message from onepan/ names."""
    return _LIBRARY_ARGUMENT.sub(lambda match: spelled(match[1]), message)


def as_words(value: object) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value]))


class Rule(NamedTuple):
    bounds: tuple[float | None, float | None, float | None]
    may_change: bool
    shapes_export: bool


def flag(
    default: T = MISSING,  # type: ignore[assignment]
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    may_change: bool = False,
    shapes_export: bool = False,
) -> T:
    """Declare a field of a Config, with its bounds. A resume refuses another value for it, unless `may_change`.

    A flag with `shapes_export=True` may change too, and a finished run then exports its model again.
    """
    metadata = {"rule": Rule((at_least, above, at_most), may_change or shapes_export, shapes_export)}
    if isinstance(default, list):
        return cast(T, field(default_factory=default.copy, metadata=metadata))
    return field(default=default, metadata=metadata)


def flag_fields(config: Any) -> list[Field[Any]]:
    """List the fields of a Config, or of its class, that are flags."""
    return [one for one in fields(config) if one.name != "command_line"]


def settings_of(cfg: Any) -> dict[str, Any]:
    """Return the flags' values as JSON values."""
    values = asdict(cfg)
    return dict(json.loads(json.dumps({one.name: values[one.name] for one in flag_fields(cfg)}, default=str)))


def defaults_of(config: type) -> dict[str, Any]:
    """Return the flags' defaults as JSON values. A required flag has none."""
    found = {f.name: f.default if f.default_factory is MISSING else f.default_factory() for f in flag_fields(config)}
    return dict(json.loads(json.dumps({name: x for name, x in found.items() if x is not MISSING}, default=str)))


class CommandLine(NamedTuple):
    """What a Config was parsed from, without credentials."""

    words: tuple[str, ...] = ()  # the program and its arguments
    settings: dict[str, Any] | None = None  # the parsed values, before the recipe changed any

    def quoted(self) -> str:
        """Write the command for a shell."""
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        each = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        nodes = ["--nnodes", str(ranks // each)] * (ranks > each)
        launcher = ["torchrun", *nodes, "--nproc-per-node", str(each)] if ranks > 1 else ["python"]
        return shlex.join([*launcher, *self.words])


@dataclass(kw_only=True)
class Bounded:
    """Flags that check their bounds. A field that a subclass only gives another default keeps its rule."""

    command_line: Suppress[CommandLine] = field(default=CommandLine(), repr=False, compare=False)
    picture_processor = cast(Any, None)  # no flag: the data's first picture sets it, for the models that load later

    def shards_weights(self) -> bool:
        """Say whether a rank holds only part of a model's weights."""
        return False

    def memory_advice(self) -> list[str]:
        """List what the user can change when memory runs out."""
        return []

    @classmethod
    def rules(cls) -> dict[str, Rule]:
        bases = [base for base in reversed(cls.__mro__) if issubclass(base, Bounded)]
        return {f.name: f.metadata["rule"] for base in bases for f in fields(base) if "rule" in f.metadata}

    def __post_init__(self) -> None:
        for name, rule in self.rules().items():
            if isinstance(value := getattr(self, name), int | float):  # and not None, or a word such as auto
                require_within(spelled(name), value, *rule.bounds)


@dataclass(kw_only=True)
class SourceFlags(Bounded):
    """Loading the model."""

    model: str = flag(may_change=True)  # a resume compares the content instead
    """The model to train: a hub name or a folder. A LoRA adapter's folder continues that adapter."""
    trust_remote_code: bool = flag(False, may_change=True)
    """Let the model's repository run its own Python code."""
    cache_dir: str | None = flag(None, may_change=True)
    """Where models from the hub, and encoded data, are kept."""


@dataclass(kw_only=True)
class PlanFlags(Bounded):
    """Batch size, length and learning rate."""

    batch_size: int = flag(2, at_least=1, may_change=True)  # a resume compares the size of an update instead
    """An update is batch-size x grad-accum x ranks examples."""
    grad_accum: int = flag(4, at_least=1, may_change=True)
    """Gradient accumulation steps; see --batch-size."""
    global_batch: int = flag(0, at_least=0, may_change=True)
    """Examples per update on any number of ranks. Overrides the two flags above."""
    epochs: float | None = flag(None, above=0, may_change=True)
    """Passes over the data; may be fractional. One, unless --max-steps is given."""
    max_steps: int = flag(0, at_least=0, may_change=True)
    """Optimizer updates (0: no cap). With --epochs too, the lower holds."""
    lr: float = flag(2e-5, at_least=0)
    """Peak learning rate. If you add an adapter and give no --lr, the default is multiplied by ten."""
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    """How the learning rate falls after the warm-up; wsd stays flat until --decay-ratio is left."""
    warmup_ratio: float = flag(0.03, at_least=0, at_most=1)
    """Share of the updates in which the learning rate climbs to --lr."""
    lr_start: float = flag(0.0, at_least=0)
    """The rate that the warm-up climbs from."""
    lr_floor: float = flag(0.0, at_least=0)
    """The rate that the decay heads for."""
    decay_ratio: float = flag(0.2, at_least=0, at_most=1)
    """Share of the updates in which wsd decays."""
    seed: int = flag(0, at_least=0)
    """Seeds the order of rows, new weights, dropout and sampling."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lr_floor <= self.lr, f"--lr-floor {self.lr_floor} is above the peak learning rate, {self.lr}")


@dataclass(kw_only=True)
class ModelFlags(Bounded):
    """Precision and LoRA."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", may_change=True)
    """Precision of the arithmetic; auto is fp32 on CPU and bf16 on GPU. Master weights are always fp32."""
    gradient_checkpointing: bool = flag(False, may_change=True)
    """Save memory by running each layer's forward pass twice."""
    disable: list[Literal["tree", "head", "fused", "decoder", "varlen", "graphs"]] = flag([], may_change=True)
    """Do without the prefix tree, chunked head, fused layers, fast decoder, varlen attention or decoding graphs."""
    lora_r: int = flag(0, at_least=0)
    """LoRA rank; 0 trains all weights."""
    lora_alpha: float | None = flag(None, at_least=0)
    """LoRA's alpha; twice the rank by default."""
    lora_dropout: float = flag(0.0, at_least=0, at_most=1)
    """Dropout on the adapter's input."""
    lora_targets: list[str] = flag([])
    """Modules to adapt. By default every projection; in a mixture of experts, those of attention."""
    lora_modules_to_save: list[str] = flag([])
    """Modules to train whole beside the adapter, such as lm_head or norm."""
    lora_tokens: list[str] = flag([])
    """Tokens whose embedding rows a new adapter trains too, beside any added tokens and an untrained end token."""
    dora: bool = False
    """Also train the magnitude of each adapted weight's rows (DoRA)."""
    rslora: bool = False
    """Scale the adapter by alpha / sqrt(rank), not alpha / rank (rsLoRA)."""
    quantize: Literal["nf4"] | None = None
    """Hold frozen linear layers in 4 bits: the base under LoRA, a teacher or a reference. Needs bitsandbytes."""
    train_tower: bool = False
    """With images, train the vision tower and its projection too. Under LoRA they are adapted."""
    seed: int = 0

    def has_frozen_model(self) -> bool:
        """Say whether the recipe loads a teacher or a reference."""
        return False


@dataclass(kw_only=True)
class EngineFlags(Bounded):
    """Distributed training and memory."""

    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = flag("ddp", may_change=True)
    """ddp keeps the whole model on each rank; fsdp (FSDP2) and zero1-3 (DeepSpeed) shard it or its optimizer."""
    shard_within_node: bool = flag(False, may_change=True)
    """With fsdp, shard over each node's ranks and replicate across nodes, which spares a slow network."""
    offload: bool = flag(False, may_change=True)
    """Keep the optimizer in host memory (zero1-3; fsdp, where the weights go with it)."""
    offload_params: bool = flag(False, may_change=True)
    """Keep the weights and the optimizer in host memory (zero3, fsdp)."""
    micro_tokens: int = flag(4096, at_least=1, may_change=True)
    """Most tokens per forward pass. Changes memory and speed, never the result."""
    context_parallel: int = flag(1, at_least=1, may_change=True)
    """Split each micro-batch over this many ranks, for long examples. It may then have as many times --micro-tokens."""
    max_grad_norm: float = flag(1.0, at_least=0)
    """Clip the gradient to this norm (0: no clipping)."""
    balance_coef: float = flag(0.001, at_least=0)
    """Weight of the expert balance loss, for a mixture of experts."""
    compile: bool = flag(False, may_change=True)
    """Compile each layer with torch.compile."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    lr: float = 2e-5
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.shard_within_node or self.engine == "fsdp", "--shard-within-node needs --engine fsdp")
        require(not self.offload or self.engine != "ddp", "--offload needs --engine fsdp, zero1, zero2 or zero3")
        require(not self.offload_params or self.engine in ("fsdp", "zero3"), "--offload-params needs fsdp or zero3")

    def shards_weights(self) -> bool:
        return self.engine in ("fsdp", "zero3")

    def memory_advice(self) -> list[str]:
        ways = ["lower --micro-tokens", "add --gradient-checkpointing", "shard with --engine fsdp or zero3"]
        return [*super().memory_advice(), *ways, "add --offload", "use --lora-r"]


@dataclass(kw_only=True)
class SamplerFlags(Bounded):
    """The sampler and vLLM."""

    stop_strings: list[str] = flag([])
    """End a sample with the token that completes one of these."""
    sample_batch: int = flag(128, at_least=1, may_change=True)
    """Samples decoded together on a rank, or asked of a server at once. Changes memory and speed, never the samples."""
    cache_gib: float | None = flag(None, above=0, may_change=True)
    """The most that a rank's KV cache takes, by default 70% of the free memory. Samples that do not fit wait."""
    sample_sharded: bool = flag(False, may_change=True)
    """Leave the weights spread over the ranks (fsdp, zero3): slower, for a model too large for one device."""
    sampler_url: list[str] = flag([], may_change=True)
    """Sample on these vLLM servers, such as http://localhost:8000, and not in this process."""
    sampler_folder: str | None = flag(None, may_change=True)
    """Where the servers find the weights, under the same path as the ranks. By default in --out."""
    sampler_timeout: float = flag(900.0, above=0, may_change=True)
    """Seconds without an answer after which a server is asked again, and without a server after which the run ends."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for url in self.sampler_url:
            require(url.startswith(("http://", "https://")), f"--sampler-url {url} must start with http:// or https://")

    def memory_advice(self) -> list[str]:
        return ["lower --sample-batch or --cache-gib or --max-new-tokens", *super().memory_advice()]


@dataclass(kw_only=True)
class RunFlags(Bounded):
    """Logs, checkpoints and export."""

    out: str = flag(may_change=True)
    """The run's folder. Running the same command again resumes it."""
    allow_change: list[str] = flag([], may_change=True)
    """Resume although these have changed, such as data, model or lr. The change is logged."""
    overwrite: bool = flag(False, may_change=True)
    """Delete the run in --out and start afresh. If this same command was interrupted, it resumes instead."""
    log_steps: int = flag(1, at_least=0, may_change=True)
    """Log every this many updates (0: never)."""
    eval_steps: int = flag(100, at_least=0, may_change=True)
    """Evaluate every this many updates (0: only at the start and the end)."""
    save_steps: int = flag(500, at_least=0, may_change=True)
    """Save a checkpoint every this many updates (0: only by --save-minutes, and at the end)."""
    save_minutes: float = flag(30.0, at_least=0, may_change=True)
    """Also save when this long has passed since the last save (0: never)."""
    keep: int = flag(2, at_least=1, may_change=True)
    """How many checkpoints stay."""
    keep_best: str = flag("", shapes_export=True)
    """Export the step at which this held-out metric is best, and keep it as <out>/best. min: or max: may precede it."""
    patience: int = flag(0, may_change=True)
    """End the run after this many evaluations without a better --keep-best, by default loss (0: never)."""
    merge: bool = flag(False, shapes_export=True)
    """With LoRA, also write the model with the adapter folded in, to <out>/merged."""
    export_dtype: Literal["auto", "fp32", "bf16", "fp16"] = flag("auto", shapes_export=True)
    """Precision of the exported weights; auto is bf16 if the run or its starting model is, and otherwise fp32."""
    rank_timeout: float = flag(5.0, above=0, may_change=True)
    """Minutes after which a rank that gives no sign of life ends the run."""
    use_wandb: bool = flag(False, may_change=True)
    """Also log to Weights & Biases."""
    wandb_project: str = flag("onepan", may_change=True)
    """The W&B project."""
    wandb_entity: str | None = flag(None, may_change=True)
    """The W&B user or team."""
    wandb_run_name: str | None = flag(None, may_change=True)
    """The W&B run's name; that of --out by default."""
    wandb_mode: Literal["online", "offline", "disabled"] | None = flag(None, may_change=True)
    """offline needs no account."""


@dataclass(kw_only=True)
class Flags(RunFlags, ModelFlags, EngineFlags, PlanFlags, SourceFlags):
    """Held-out data, the optimizer and the dry run. A recipe's Config adds to these flags, and overrides defaults."""

    data: list[str] = flag(may_change=True)  # a resume compares the content instead
    """Training data: files, folders, globs or hub datasets."""
    eval_data: list[str] = flag([], may_change=True)
    """Held-out data; several sources are also evaluated one by one. Without it, part of --data is held out."""
    weight_decay: float = flag(0.0, at_least=0)
    """AdamW's weight decay, which is never applied to norms and biases."""
    betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's betas."""
    eps: float = flag(1e-8, at_least=0)
    """AdamW's epsilon."""
    dry_run: bool = False
    """Check and encode the data, say what the run would take, fetch the model, and stop."""
    gpus: int = flag(0, at_least=0, may_change=True)
    """For --dry-run: plan for this many GPUs, and download nothing. By default, for the ranks that run it."""
    gpu_memory: float = flag(0.0, at_least=0, may_change=True)
    """For --dry-run: each GPU's memory in GiB. By default that of this machine's, or 80."""

    def trains_model(self) -> bool:
        """Say whether the recipe trains --model or its adapter, and not only a module of its own."""
        return True

    def longest_sample(self) -> int:
        """Return the most new tokens that a sample may have, for --dry-run."""
        return 0

    def source_weights(self) -> Sequence[float]:
        """Return each --data source's share of the rows. Without any, the shares are in proportion to size."""
        return ()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data, "--data names no file")
        require(all(0 <= beta < 1 for beta in self.betas), "--betas must be at least 0 and below 1")
