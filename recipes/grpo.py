"""GRPO (arXiv 2402.03300) and GSPO (arXiv 2507.18071): learning from rewards on groups of the model's own samples.

    A    = (R - the group's mean) / (the group's std + 1e-4)
    r    = p_new / p_old of a token (GRPO), or the geometric mean of that over the sample (GSPO)
    c    = min(p_old / p_sampler, cap), or 0 beyond the cap: for samples from a server, or from older weights
    loss = -c min(r A, clip(r, 1 - low, 1 + high) A) + beta (e^d - d - 1),   d = log p_ref - log p_new

Rows hold a prompt (text or messages), and whatever the rewards need: an `answer`, or columns of your own.
With --tools or --environment a sample is an episode of several turns, and only what the model wrote is trained.

    torchrun --nproc-per-node 8 recipes/grpo.py --model Qwen/Qwen3-0.6B --data gsm8k.jsonl --reward math --out runs/rl
"""

import re
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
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
    log_prob,
    require,
    say,
)
from data_tools import Agent, AgentFlags, Encoder, PromptData, PromptFlags, Rewards, Toolbox


@dataclass(kw_only=True)
class Config(AgentFlags, SamplerFlags, PromptFlags):
    group_size: int = 8
    """Samples per prompt. The batch flags count prompts."""
    ratio: Literal["token", "sequence"] = "token"
    """The importance ratio: token is GRPO, sequence is GSPO."""
    clip_low: float = flag(0.2, at_least=0)
    """The ratio is clipped at 1 minus this."""
    clip_high: float = flag(0.2, at_least=0)
    """The ratio is clipped at 1 plus this."""
    beta: float = flag(0.0, at_least=0)
    """Weight of the KL to the starting model. At 0 there is no reference model."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """Average per sample first; over all tokens (DAPO); or over --max-new-tokens, with no std (Dr. GRPO)."""
    updates_per_rollout: int = flag(1, at_least=1)
    """Updates on the same samples, as TRL's num_iterations."""
    minibatches: int = flag(1, at_least=1)
    """Split each of those updates into this many, each on a part of the samples."""
    max_staleness: int = flag(0, at_least=0)
    """Have --sampler-url sample this many rollouts ahead, while this one trains."""
    correction: Literal["auto", "truncate", "mask", "none"] = "auto"
    """The c of the loss. auto is truncate with --sampler-url, and none without."""
    correction_by: Literal["token", "sequence"] = "token"
    """Whether the c of the loss is for each token or for the whole sample."""
    correction_cap: float = flag(3.0, at_least=1)
    """The cap on the c of the loss."""
    resample_tied: int = flag(0, at_least=0)
    """Sample a group again, up to this many times, while its rewards are all equal."""
    mask_cut_off: bool = False
    """Leave samples that reach --max-new-tokens out of the loss."""
    max_idle_rollouts: int = flag(10, at_least=0, may_change=True)
    """End with an error if no sample has had an advantage after this many rollouts, or by the end (0: never)."""
    max_new_tokens: int = 1024
    temperature: float = 1.0
    """The temperature of the samples, and of the policy in the loss."""
    top_k: int = flag(0, at_least=0)
    """Draw from this many of the likeliest tokens (0: all)."""
    top_p: float = flag(1.0, above=0, at_most=1)
    """Draw from the likeliest tokens that together have this probability."""
    suppress_tokens: list[int] = flag([])
    """Token ids that the policy may not use."""
    eval_samples: int = flag(0, at_least=0, may_change=True)
    """Evaluate also on this many samples of each prompt, for avg@k."""
    stop_at: list[str] = flag([], may_change=True)
    """METRIC=VALUE: end the run once an evaluation reaches all of these."""
    min_steps_before_stop: int = flag(0, may_change=True)
    """Ignore --stop-at before this step."""

    lr: float = 1e-6
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.group_size >= 2, "--group-size must be at least 2: a sample is judged against its group")
        require(self.temperature > 0, "--temperature must be above 0, or a group's samples would all be the same")
        require(self.sampler_url or not self.max_staleness, "--max-staleness needs --sampler-url")
        self.reward = self.reward or ([] if self.environment else ["math"])

    def has_frozen_model(self) -> bool:
        return self.beta > 0


@dataclass
class Rollout:
    """The samples that the next updates train on. It goes into checkpoints, so a reused one resumes exactly."""

    prompts: list[list[int]]
    ids: list[list[int]]
    advantages: list[float]
    weights: list[float]  # of each of a sample's tokens in the loss
    sampled_logp: list[list[float]]
    figures: dict[str, float]  # its metrics for the log; stored rollouts have this key
    old_logp: list[list[float]] = field(default_factory=list)  # from the first update's own forward
    reference_logp: list[list[float]] = field(default_factory=list)
    later_turns: list[list] = field(default_factory=list)  # each episode's further (prompt, ids) pairs

    def examples(self) -> list[Example]:
        examples = []
        for n, (prompt, ids) in enumerate(zip(self.prompts, self.ids)):
            logps = {"sampled": self.sampled_logp, "old": self.old_logp, "reference": self.reference_logp}
            example = Example.of_turns([(prompt, ids), *(self.later_turns[n] if self.later_turns else ())])
            example = example.with_values(advantage=self.advantages[n], weight=self.weights[n])
            examples.append(example.with_target_values(**{name: logp[n] for name, logp in logps.items() if logp}))
        return examples


def advantages_of(rewards: np.ndarray, scaled: bool) -> np.ndarray:
    """Compute advantages, [groups, group size]. A sample that no reward applies to (NaN) takes no part, and gets 0."""
    advantages = np.zeros_like(rewards)
    for row, group in zip(advantages, rewards):
        scored = group[~np.isnan(group)]
        if len(set(scored)) > 1:  # the mean of equal floats need not equal them, and the std would blow that up
            row[~np.isnan(group)] = (scored - scored.mean()) / (scored.std(ddof=1) + 1e-4 if scaled else 1)
    return advantages


def weights_of(lengths: np.ndarray, counted: np.ndarray, cfg: Config) -> np.ndarray:
    """Express the denominator of the loss as a weight for each sample's tokens."""
    if cfg.average == "sequence":
        return counted / (lengths * len(lengths))
    return counted / (max(1, lengths @ counted) if cfg.average == "token" else len(lengths) * cfg.max_new_tokens)


def token_losses(
    logp: Tensor, old: Tensor, reference: Tensor, advantage: Tensor, batch: Batch, cfg: Config
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the loss, whether the ratio was clipped, and the KL: all [targets]."""
    log_ratio = logp - old
    if cfg.ratio == "sequence":
        log_ratio = (batch.per_example(log_ratio) / batch.per_example(torch.ones_like(old)))[batch.example_of]
    ratio = log_ratio.exp()
    free = ratio * advantage
    clipped = ratio.clamp(1 - cfg.clip_low, 1 + cfg.clip_high) * advantage
    kl = (reference - logp).exp() - (reference - logp) - 1
    return -torch.minimum(free, clipped) + cfg.beta * kl, clipped < free, kl


def correction(old: Tensor, batch: Batch, cfg: Config) -> tuple[Tensor, Tensor]:
    """Compute the importance weight for tokens not drawn from p_old, and whether the cap cut it: both [targets]."""
    if cfg.correction == "none" or (cfg.correction == "auto" and not cfg.sampler_url):
        return torch.ones_like(old), torch.zeros_like(old)
    log_ratio = old - batch["sampled"]
    if cfg.correction_by == "sequence":
        log_ratio = batch.per_example(log_ratio)[batch.example_of]
    is_cut = log_ratio.exp() > cfg.correction_cap
    return torch.where(is_cut, 0.0 if cfg.correction == "mask" else cfg.correction_cap, log_ratio.exp()), is_cut


def policy_logp(batch: Batch, sampler: Sampler) -> Callable[[Tensor, slice], Tensor]:
    """Make the score function for log-probabilities with the sampler's temperature and suppressed tokens."""
    return lambda logits, at: log_prob(sampler.shaped(logits), batch.targets[at])


def check_progress(has_advantage: bool, samples: list, rewards: np.ndarray, run: Run, cfg: Config) -> None:
    """End a run that has only had idle rollouts: those in which no sample in the loss has an advantage."""
    idle = run.state["all_tied"] = 0 if has_advantage else run.state.get("all_tied", 0) + 1
    if not idle:
        return
    if not any(sample.finished for sample in samples):
        cause = f"every sample is cut off, so raise --max-new-tokens {cfg.max_new_tokens}"
    elif np.isnan(rewards).all():
        cause = "the rewards are None for every sample, or it is too slow or too long to score"
    else:
        cause = f"every group has tied, at a mean reward of {np.nanmean(rewards):g}; see report.py --samples"
    so_far, planned = (-(-step // run.plan.reuse) for step in (run.step, run.plan.steps))
    is_hopeless = idle == so_far and 0 < min(cfg.max_idle_rollouts, planned) <= idle
    require(not is_hopeless, f"nothing was learned in {idle} rollouts: {cause}. --max-idle-rollouts allows more")
    if idle in (3, 30, 300):
        say(f"warning: the last {idle} rollouts taught nothing: {cause}")


def roll_out(data: PromptData, agent: Agent, rewards: Rewards, run: Run, keep_all: bool, cfg: Config) -> Rollout:
    """Sample a group for each of this step's prompts, and score them."""

    def groups(step: int, attempt: int = 0) -> list[tuple]:
        asked = enumerate(data.train[row] for row in run.plan.rows(step))
        return [(problem, (cfg.seed, step, n, k, attempt)) for n, problem in asked for k in range(cfg.group_size)]

    tasks = groups(run.step)
    problems = [problem for problem, _ in tasks]
    ahead = range(run.step, run.plan.steps + 1, run.plan.reuse)[1 : cfg.max_staleness + 1]
    samples = agent.play(tasks, then=[groups(step) for step in ahead])
    for attempt in range(1, cfg.resample_tied + 2):
        scores = rewards(problems, samples, run.step - 1)
        by_group = advantages_of(scores.total.reshape(-1, cfg.group_size), scaled=cfg.average != "constant")
        tied = ~by_group.any(1)
        if attempt > cfg.resample_tied or not tied.any():
            break
        wanted, again = np.flatnonzero(tied.repeat(cfg.group_size)), groups(run.step, attempt)
        for n, sample in zip(wanted, agent.play([again[n] for n in wanted])):
            samples[n] = sample
    advantages = by_group.ravel()
    run.log_samples([{**record, "advantage": a} for record, a in zip(scores.records, advantages.tolist())])

    lengths = np.array([len(sample.ids) for sample in samples])
    counted = np.array([sample.finished or not cfg.mask_cut_off for sample in samples], float)
    weights = weights_of(lengths, counted, cfg) * cfg.minibatches
    check_progress(bool((weights * advantages).any()), samples, scores.total, run, cfg)
    matters = (weights > 0) & ((advantages != 0) | (cfg.beta > 0))  # without an advantage, only through the KL
    kept = np.flatnonzero(matters | keep_all).tolist()
    entropy = sum(sample.entropy for sample in samples) / int(lengths.sum())
    return Rollout(
        prompts=[samples[n].turns[0].prompt for n in kept],
        ids=[samples[n].turns[0].sample.ids for n in kept],
        later_turns=[samples[n].pairs[1:] for n in kept],
        advantages=advantages[kept].tolist(),
        weights=weights[kept].tolist(),
        sampled_logp=[samples[n].logp for n in kept],
        figures={**scores.metrics, "tied_share": float(tied.mean()), **agent.metrics(samples), "entropy": entropy},
    )


def logp_under(engine: Engine, rollout: Rollout, sampler: Sampler) -> list[list[float]]:
    batches = engine.evaluate(rollout.examples())
    return engine.collect([(batch, engine(batch, score=policy_logp(batch, sampler)).logp) for batch in batches])


def accumulate_gradient(
    engine: Engine, examples: list[Example], has_old_logp: bool, sampler: Sampler, metrics: Metrics, cfg: Config
) -> list[tuple[Batch, Tensor]]:
    """Accumulate an update's gradient, and return log p_old by micro-batch.

    This is outside `main`, so that no graph is held while the next rollout is sampled.
    """
    n_targets = max(1, sum(example.n_targets for example in examples))
    old_logp = []
    for batch in engine.accumulate(examples):
        out = engine(batch, score=policy_logp(batch, sampler))
        old = batch["old"] if has_old_logp else out.logp.detach()
        start = batch["reference"] if cfg.beta else out.logp.detach()
        importance, is_cut = correction(old, batch, cfg)
        losses, clipped, kl = token_losses(out.logp, old, start, importance * batch["advantage"], batch, cfg)
        loss = (losses * batch["weight"]).sum() + out.router_loss
        engine.backward(loss)
        metrics.add(loss=loss, clip_share=clipped / n_targets, kl=kl / n_targets)
        metrics.add(sampler_gap=(old - batch["sampled"]).abs() / n_targets, cut_share=is_cut / n_targets)
        old_logp.append((batch, old))
    return old_logp


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source = encoder.source
    toolbox = Toolbox(cfg, encoder)  # which puts any tools into the prompts
    data = PromptData(cfg, encoder, Rewards.need_answers(cfg.reward))
    plan = Plan(cfg, join().size, data.sizes, reuse=cfg.updates_per_rollout * cfg.minibatches)
    rewards = Rewards.of(cfg, toolbox, data.columns, plan.steps)
    require(not cfg.stop_at or (data.held_out and cfg.eval_steps), "--stop-at needs held-out prompts and --eval-steps")
    require(all(0 <= n < source.vocab_size for n in cfg.suppress_tokens), "--suppress-tokens: no such token id")
    references = [source] if cfg.beta and (source.is_adapter or not cfg.lora_r) else []  # for the dry run's estimate
    inputs = {"reward": rewards.fingerprint()}
    run = Run.open("grpo", cfg, source, data, plan, inputs, samples=cfg.group_size, frozen=references)
    run.stop_at(cfg.stop_at, cfg.min_steps_before_stop)
    model = Model.load(source, cfg, dropout=False)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    # Under a new adapter the starting model is this one, adapter off.
    of_adapter = [re.search("lora_|modules_to_save|trainable_tokens", name) for name in engine.trained]
    only_new_adapter = not source.is_adapter and all(of_adapter)
    reference = Engine(Model.frozen(source, cfg), cfg) if cfg.beta and not only_new_adapter else engine
    sampler = Sampler(
        engine,
        cfg,
        max_new_tokens=cfg.max_new_tokens,
        temperature=cfg.temperature,
        top_k=cfg.top_k,
        top_p=cfg.top_p,
        suppress=cfg.suppress_tokens,
        with_entropy=True,
    )
    agent = Agent(cfg, encoder, sampler, toolbox)
    held_out_metrics = partial(agent.evaluate, data.held_out, rewards, run, cfg.eval_samples)
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            started, scored = time.monotonic(), rewards.seconds
            if (step - 1) % plan.reuse:
                rollout = Rollout(**run.state["rollout"])
            else:
                has_experts = model.top_k > 0  # whose balance loss counts every sample
                rollout = roll_out(data, agent, rewards, run, has_experts, cfg)
                if cfg.minibatches > 1:
                    rollout.old_logp = logp_under(engine, rollout, sampler)
                if cfg.beta:
                    with model.adapter_off() if only_new_adapter else nullcontext():
                        rollout.reference_logp = logp_under(reference, rollout, sampler)
            sampled, scoring = time.monotonic(), rewards.seconds - scored

            part, count = (step - 1) % cfg.minibatches, len(rollout.ids)
            examples = rollout.examples()[count * part // cfg.minibatches : count * (part + 1) // cfg.minibatches]
            old_logp = accumulate_gradient(engine, examples, bool(rollout.old_logp), sampler, metrics, cfg)
            grad_norm = engine.step(plan.lr(step))
            is_reused = step % plan.reuse > 0
            if is_reused and not rollout.old_logp:
                rollout.old_logp = engine.collect(old_logp)
            run.state["rollout"] = vars(rollout) if is_reused else None

            logged: dict = rollout.figures | metrics.pop() | ({} if cfg.beta else {"kl": None})
            logged |= {"sampling_sec": sampled - started - scoring, "reward_sec": scoring}
            run.log(grad_norm=grad_norm, **logged, update_sec=time.monotonic() - sampled)
            if run.eval_due():
                run.log_eval("eval", held_out_metrics())
            if run.save_due():
                run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
