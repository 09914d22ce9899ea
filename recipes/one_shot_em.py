"""One-shot entropy minimisation (arXiv 2505.20282): make the model surer of its own samples, with no labels.

    loss = the mean, over the positions that produced the sampled tokens, of the entropy of softmax(logits / T)

--data has a `problem` column, or `prompt` as text or messages, and is usually one row. The best model comes early,
so each saved step leaves a loadable one in <out>/step-N; data_tools/evaluate.py compares them.

    torchrun --nproc-per-node 8 recipes/one_shot_em.py --model Qwen/Qwen2.5-Math-7B --data one.jsonl --out runs/em
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

from common import (
    Batch,
    Engine,
    Example,
    Metrics,
    Model,
    Plan,
    Run,
    Sampler,
    SamplerFlags,
    decay_groups,
    flag,
    join,
    launch,
    require,
    say,
)
from data_tools import Encoder, PromptData, PromptFlags, Rewards

Score = Callable[[Tensor, slice], Tensor]

HEADROOM = 0.7  # of the free memory; the rest is for fragmentation and the backward pass's own tensors


@dataclass(kw_only=True)
class Config(SamplerFlags, PromptFlags):
    model: str = ""
    """Hub name or folder; by default --model-name."""
    out: str = ""
    """By default checkpoints/<model-name>/<run-name>."""
    model_name: str = flag("", may_change=True)
    """Only a label, if --model is given."""
    run_name: str = flag("one_shot", may_change=True)
    """The last part of the default --out."""
    temperature: float = flag(0.5, above=0)
    """The T of the loss."""
    sample_temp: float = flag(0.5, at_least=0)
    """The temperature of the samples."""
    top_p: float = flag(0.95, above=0, at_most=1)
    """Draw from the likeliest tokens that together have this probability."""
    repetition_penalty: float = flag(1.15, above=0)
    """Above 1, tokens that have occurred become less likely."""
    max_new_tokens: int = 512
    micro_batch_size: int | Literal["auto"] | None = flag(None, at_least=1, may_change=True)
    """Full-length samples per forward pass, in place of --micro-tokens; auto measures how many fit."""
    eval_samples: int = flag(0, at_least=0, may_change=True)
    """Evaluate also on this many samples of each prompt, for avg@k and pass@k, and on its greedy answer."""
    batch_size: int = 0
    """With none of the three batch flags, an update has 64 samples."""
    grad_accum: int = 0
    max_steps: int = 0
    """Optimizer updates; 20 if --epochs is not given either."""
    save_steps: int = 5
    eval_steps: int = 5
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0

    def __post_init__(self) -> None:
        self.model = self.model or self.model_name
        require(self.model, "name a model with --model or --model-name")
        label = self.model_name or Path(self.model).name
        self.out = self.out or str(Path("checkpoints", label.lstrip("/"), self.run_name))
        self.global_batch = self.global_batch or (0 if self.batch_size or self.grad_accum else 64)
        self.batch_size, self.grad_accum = self.batch_size or 1, self.grad_accum or 1
        self.max_steps = self.max_steps or (20 if self.epochs is None else 0)
        super().__post_init__()


def entropy(logits: Tensor, _: slice, temperature: float) -> Tensor:
    logp = (logits / temperature).log_softmax(-1).clamp(min=-1e4)  # an impossible token must add 0, not 0 x infinity
    return -(logp.exp() * logp).sum(-1)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    if (group / "memory.max").exists() and (limit := (group / "memory.max").read_text().strip()).isdigit():
        free = min(free, int(limit) - int((group / "memory.current").read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pass_bytes(engine: Engine, prompt: int, length: int, count: int, score: Score, cfg: Config) -> int:
    """Measure the memory of a real pass over `count` samples, whose loss is multiplied by 0."""
    device = join().device
    examples = [Example.of([0] * prompt + [n + 1] * length, first_target=prompt) for n in range(count)]
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_leaf or not tensor.requires_grad:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach() if tensor.grad_fn else tensor

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    engine.model.train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = engine(Batch.of(examples, device), score=score, summed=True)
    engine.backward(out.score * 0)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    # A CPU keeps no count, so add up what autograd held. Checkpointing hides the one layer being recomputed.
    return sum(saved.values()) * (3 if cfg.gradient_checkpointing else 1)


def samples_that_fit(engine: Engine, prompt: int, length: int, most: int, score: Score, cfg: Config) -> int:
    """Estimate a size that fits all ranks. Trying sizes until one fails would kill a CPU run and hang sharded ranks."""
    world = join()
    if most == 1:
        return 1
    two = pass_bytes(engine, prompt, length, 2, score, cfg)
    one = pass_bytes(engine, prompt, length, 1, score, cfg)  # second, when the gradients exist already
    each = max(two - one, one * length / (prompt + length) / 2, 1)
    is_offloaded = (cfg.offload or cfg.offload_params) and world.device.type == "cuda"
    moments = 0.0  # Adam's, which the first update makes
    if not engine.updates and not is_offloaded:
        shards = 1 if cfg.engine == "ddp" else world.size
        moments = 8 * sum(engine.shapes[name].numel() for name in engine.trained) / shards
    room = HEADROOM * (free_bytes(world.device) - moments) - one
    return min(world.gather(max(1, min(most, 1 + int(room / each)))))


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, sampler: Sampler, problems: Sequence, columns: list[str], cfg: Config) -> dict[str, float]:
    prompts = [problem.ids.tolist() for problem in problems]
    samples = sampler.sample(prompts, keys=[(cfg.seed, 0, n) for n in range(len(prompts))])
    examples = [Example.of(prompt + s.ids, first_target=len(prompt)) for prompt, s in zip(prompts, samples)]
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        metrics.add(loss=engine(batch, score=partial(entropy, temperature=cfg.temperature)).score)
    found = metrics.pop(per=sum(example.n_targets for example in examples)) | sampler.metrics(samples)
    if all(problem.answer for problem in problems):  # for the log only: training never sees an answer
        check = partial(Rewards(["math"], [], columns, sampler.tokenizer), problems)
        scores = check(samples).metrics
        found |= {
            "accuracy": scores["reward"],
            "parse_rate": scores["parse_rate"],
            "grading_timeouts": scores["grading_timeouts"],
        }
        if k := cfg.eval_samples:
            keys = [(cfg.seed, 0, n, j) for n in range(len(prompts)) for j in range(k)]
            drawn = sampler.sample([prompt for prompt in prompts for _ in range(k)], keys)
            is_right = np.array([check(drawn[j::k]).total for j in range(k)])  # [k, problems]
            found[f"avg@{k}"] = float(np.nanmean(is_right))
            found[f"pass@{k}"] = float((is_right == 1).any(0).mean())
            found["greedy_accuracy"] = check(sampler.sample(prompts, greedy=True)).metrics["reward"]
    return found


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source = encoder.source
    data = PromptData(cfg, encoder)
    is_checkable = data.held_out and all(problem.answer for problem in data.held_out)
    require(is_checkable or not cfg.eval_samples, "--eval-samples needs held-out prompts that all have an answer")
    plan = Plan(cfg, join().size, data.sizes, fill=True)
    run = Run.open("one_shot_em", cfg, source, data, plan, samples=1)
    engine = Engine(Model.load(source, cfg), cfg, partial(make_optimizer, cfg=cfg))
    sampler = Sampler(
        engine,
        cfg,
        max_new_tokens=cfg.max_new_tokens,
        temperature=cfg.sample_temp,
        top_p=cfg.top_p,
        repetition_penalty=cfg.repetition_penalty,
    )
    score = partial(entropy, temperature=cfg.temperature)
    held_out_metrics = partial(
        data.held_out.by_source, partial(evaluate, engine, sampler, columns=data.columns, cfg=cfg)
    )
    metrics = Metrics()
    resumed = run.resume(engine)

    size = cfg.micro_batch_size
    longest = int(data.lengths.max())
    if size == "auto":
        length = min(cfg.max_new_tokens, (source.context or 2**30) - longest)
        fits = samples_that_fit(engine, longest, length, -(-plan.batch // join().size), score, cfg)
        size = run.state["micro_batch_size"] = min(fits, run.state.get("micro_batch_size", fits))
        say(f"--micro-batch-size auto: {size} samples at a time")
    if isinstance(size, int):
        engine.micro_tokens = size * cfg.max_new_tokens + longest * (1 if engine.tree else size)
    if not resumed:
        run.log_eval("initial_eval", held_out_metrics())

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            started = time.monotonic()
            problems = [data.train[row] for row in plan.rows(step)]
            prompts = [problem.ids.tolist() for problem in problems]
            samples = sampler.sample(prompts, keys=[(cfg.seed, step, n) for n in range(len(prompts))])
            sampled = time.monotonic()

            examples = [Example.of(prompt + s.ids, first_target=len(prompt)) for prompt, s in zip(prompts, samples)]
            n_targets = sum(example.n_targets for example in examples)
            for batch in engine.accumulate(examples):
                out = engine(batch, score=score, summed=True)
                loss = out.score / n_targets + out.router_loss
                engine.backward(loss)
                metrics.add(loss=loss)
            grad_norm = engine.step(plan.lr(step))

            seconds = {"sampling_sec": sampled - started, "update_sec": time.monotonic() - sampled}
            run.log(grad_norm=grad_norm, **metrics.pop(), **sampler.metrics(samples), **seconds)
            texts = [sample.text(source.tokenizer) for sample in samples]
            run.log_samples([{"prompt": problem.prompt, "completion": text} for problem, text in zip(problems, texts)])
            if run.eval_due():
                run.log_eval("eval", held_out_metrics())
            if cfg.save_steps and step % cfg.save_steps == 0:
                run.export(engine, f"step-{step}")
                run.link(f"step_{step}", f"step-{step}")  # the published script's names, here and below
            if run.save_due():
                run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.link("final")
    run.finish()


# The published script's flags.
ALIASES = {
    "model_path": "model",
    "train_data": "data",
    "save_root": "out",
    "effective_batch": "global_batch",
    "learning_rate": "lr",
    "wandb_name": "wandb_run_name",
}

if __name__ == "__main__":
    launch(main, Config, ALIASES)
