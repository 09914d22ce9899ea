"""--dry-run: what a run would do, and whether it would fit. It needs the model's config, and no weights."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from common.console import say
from common.errors import require
from common.flags import Flags, ModelFlags, RunFlags, spelled
from common.models import loading
from common.models.source import Source
from common.run.memory import Setup, Sizes, need
from common.schedule import Plan
from common.world import join

USABLE = 0.8  # of a GPU's memory; the rest is for its context, NCCL's buffers and fragmentation
GIB = 2**30
_AS_GIVEN = (
    "gradient_checkpointing",
    "offload",
    "offload_params",
    "shard_within_node",
    "sample_batch",
    "sample_sharded",
)
# What spares memory and leaves the result as it is. A set of the earlier ones is preferred to any later one.
REMEDIES: list[dict[str, Any]] = [
    {"engine": "fsdp"},
    {"gradient_checkpointing": True},
    {"micro_tokens": 2048},
    {"sample_batch": 32},
    {"shard_within_node": False},
    {"sample_batch": 8},
    {"sample_sharded": True},
    {"engine": "fsdp", "offload": True},
]


def check_flags(cfg: RunFlags) -> None:
    """What would otherwise fail only after the weights have loaded."""
    is_adapted = getattr(cfg, "lora_r", 0) or Source(getattr(cfg, "model", "")).is_adapter
    require(is_adapted or not cfg.merge, "--merge needs --lora-r, or an adapter as --model")
    require(cfg.eval_steps or not (cfg.keep_best or cfg.patience > 0), "--keep-best and --patience need --eval-steps")


def _sizes(source: Source, cfg: Flags, lora_r: int) -> Sizes:
    lm = source.on_meta(torch.float32)
    if source.is_adapter:
        from peft import PeftConfig, get_peft_model

        config = PeftConfig.from_pretrained(source.name)
        config.base_model_name_or_path, config.inference_mode = None, False
        lm = get_peft_model(lm, config, low_cpu_mem_usage=True)
    elif lora_r:
        lm = loading.add_lora(lm, ModelFlags(lora_r=lora_r, lora_targets=cfg.lora_targets))
    return Sizes.of(lm)


def _remedy(setup: Setup, fits: Callable[[Setup], bool], remedies: Sequence[dict[str, Any]]) -> str | None:
    """The flags of the least harmful set of remedies with which it fits."""
    for chosen in itertools.product([False, True], repeat=len(remedies)):
        changes = {name: value for one in itertools.compress(remedies, chosen[::-1]) for name, value in one.items()}
        if fits(setup._replace(**changes)):
            changes = {name: value for name, value in changes.items() if getattr(setup, name) != value}
            return " ".join(spelled(name) + ("" if value is True else f" {value}") for name, value in changes.items())
    return None


def _advice(setup: Setup, fits: Callable[[Setup], bool], fits_with_lora: Callable[[Setup], bool] | None) -> list[str]:
    ways = [_remedy(setup, fits, REMEDIES)]
    if fits_with_lora and (flags := _remedy(setup, fits_with_lora, REMEDIES)) is not None:
        ways.append(f"--lora-r 16 {flags}".strip())
    for gpus in (setup.gpus * 2**n for n in range(1, 11)):
        if (flags := _remedy(setup._replace(gpus=gpus), fits, REMEDIES[:-1])) is not None:
            ways += [f"--gpus {gpus} {flags}".strip()] * (flags != ways[0])  # or they would gain nothing
            break
    return [way for way in ways if way]


def _say_size(plan: Plan, lengths: np.ndarray, samples: int, new_tokens: int) -> None:
    low, median, high, most = np.quantile(lengths, [0, 0.5, 0.95, 1], method="nearest")
    say(f"tokens in a row: {low:,} to {most:,}; median {median:,}, 95% at most {high:,}")
    tokens = plan.rows_seen * max(1, samples) * (lengths.mean() + new_tokens)
    passes = plan.rows_seen / plan.reuse / plan.epoch_rows
    bound = "at most about" if samples else "about"
    say(f"{plan.steps:,} updates of {plan.batch:,} rows: {passes:.3g} epochs, and {bound} {tokens:,.0f} tokens")


def preview(
    cfg: Flags,
    plan: Plan,
    source: Source,
    lengths: ArrayLike,
    samples: int = 0,
    frozen: Sequence[Source] = (),
    longest: int = 0,
) -> None:
    """`lengths`: each row's tokens. `samples`: how many are drawn for a row. `frozen`: models that are only read.

    `longest` is the longest example, for a recipe whose rows give several.
    """
    check_flags(cfg)
    world, lengths = join(), np.asarray(lengths)
    gpus = cfg.gpus or world.size
    plan = plan.on(gpus)
    new_tokens = getattr(cfg, "max_new_tokens", 0) if samples else 0
    _say_size(plan, lengths, samples, new_tokens)
    longest = (longest or int(lengths.max())) + new_tokens
    share = -(-plan.batch * max(1, samples) // gpus) * (int(lengths.max()) + new_tokens)  # of an update, at most
    setup = Setup(cfg.engine, gpus, 4 if cfg.dtype == "fp32" else 2, min(cfg.micro_tokens, share), longest=longest)
    setup = setup._replace(samples=plan.batch * samples, sample_length=longest)
    setup = setup._replace(**{name: getattr(cfg, name) for name in _AS_GIVEN if hasattr(cfg, name)})
    own = torch.cuda.get_device_properties(world.device).total_memory / GIB if world.device.type == "cuda" else 80
    size = cfg.gpu_memory or own
    model = _sizes(source, cfg, cfg.lora_r)
    others = [Sizes.of(other.on_meta(torch.float32)) for other in frozen]

    def fits(sizes: Sizes) -> Callable[[Setup], bool]:
        return lambda setup: sum(need(sizes, setup, others).values()) <= USABLE * size * GIB

    terms = need(model, setup, others)
    say(f"{model.trained + model.frozen:,} weights, of which {model.trained:,} are trained")
    listed = ", ".join(f"{name} {count / GIB:.1f}" for name, count in terms.items())
    say(f"on each of {gpus} GPU(s) under {cfg.engine}: {sum(terms.values()) / GIB:.1f} GiB ({listed})")
    verdict = f"{size:.0f} GiB, of which {1 - USABLE:.0%} should stay free"
    if fits(model)(setup):
        say(f"that fits in {verdict}")
    else:
        ways = _advice(setup, fits(model), None if model.frozen else fits(_sizes(source, cfg, 16)))
        advice = "It would with one of these:" + "".join(f"\n  {way}" for way in ways)
        say(f"that does not fit in {verdict}. {advice if ways else 'Try shorter rows, or a smaller model.'}")
        if any("--offload" in way for way in ways):
            say(f"--offload takes {16 * model.trained / GIB:,.0f} GiB of host memory, over all nodes")
    for one in [source, *frozen] if not cfg.gpus else ():
        one.fetch()
