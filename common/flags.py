"""The flags that every recipe has. A recipe's Config adds its own and overrides defaults."""

from dataclasses import dataclass, field
from typing import Literal

from common.cli import at_least, between
from common.messages import require


@dataclass(kw_only=True)
class Flags:
    model: str
    """Hub name or folder. A LoRA adapter's folder continues that adapter."""
    data: list[str]
    """Training data: files, folders, globs or hub datasets."""
    out: str
    """The run's folder. Running the same command again resumes it."""
    eval_data: list[str] = field(default_factory=list)
    """Held-out data. Without it, part of --data is held out."""

    batch_size: int = 2
    """An update is batch-size x grad-accum x ranks examples."""
    grad_accum: int = 4
    global_batch: int = 0
    """Examples per update on any number of ranks. Overrides the two flags above."""
    micro_tokens: int = 4096
    """Most tokens per forward pass. Changes memory and speed, never the result."""
    epochs: float | None = None
    """Passes over the data; may be fractional. One, unless --max-steps is given."""
    max_steps: int = 0
    """Optimizer updates (0: no cap). With --epochs too, the lower holds."""

    lr: float = 2e-5
    """Peak learning rate."""
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "cosine"
    warmup_ratio: float = 0.03
    lr_start: float = 0.0
    """The rate that the warm-up climbs from."""
    lr_floor: float = 0.0
    """The rate that the decay heads for."""
    decay_ratio: float = 0.2
    """Share of the updates in which wsd decays."""
    weight_decay: float = 0.0
    """AdamW's decay. Never applied to norms and biases."""
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    max_grad_norm: float = 1.0
    """0: no clipping."""
    balance_coef: float = 0.001
    """Weight of the expert balance loss, for a mixture of experts."""
    seed: int = 0

    log_steps: int = 1
    """0 turns this, or either of the next two intervals, off."""
    eval_steps: int = 100
    save_steps: int = 500
    keep: int = 2
    """How many checkpoints stay."""

    engine: Literal["ddp", "fsdp", "zero1", "zero2", "zero3"] = "ddp"
    shard_within_node: bool = False
    """With fsdp, shard over each node's ranks and replicate across nodes, which spares a slow network."""
    offload: bool = False
    """Keep the optimizer in host memory (zero1-3; fsdp, where the weights go with it)."""
    offload_params: bool = False
    """Keep the weights and the optimizer in host memory (zero3, fsdp)."""
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Precision of the arithmetic; auto is fp32 on CPU and bf16 on GPU. Master weights are always fp32."""
    export_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """Precision of the exported weights."""
    gradient_checkpointing: bool = False
    compile: bool = False
    """Compile each layer with torch.compile."""

    lora_r: int = 0
    """LoRA rank; 0 trains all weights."""
    lora_alpha: float | None = None
    """Twice the rank by default."""
    lora_dropout: float = 0.0
    lora_targets: list[str] = field(default_factory=list)
    """Modules to adapt. By default every projection; in a mixture of experts, those of attention."""

    use_wandb: bool = False
    wandb_project: str = "onepan"
    wandb_entity: str | None = None
    wandb_run_name: str | None = None
    wandb_mode: Literal["online", "offline", "disabled"] | None = None
    trust_remote_code: bool = False
    """Let the model's repository run its own Python code."""
    cache_dir: str | None = None
    """Where models from the hub are kept."""

    def __post_init__(self) -> None:
        at_least(self, 1, "batch_size", "grad_accum", "micro_tokens", "keep")
        at_least(self, 0, "global_batch", "max_steps", "lr", "lr_start", "lr_floor", "weight_decay", "eps", "seed")
        at_least(self, 0, "max_grad_norm", "balance_coef", "log_steps", "eval_steps", "save_steps", "lora_r", "epochs")
        between(self, 0, 1, "warmup_ratio", "decay_ratio", "lora_dropout")
        require(self.data, "--data names no file")
        require(self.epochs != 0, "--epochs 0 would train nothing")
        require(all(0 <= beta < 1 for beta in self.betas), "--betas must be at least 0 and below 1")
        require(not self.shard_within_node or self.engine == "fsdp", "--shard-within-node needs --engine fsdp")
        require(not self.offload or self.engine != "ddp", "--offload needs --engine fsdp, zero1, zero2 or zero3")
        require(not self.offload_params or self.engine in ("fsdp", "zero3"), "--offload-params needs fsdp or zero3")


# A resumed run may change these. The data, model and batch are compared by content, not by how they were spelled.
FREE_ON_RESUME = frozenset(
    {"model", "data", "eval_data", "out", "batch_size", "grad_accum", "global_batch", "micro_tokens", "epochs"}
    | {"max_steps", "log_steps", "eval_steps", "save_steps", "keep", "engine", "offload", "offload_params", "dtype"}
    | {"export_dtype", "gradient_checkpointing", "compile", "use_wandb", "wandb_project", "wandb_entity"}
    | {"wandb_run_name", "wandb_mode", "trust_remote_code", "cache_dir", "shard_within_node"}
)
