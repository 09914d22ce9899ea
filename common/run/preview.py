"""--dry-run: what a run would do, and whether it would fit. It needs the model's config, and no weights."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from common.console import say
from common.flags import Flags, SamplerFlags, spelled
from common.models.model import check_flags, lora_of
from common.models.source import Source
from common.schedule import Plan
from common.world import join
from onepan.errors import require
from onepan.group import free_bytes
from onepan.model.head import CPU_CHUNK
from onepan.model.memory import Setup, Sizes, need
from onepan.weights.adapters import add_lora, token_ids
from onepan.weights.loading import freeze_towers, on_meta, towers_for
from onepan.weights.source import Lora

USABLE = 0.8  # of a GPU's memory; the rest is for its context, NCCL's buffers and fragmentation
GIB = 2**30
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
WITHOUT_OFFLOAD = REMEDIES[:-1]

Fits = Callable[[Setup], bool]


def _sizes(source: Source, lora: Lora | None, is_quantized: bool, train_tower: bool) -> Sizes:
    lm = on_meta(source, towers_for(source, lora))
    freeze_towers(lm, source, train_tower)
    if source.is_adapter:
        from peft import PeftConfig, get_peft_model

        config = PeftConfig.from_pretrained(str(source.folder))
        config.base_model_name_or_path, config.inference_mode = None, False
        config.trainable_token_indices, config.use_dora = None, False  # which are tiny, and need the weights' values
        lm = get_peft_model(lm, config, low_cpu_mem_usage=True).get_base_model()
    elif lora:
        lm = add_lora(lm, replace(lora, dora=False)).get_base_model()
    return Sizes.of(lm, is_quantized, source.processor)


def _remedy(setup: Setup, fits: Fits, remedies: Sequence[dict[str, Any]]) -> str | None:
    """Return the flags of the least harmful set of remedies with which the run fits."""
    for chosen in itertools.product([False, True], repeat=len(remedies)):
        changes = {name: value for one in itertools.compress(remedies, chosen[::-1]) for name, value in one.items()}
        if fits(setup._replace(**changes)):
            changes = {name: value for name, value in changes.items() if getattr(setup, name) != value}
            return " ".join(spelled(name) + ("" if value is True else f" {value}") for name, value in changes.items())
    return None


def _advice(setup: Setup, fits: Fits, smaller: dict[str, Fits], is_for_cpu: bool) -> list[str]:
    """List ways to fit. `smaller` maps flags that change the result to their `fits`, tried until one suffices."""
    remedies = WITHOUT_OFFLOAD if is_for_cpu else REMEDIES
    ways = [_remedy(setup, fits, remedies)]
    for change, then_fits in smaller.items():
        if (flags := _remedy(setup, then_fits, remedies)) is not None:
            ways.append(f"{change} {flags}".strip())
            if "--offload" not in flags:
                break
    splits = [n for n in (2, 4, 8) if setup.gpus % n == 0 and n > setup.context_parallel]
    more_devices = {"context_parallel": splits, "gpus": [setup.gpus * 2**n for n in range(1, 11)]}
    for name, counts in () if is_for_cpu else more_devices.items():  # ranks on a CPU share one host's memory
        for count in counts:
            if (flags := _remedy(setup._replace(**{name: count}), fits, WITHOUT_OFFLOAD)) is not None:
                ways += [f"{spelled(name)} {count} {flags}".strip()] * (flags != ways[0])  # or they would gain nothing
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
    """Print what the run would take, and fetch its models. `lengths` has each row's tokens.

    For each row, so many `samples` are drawn. The `frozen` models are only read. `longest` is the longest
    example, for a recipe whose rows give several.
    """
    check_flags(cfg)
    world, lengths = join(), np.asarray(lengths)
    gpus = cfg.gpus or world.size
    is_for_cpu = world.device.type == "cpu" and not (cfg.gpus or cfg.gpu_memory)
    split = cfg.context_parallel
    require(gpus % split == 0, f"--context-parallel {split} does not divide the number of ranks, {gpus}")
    lora, sampling = lora_of(cfg, source), cfg if isinstance(cfg, SamplerFlags) else SamplerFlags()
    if lora:
        token_ids(source, lora)  # refuses unknown tokens
    plan = plan.on(gpus)
    new_tokens = cfg.longest_sample() if samples else 0
    _say_size(plan, lengths, samples, new_tokens)
    longest = (longest or int(lengths.max())) + new_tokens
    share = -(-plan.batch * max(1, samples) // gpus) * (int(lengths.max()) + new_tokens)  # of an update, at most
    setup = Setup(
        engine=cfg.engine,
        gpus=gpus,
        b=4 if cfg.dtype == "fp32" or (cfg.dtype == "auto" and is_for_cpu) else 2,
        micro_tokens=min(cfg.micro_tokens, share),
        gradient_checkpointing=cfg.gradient_checkpointing,
        longest=longest,
        offload=cfg.offload,
        offload_params=cfg.offload_params,
        shard_within_node=cfg.shard_within_node,
        context_parallel=split,
        samples=0 if sampling.sampler_url else plan.batch * samples,
        sample_batch=sampling.sample_batch,
        sample_sharded=sampling.sample_sharded,
        cache_gib=sampling.cache_gib,
        sample_length=longest,
    )
    if is_for_cpu:
        setup, size = setup._replace(chunk=CPU_CHUNK), free_bytes(world.device) / GIB
    elif world.device.type == "cuda":
        size = cfg.gpu_memory or torch.cuda.get_device_properties(world.device).total_memory / GIB
    else:
        size = cfg.gpu_memory or 80
    is_trained = cfg.trains_model()
    sizes_with = partial(_sizes, source, is_quantized=bool(cfg.quantize), train_tower=cfg.train_tower)
    model = sizes_with(lora) if is_trained else Sizes.of(on_meta(source).requires_grad_(False))
    others = [Sizes.of(on_meta(other).requires_grad_(False), bool(cfg.quantize)) for other in frozen]

    def fits(sizes: Sizes) -> Fits:
        return lambda setup: sum(need(sizes, setup, others).values()) <= USABLE * size * GIB

    terms = need(model, setup, others)
    say(f"{model.trained + model.frozen:,} weights, of which {model.trained:,} are trained")
    say(f"a checkpoint takes about {12 * model.trained / GIB:,.1f} GiB of disk, and --keep {cfg.keep} of them stay")
    listed = ", ".join(f"{name} {count / GIB:.1f}" for name, count in terms.items())
    place = f"memory for each of {gpus} rank(s) on the CPU" if is_for_cpu else f"on each of {gpus} GPU(s)"
    say(f"{place} under {cfg.engine}: {sum(terms.values()) / GIB:.1f} GiB ({listed})")
    verdict = f"{size:.0f} GiB, of which {1 - USABLE:.0%} should stay free"
    if fits(model)(setup):
        say(f"that fits in {verdict}")
    else:
        add_lora_flag = "" if lora or source.is_adapter or not is_trained else "--lora-r 16"
        smaller = {add_lora_flag: fits(sizes_with(Lora(16)))} if add_lora_flag else {}
        if is_trained and not cfg.quantize and cfg.engine in ("ddp", "fsdp"):
            smaller[f"{add_lora_flag} --quantize nf4"] = fits(sizes_with(lora or Lora(16), is_quantized=True))
        ways = _advice(setup, fits(model), smaller, is_for_cpu)
        advice = "It would with one of these:" + "".join(f"\n  {way}" for way in ways)
        say(f"that does not fit in {verdict}. {advice if ways else 'Try shorter rows, or a smaller model.'}")
        if any("--offload" in way for way in ways):
            say(f"--offload takes {16 * model.trained / GIB:,.0f} GiB of host memory, over all nodes")
    for one in [source, *frozen] if not cfg.gpus else ():
        one.fetch()
