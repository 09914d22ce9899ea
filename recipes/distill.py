"""Distillation from a teacher with the same tokenizer (arXiv 1503.02531; on the student's samples, 2306.13649).

    loss = (1 - a) x cross-entropy + a x T^2 x KL(teacher || student) at temperature T,  a mean over the targets

It reads the rows that sft.py reads. With --student-samples the student writes the last answer itself, and rows
need only a prompt. Neither model's logits ever exist for more than a chunk of targets.

    torchrun --nproc-per-node 8 recipes/distill.py --teacher Qwen/Qwen3-8B --model Qwen/Qwen3-0.6B \\
        --data chats.jsonl --out runs/student
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from common import (
    Batch,
    Engine,
    Example,
    Metrics,
    Model,
    Run,
    Sampler,
    SamplerFlags,
    Source,
    decay_groups,
    flag,
    launch,
    log_prob,
    require,
)
from data_tools import ChatData, ChatFlags, Encoder, Row


@dataclass(kw_only=True)
class Config(SamplerFlags, ChatFlags):
    teacher: str = flag(may_change=True)  # a resume compares the content instead
    """Hub name, folder or adapter. Under fsdp and zero3 it is sharded too."""
    kd_coef: float | None = flag(None, at_least=0, at_most=1)
    """The a of the loss: 0.4, or 1 with --student-samples, whose cross-entropy teaches nothing."""
    temperature: float = flag(1.0, above=0)
    """The T of the loss."""
    reverse_kl: bool = False
    """KL(student || teacher), which seeks the teacher's modes instead of covering them all."""
    student_samples: bool = False
    """On-policy distillation: train on the student's own answers, and not on the rows'."""
    sample_temp: float = flag(1.0, at_least=0)
    """The temperature of the student's samples."""
    max_new_tokens: int = flag(256, at_least=1)
    """The most tokens in a sample."""

    def has_frozen_model(self) -> bool:
        return True

    def longest_sample(self) -> int:
        return self.max_new_tokens


def prompt_of(row: Row, encoder: Encoder) -> Example | None:
    """Encode only a row's prompt, for --student-samples."""
    prompt = encoder.prompt(encoder.question(row))
    if len(prompt) >= encoder.max_length:
        encoder.note("dropped: prompt longer than --max-length")
        return None
    return Example.of(prompt, first_target=len(prompt))


def with_answers(examples: Sequence[Example], step: int, sampler: Sampler, limit: int, cfg: Config) -> list[Example]:
    """Append the student's current answer to each prompt, with --student-samples."""
    if not cfg.student_samples:
        return list(examples)
    prompts = [example.branches[0].ids.tolist() for example in examples]
    samples = sampler.sample(prompts, keys=[(cfg.seed, step, n) for n in range(len(prompts))])
    return [Example.of((prompt + s.ids)[:limit], first_target=len(prompt)) for prompt, s in zip(prompts, samples)]


def token_terms(student: Tensor, teacher: Tensor, targets: Tensor, n_tokens: int, cfg: Config) -> Tensor:
    """Compute the loss, the cross-entropy and the KL: [targets, 3]. Heads are often padded past the last real token."""
    a = cfg.kd_coef
    if a is None:
        a = 1.0 if cfg.student_samples else 0.4
    ours = (student[:, :n_tokens] / cfg.temperature).log_softmax(-1)
    theirs = (teacher[:, :n_tokens] / cfg.temperature).log_softmax(-1)
    p, q = (ours, theirs) if cfg.reverse_kl else (theirs, ours)
    kl = (p.exp() * (p - q)).sum(-1)
    cross_entropy = -log_prob(student, targets)
    return torch.stack([(1 - a) * cross_entropy + a * cfg.temperature**2 * kl, cross_entropy, kl], dim=1)


def against(teacher: Engine, batch: Batch, n_tokens: int, cfg: Config) -> Callable[[Tensor, slice], Tensor]:
    """Make the score function that compares a chunk of the student's logits with the teacher's."""
    teacher_logits = teacher.logits(batch)
    return lambda logits, at: token_terms(logits, teacher_logits(at), batch.targets[at], n_tokens, cfg)


def shared_vocabulary(student: Source, teacher: Source) -> int:
    """Count the first ids that both heads have. They must mean the same to both models."""
    ours = {n: token for token, n in student.tokenizer.get_vocab().items()}
    theirs = {n: token for token, n in teacher.tokenizer.get_vocab().items()}
    same = student.vocabulary_fingerprint() == teacher.vocabulary_fingerprint()
    require(
        same and all(theirs.get(n, token) == token for n, token in ours.items()) and not student.new_tokens,
        f"--teacher {teacher.name} has another tokenizer than the student; see data_tools/swap_tokenizer.py",
    )
    return min(max(ours) + 1, student.vocab_size, teacher.vocab_size)


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(
    engine: Engine, teacher: Engine, examples: Sequence[Example], n_tokens: int, cfg: Config
) -> dict[str, float]:
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        out = engine(batch, score=against(teacher, batch, n_tokens, cfg), summed=True)
        metrics.add(loss=out.score, cross_entropy=out.aux[0], kl=out.aux[1])
    return metrics.pop(per=sum(example.n_targets for example in examples))


def main(cfg: Config) -> None:
    teacher_source = replace(Source.of(cfg), name=cfg.teacher, flag="--teacher")
    encoder = Encoder.of(cfg, most=teacher_source.context)
    source = encoder.source
    data = ChatData(cfg, encoder, partial(prompt_of, encoder=encoder) if cfg.student_samples else None)
    n_tokens = shared_vocabulary(source, teacher_source)
    samples = int(cfg.student_samples)  # for the dry run's estimate
    inputs = {"teacher": teacher_source.fingerprint()}
    run = Run.open("distill", cfg, source, data, inputs=inputs, samples=samples, frozen=[teacher_source])
    engine = Engine(Model.load(source, cfg), cfg, partial(make_optimizer, cfg=cfg))
    teacher = Engine(Model.frozen(teacher_source, cfg), cfg)
    untaught = range(n_tokens, source.vocab_size)
    sampler = Sampler(engine, cfg, max_new_tokens=cfg.max_new_tokens, temperature=cfg.sample_temp, suppress=untaught)
    answered = partial(with_answers, sampler=sampler, limit=encoder.max_length, cfg=cfg)
    held_out_metrics = partial(
        data.held_out.by_source, lambda examples: evaluate(engine, teacher, answered(examples, 0), n_tokens, cfg)
    )
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            examples = answered([data[row] for row in run.plan.rows(step)], step)
            n_targets = sum(example.n_targets for example in examples)
            for batch in engine.accumulate(examples):
                out = engine(batch, score=against(teacher, batch, n_tokens, cfg), summed=True)
                loss = out.score / n_targets + out.router_loss
                engine.backward(loss)
                cross_entropy, kl = out.aux / n_targets
                metrics.add(loss=loss, cross_entropy=cross_entropy, kl=kl)
            grad_norm = engine.step(run.plan.lr(step))
            run.log(grad_norm=grad_norm, **metrics.pop())
            if run.eval_due():
                run.log_eval("eval", held_out_metrics())
            if run.save_due():
                run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
