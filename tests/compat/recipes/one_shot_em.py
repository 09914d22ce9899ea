"""One-shot entropy minimisation (arXiv 2505.20282): make the model surer of its own samples, with no labels.

    loss = the mean, over the positions that produced the sampled tokens, of the entropy of softmax(logits / T)

--data has a `problem` column, or `prompt` as text or messages, and is usually one row. The best model comes early,
so each saved step leaves a loadable one in <out>/step-N; data_tools/evaluate.py compares them.

    torchrun --nproc-per-node 8 recipes/one_shot_em.py --model Qwen/Qwen2.5-Math-7B --data one.jsonl --out runs/em
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor

from common import answers, chat, cli, experts, head, models, prompts, sampling
from common import engine as engines
from common.export import export
from common.messages import require, say
from common.run import Run
from common.schedule import Plan, due
from common.tree import Batch, Example, branch
from common.world import join

ALIASES = {
    "model_path": "model",
    "train_data": "data",
    "save_root": "out",
    "effective_batch": "global_batch",
    "learning_rate": "lr",
    "wandb_name": "wandb_run_name",
}
HEADROOM = 0.7  # of the free memory; the rest is for fragmentation and the backward pass's own tensors


@dataclass(kw_only=True)
class Config(prompts.PromptFlags):
    model: str = ""
    """Hub name or folder; by default --model-name."""
    out: str = ""
    """By default checkpoints/<model-name>/<run-name>."""
    model_name: str = ""
    """Only a label, if --model is given."""
    run_name: str = "one_shot"
    temperature: float = 0.5
    """The T of the loss."""
    sample_temp: float = 0.5
    top_p: float = 0.95
    repetition_penalty: float = 1.15
    max_new_tokens: int = 512
    micro_batch_size: int | Literal["auto"] | None = None
    """Full-length samples per forward pass, in place of --micro-tokens; auto measures how many fit."""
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
        self.out = self.out or str(
            Path("checkpoints", (self.model_name or Path(self.model).name).lstrip("/"), self.run_name)
        )
        self.global_batch = self.global_batch or (0 if self.batch_size or self.grad_accum else 64)
        self.batch_size, self.grad_accum = self.batch_size or 1, self.grad_accum or 1
        self.max_steps = self.max_steps or (20 if self.epochs is None else 0)
        super().__post_init__()
        require(self.temperature > 0, "--temperature must be above 0")
        cli.at_least(self, 0, "sample_temp")
        if self.micro_batch_size != "auto":
            cli.at_least(self, 1, "micro_batch_size")


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    free, group = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    if (group / "memory.max").exists() and (limit := (group / "memory.max").read_text().strip()).isdigit():
        free = min(free, int(limit) - int((group / "memory.current").read_text()))
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def pass_bytes(engine: engines.Engine, prompt: int, length: int, count: int, score: head.Score) -> int:
    """The memory of a real pass over `count` samples, whose loss weighs nothing."""
    device = engine.world.device
    examples = [Example([branch([0] * prompt + [n + 1] * length, prompt)]) for n in range(count)]
    saved: dict[int, int] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_leaf or not tensor.requires_grad:
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach() if tensor.grad_fn else tensor

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    engine.model.train()
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        out = engine(Batch(examples, range(count), device), score=score, summed=True)
    engine.backward(out.score * 0)
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    # A CPU keeps no count, so add up what autograd held. Checkpointing hides the one layer being recomputed.
    return sum(saved.values()) * (3 if engine.cfg.gradient_checkpointing else 1)


def samples_that_fit(engine: engines.Engine, prompt: int, length: int, most: int, score: head.Score) -> int:
    """The same on every rank. Trying sizes until one fails is no option: that kills a CPU and hangs sharded ranks."""
    world, cfg = engine.world, engine.cfg
    if most == 1:
        return 1
    two = pass_bytes(engine, prompt, length, 2, score)
    one = pass_bytes(engine, prompt, length, 1, score)  # second, when the gradients exist already
    each = max(two - one, one * length / (prompt + length) / 2, 1)
    to_come = not engine.updates and not ((cfg.offload or cfg.offload_params) and world.device.type == "cuda")
    moments = (
        8 * sum(engine.shapes[name].numel() for name in engine.trained) / (1 if cfg.engine == "ddp" else world.size)
    )
    room = HEADROOM * (free_bytes(world.device) - moments * to_come) - one
    return min(world.gather(max(1, min(most, 1 + int(room / each)))))


def main(cfg: Config) -> None:
    world = join()
    source = models.Source.of(cfg)
    chat.set_template(source, cfg.chat_template)
    encoder = chat.Encoder(source.tokenizer, source.context)
    train, held_out = world.on_main(lambda: prompts.split(cfg, encoder, source.context))
    shared = {name: getattr(cfg, name) for name in ("max_new_tokens", "top_p", "repetition_penalty", "sample_batch")}
    options = sampling.Options(stop=(), temperature=cfg.sample_temp, **shared)
    plan = Plan(cfg, world.size, [len(train)], fill=True)
    inputs = {
        "model": source.fingerprint(),
        "data": prompts.fingerprint(train),
        "eval_data": prompts.fingerprint(held_out),
    }
    free = ["micro_batch_size", "sample_batch", "sample_sharded", "model_name", "run_name"]
    run = Run("one_shot_em", cfg, world, plan, inputs, free)
    model = models.trainable(source, cfg, world)
    options = replace(options, stop=chat.teach_stopping(model, encoder, world))
    engine = engines.start(model, cfg, world)

    def entropy(logits: Tensor, _: slice) -> Tensor:
        return head.entropy(logits / cfg.temperature)

    def sample(problems: Sequence[prompts.Problem], step: int) -> tuple[list[sampling.Sample], list[Example]]:
        ids = [problem.ids.tolist() for problem in problems]
        keys = [(cfg.seed, step, n) for n in range(len(ids))]
        samples = sampling.sample_on_ranks(engine, ids, options, keys, cfg.sample_sharded)
        return samples, [Example([branch(prompt + s.ids, len(prompt))]) for prompt, s in zip(ids, samples)]

    def describe(samples: Sequence[sampling.Sample]) -> dict[str, float]:
        return {
            "length": float(np.mean([len(s.ids) for s in samples])),
            "cut_off": float(np.mean([not s.finished for s in samples])),
        }

    def evaluate() -> dict[str, float]:
        if not held_out:
            return {}
        samples, examples = sample(held_out, step=0)
        nats = sum(engine(batch, score=entropy).score.double().sum() for batch in engine.evaluate(examples))
        figures = {"loss": world.sum(nats)[0] / sum(e.n_targets for e in examples), **describe(samples)}
        if all(problem.answer for problem in held_out):  # for the log only: training never sees an answer
            texts = [(s.text(source.tokenizer), str(p.answer)) for s, p in zip(samples, held_out)]
            marks = world.on_main(lambda: [(answers.is_right(t, a), answers.is_parsable(t)) for t, a in texts])
            figures["accuracy"], figures["parse_rate"] = np.mean(marks, axis=0).tolist()
        return figures

    resumed = run.resume(engine)
    size, longest = cfg.micro_batch_size, max(len(problem.ids) for problem in train)
    if size == "auto":
        length = min(cfg.max_new_tokens, (source.context or 2**30) - longest)
        fits = samples_that_fit(engine, longest, length, -(-plan.batch // world.size), entropy)
        size = run.state["micro_batch_size"] = min(fits, run.state.get("micro_batch_size", fits))
        say(f"--micro-batch-size auto: {size} samples at a time")
    if isinstance(size, int):
        engine.micro_tokens = size * cfg.max_new_tokens + longest * (1 if model.tree else size)
    if not resumed:
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        started = time.monotonic()
        problems = [train[row] for row in plan.rows(step)]
        samples, examples = sample(problems, step)
        sampled = time.monotonic()
        n_targets = sum(example.n_targets for example in examples)
        routing = experts.Tally(cfg.balance_coef, len(examples))
        total = 0.0
        for batch in engine.accumulate(examples):
            out = engine(batch, score=entropy, summed=True)
            loss = out.score / n_targets + routing.loss(out)
            engine.backward(loss)
            total += loss.detach()
        grad_norm = engine.step(plan.lr(step))
        figures = describe(samples) | routing.figures(world)
        figures |= {"sampling_sec": sampled - started, "update_sec": time.monotonic() - sampled}
        run.log_train(
            loss=world.sum(total)[0], grad_norm=grad_norm, tokens=sum(e.n_tokens for e in examples), **figures
        )
        run.log_samples(
            [{"prompt": p.prompt, "completion": s.text(source.tokenizer)} for p, s in zip(problems, samples)]
        )
        if run.eval_due():
            run.log_eval("eval", evaluate())
        if due(step, cfg.save_steps):
            export(engine, source.tokenizer, f"{cfg.out}/step-{step}")
        run.end_step(engine)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config, ALIASES)
