"""GRPO (arXiv 2402.03300) and GSPO (arXiv 2507.18071): learning from rewards on groups of the model's own samples.

    A    = (R - the group's mean) / (the group's std + 1e-4)
    r    = p_new / p_old of a token (GRPO), or the geometric mean of that over the sample (GSPO)
    loss = -min(r A, clip(r, 1 - low, 1 + high) A) + beta (e^d - d - 1),   d = log p_ref - log p_new

Rows hold a prompt (text or messages), and whatever the rewards need: an `answer`, or columns of your own.

    torchrun --nproc-per-node 8 recipes/grpo.py --model Qwen/Qwen3-0.6B --data gsm8k.jsonl --reward math --out runs/rl
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common import chat, cli, experts, head, models, prompts, sampling
from common import engine as engines
from common.export import export
from common.messages import UserError, require, say
from common.run import Run
from common.schedule import Plan
from common.tree import Batch, Example, branch
from common.world import join, to_device
from data_tools.rewards import NEED_ANSWERS, Rewards


@dataclass(kw_only=True)
class Config(prompts.PromptFlags):
    reward: list[str] = field(default_factory=lambda: ["math"])
    """math, exact, format, or FILE.py:FUNCTION with TRL's signature; several are summed."""
    reward_weights: list[float] = field(default_factory=list)
    group_size: int = 8
    """Samples per prompt. The batch flags count prompts."""
    ratio: Literal["token", "sequence"] = "token"
    """token is GRPO, sequence is GSPO."""
    clip_low: float = 0.2
    clip_high: float = 0.2
    beta: float = 0.0
    """Weight of the KL to the starting model. At 0 there is no reference model."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """Per sample first; over all tokens (DAPO); or over --max-new-tokens, with no std (Dr. GRPO)."""
    updates_per_rollout: int = 1
    resample_tied: int = 0
    """Sample a group again, up to this many times, while its rewards are all equal."""
    mask_cut_off: bool = False
    """Leave samples that reach --max-new-tokens out of the loss."""
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    suppress_tokens: list[int] = field(default_factory=list)
    """Token ids that the policy may not use."""
    stop_at: list[str] = field(default_factory=list)
    """FIGURE=VALUE: end the run once an evaluation reaches all of these."""
    min_steps_before_stop: int = 0

    lr: float = 1e-6
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size >= 2, "--group-size must be at least 2: a sample is judged against its group")
        require(self.temperature > 0, "--temperature must be above 0, or a group's samples would all be the same")
        cli.at_least(self, 0, "clip_low", "clip_high", "beta", "resample_tied")
        cli.at_least(self, 1, "updates_per_rollout")


@dataclass
class Rollout:
    """The samples that the next updates train on. It goes into checkpoints, so a reused one resumes exactly."""

    prompts: list[list[int]]
    ids: list[list[int]]
    advantages: list[float]
    weights: list[float]  # of each of a sample's tokens in the loss
    sampled_logp: list[list[float]]
    figures: dict[str, float]
    old_logp: list[list[float]] = field(default_factory=list)  # from the first update's own forward
    reference_logp: list[list[float]] = field(default_factory=list)

    def examples(self) -> list[Example]:
        return [Example([branch(prompt + ids, len(prompt))]) for prompt, ids in zip(self.prompts, self.ids)]


def advantages_of(rewards: np.ndarray, scaled: bool) -> np.ndarray:
    """[groups, group size]. A sample that no reward applies to (NaN) takes no part, and gets 0."""
    advantages = np.zeros_like(rewards)
    for row, group in zip(advantages, rewards):
        scored = group[~np.isnan(group)]
        if len(set(scored)) > 1:  # the mean of equal floats need not equal them, and the std would blow that up
            row[~np.isnan(group)] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4 if scaled else 1)
    return advantages


def weights_of(lengths: np.ndarray, counted: np.ndarray, cfg: Config) -> np.ndarray:
    """The denominator of the loss, as a weight for each sample's tokens."""
    if cfg.average == "sequence":
        return counted / (lengths * len(lengths))
    return counted / (max(1, lengths @ counted) if cfg.average == "token" else len(lengths) * cfg.max_new_tokens)


def token_losses(
    logp: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, batch: Batch, cfg: Config
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, whether the clip bit, and the KL: all [targets]."""
    log_ratio = logp - old
    if cfg.ratio == "sequence":
        log_ratio = (batch.per_branch(log_ratio) / batch.lengths)[batch.owner]
    free, clipped = log_ratio.exp() * advantage, log_ratio.exp().clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantage
    kl = (reference - logp).exp() - (reference - logp) - 1
    return -torch.minimum(free, clipped) + cfg.beta * kl, clipped < free, kl


@contextmanager
def adapter_off(model: torch.nn.Module) -> Iterator[None]:
    """The base model alone. PEFT's own switch also flips requires_grad, which the engines do not expect."""
    layers: list[Any] = [module for module in model.modules() if isinstance(getattr(module, "scaling", None), dict)]
    scales = [layer.scaling for layer in layers]
    try:
        for layer in layers:
            layer.scaling = dict.fromkeys(layer.scaling, 0.0)
        yield
    finally:
        for layer, scale in zip(layers, scales):
            layer.scaling = scale


def thresholds_of(cfg: Config) -> dict[str, float]:
    try:
        return {name: float(value) for name, value in (rule.rsplit("=", 1) for rule in cfg.stop_at)}
    except ValueError:
        raise UserError("--stop-at takes FIGURE=VALUE, such as reward=0.9") from None


def main(cfg: Config) -> None:
    world = join()
    source = models.Source.of(cfg)
    chat.set_template(source, cfg.chat_template)
    encoder = chat.Encoder(source.tokenizer, source.context)
    train, held_out = world.on_main(lambda: prompts.split(cfg, encoder, source.context))
    if NEED_ANSWERS.intersection(cfg.reward):
        train, held_out = prompts.with_answers(train), prompts.with_answers(held_out)
    rewards, thresholds = Rewards(cfg.reward, cfg.reward_weights, train + held_out), thresholds_of(cfg)
    require(not thresholds or (held_out and cfg.eval_steps), "--stop-at needs held-out prompts and --eval-steps")
    require(all(0 <= n < source.vocab_size for n in cfg.suppress_tokens), "--suppress-tokens: no such token id")
    shared = {name: getattr(cfg, name) for name in ("max_new_tokens", "temperature", "top_k", "top_p", "sample_batch")}
    options = sampling.Options(stop=(), suppress=cfg.suppress_tokens, with_entropy=True, **shared)
    plan = Plan(cfg, world.size, [len(train)], reuse=cfg.updates_per_rollout)
    inputs = {"data": prompts.fingerprint(train), "eval_data": prompts.fingerprint(held_out)}
    inputs |= {"model": source.fingerprint(), "reward": " ".join(rewards.names)}  # a mended function may resume
    free = ["reward", "sample_batch", "sample_sharded", "stop_at", "min_steps_before_stop"]
    run = Run("grpo", cfg, world, plan, inputs, free)
    model = models.trainable(source, cfg, world, dropout=False)
    options = replace(options, stop=chat.teach_stopping(model, encoder, world))
    engine = engines.start(model, cfg, world)
    new_adapter = cfg.lora_r and not source.is_adapter  # then the starting model is this one, adapter off
    reference = (
        engines.start(models.frozen(source, world, cfg.dtype), cfg, world) if cfg.beta and not new_adapter else engine
    )

    def sample(problems: Sequence[prompts.Problem], how: sampling.Options, keys: Any = None) -> list[sampling.Sample]:
        return sampling.sample_on_ranks(engine, [p.ids.tolist() for p in problems], how, keys, cfg.sample_sharded)

    def logp_of(which: engines.Engine, batch: Batch) -> Any:
        return which(batch, score=lambda logits, at: head.log_prob(options.shaped(logits), batch.targets[at]))

    def by_sample(found: list[tuple[Batch, Tensor]]) -> list[list[float]]:
        """Each batch's values per target, as a list per sample from all ranks."""
        parts = (zip(batch.indices, values.cpu().split(batch.lengths.tolist())) for batch, values in found)
        return world.in_order({n: values.tolist() for part in parts for n, values in part})

    def by_token(batch: Batch, values: list[list[float]]) -> Tensor:
        return to_device([value for n in batch.indices for value in values[n]], world.device)

    def roll_out(step: int) -> Rollout:
        problems = [train[row] for row in plan.rows(step) for _ in range(cfg.group_size)]
        samples: dict[int, sampling.Sample] = {}
        wanted = list(range(len(problems)))
        for attempt in range(cfg.resample_tied + 1):
            keys = [(cfg.seed, step, *divmod(n, cfg.group_size), attempt) for n in wanted]
            samples |= zip(wanted, sample([problems[n] for n in wanted], options, keys))
            scores = rewards(problems, list(samples.values()), source.tokenizer, world, step - 1, plan.steps)
            advantages = advantages_of(scores.total.reshape(-1, cfg.group_size), scaled=cfg.average != "constant")
            tied = ~advantages.any(1)
            if not (wanted := np.flatnonzero(tied.repeat(cfg.group_size)).tolist()):
                break
        run.log_samples([{**record, "advantage": a} for record, a in zip(scores.records, advantages.ravel().tolist())])
        run.state["all_tied"] = (run.state.get("all_tied", 0) + 1) * bool(tied.all())
        if run.state["all_tied"] in (3, 30, 300):
            say(f"warning: every group has tied for {run.state['all_tied']} rollouts, so the rewards teach nothing")
        lengths, finished = np.array([(len(s.ids), s.finished) for s in samples.values()]).T
        weights = weights_of(lengths, (finished | (not cfg.mask_cut_off)).astype(float), cfg)
        # With no advantage, a sample matters only through the KL or the balance loss.
        matters = (weights > 0) & ((advantages.ravel() != 0) | (cfg.beta > 0)) | (model.top_k > 0)
        kept = np.flatnonzero(matters).tolist()
        figures = scores.figures | {"tied_share": tied.mean(), "length": lengths.mean(), "cut_off": 1 - finished.mean()}
        figures["entropy"] = sum(s.entropy for s in samples.values()) / lengths.sum()
        rollout = Rollout(
            prompts=[problems[n].ids.tolist() for n in kept],
            ids=[samples[n].ids for n in kept],
            advantages=advantages.ravel()[kept].tolist(),
            weights=weights[kept].tolist(),
            sampled_logp=[samples[n].logp for n in kept],
            figures={name: float(value) for name, value in figures.items()},
        )
        if cfg.beta:
            with adapter_off(model) if new_adapter else nullcontext():
                batches = reference.evaluate(rollout.examples())
                rollout.reference_logp = by_sample([(batch, logp_of(reference, batch).score) for batch in batches])
        return rollout

    def update(rollout: Rollout, step: int) -> dict[str, Any]:
        examples = rollout.examples()
        advantages, weights = (to_device(x, world.device) for x in (rollout.advantages, rollout.weights))
        routing = experts.Tally(cfg.balance_coef, len(examples))
        sums = torch.zeros(4, device=world.device)
        first_logp = []
        for batch in engine.accumulate(examples):
            out = logp_of(engine, batch)
            logp = out.score.detach()
            old = by_token(batch, rollout.old_logp) if rollout.old_logp else logp
            ref = by_token(batch, rollout.reference_logp) if cfg.beta else logp
            sample_of = to_device(batch.indices, world.device, torch.long)[batch.owner]
            losses, clipped, kl = token_losses(out.score, old, ref, advantages[sample_of], batch, cfg)
            loss = (losses * weights[sample_of]).sum() + routing.loss(out)
            engine.backward(loss)
            gap = (old - by_token(batch, rollout.sampled_logp)).abs()
            sums += torch.stack([loss, clipped.sum(), kl.sum(), gap.sum()]).detach()
            first_logp.append((batch, logp))
        if cfg.updates_per_rollout > 1 and not rollout.old_logp:
            rollout.old_logp = by_sample(first_logp)
        grad_norm, (total, *per_token) = engine.step(plan.lr(step)), world.sum(*sums)
        n_targets = max(1, sum(example.n_targets for example in examples))
        means = {name: value / n_targets for name, value in zip(("clip_share", "kl", "sampler_gap"), per_token)}
        tokens = sum(example.n_tokens for example in examples)
        return {"loss": total, "grad_norm": grad_norm, "tokens": tokens, **means, **routing.figures(world)}

    def evaluate() -> dict[str, float]:
        if not held_out:
            return {}
        samples = sample(held_out, replace(options, temperature=0, with_entropy=False))
        figures = rewards(held_out, samples, source.tokenizer, world, run.step, plan.steps).figures
        length, finished = np.mean([(len(s.ids), s.finished) for s in samples], axis=0).tolist()
        require(thresholds.keys() <= figures.keys(), f"--stop-at: an evaluation has only {', '.join(figures)}")
        return {"loss": -figures["reward"], **figures, "length": length, "cut_off": 1 - finished}

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        started = time.monotonic()
        is_new = (step - 1) % cfg.updates_per_rollout == 0
        rollout = roll_out(step) if is_new else Rollout(**run.state["rollout"])
        sampled = time.monotonic()
        figures: dict[str, Any] = {**rollout.figures, **update(rollout, step)}
        run.state["rollout"] = vars(rollout) if step % cfg.updates_per_rollout else None
        run.log_train(**figures, sampling_sec=sampled - started, update_sec=time.monotonic() - sampled)
        good_enough = False
        if run.eval_due():
            run.log_eval("eval", figures := evaluate())
            good_enough = bool(thresholds) and all(figures[name] >= bar for name, bar in thresholds.items())
        run.end_step(engine, stop=good_enough and step >= cfg.min_steps_before_stop)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config)
