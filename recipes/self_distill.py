"""Self-distillation (arXiv 2601.19897): learning from worked answers on the model's own samples, to forget less.

The student samples an answer to a row's prompt. The teacher is the same model, shown the row's worked answer too.

    loss = KL(student || teacher) over the vocabulary,  a mean over the positions of the student's samples

The teacher's weights are a moving average of the student's. The method only works as far as the model can use an
answer that it is shown. It reads the rows that sft.py reads, and learns from each row's last answer.

    torchrun --nproc-per-node 8 recipes/self_distill.py --model Qwen/Qwen3-0.6B --data chats.jsonl --out runs/self
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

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
    decay_groups,
    flag,
    join,
    launch,
    require,
)
from data_tools import ChatData, ChatFlags, Encoder, Row


@dataclass(kw_only=True)
class Config(SamplerFlags, ChatFlags):
    hint: str = "{question}\n\nHere is a correct answer:\n{answer}\n\nNow give your own answer."
    """What the teacher reads in place of the last user turn, with {question} and {answer} filled in."""
    teacher_rate: float = flag(0.01, at_least=0, at_most=1)
    """How far the teacher's weights move towards the student's at each update. At 0 it stays the starting model."""
    sample_temp: float = flag(1.0, at_least=0)
    """The temperature of the student's samples."""
    max_new_tokens: int = flag(512, at_least=1)
    """The most tokens in a sample."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require("{question}" in self.hint and "{answer}" in self.hint, "--hint needs {question} and {answer}")

    def longest_sample(self) -> int:
        return self.max_new_tokens


def hinted(hint: str, question: str, answer: str) -> str:
    """Fill in the hint. Braces in the question or the answer stay text."""
    return question.join(part.replace("{answer}", answer) for part in hint.split("{question}"))


def prompts_of(row: Row, encoder: Encoder, cfg: Config) -> Example | None:
    """Encode a row as two branches without targets: the student's prompt, and the teacher's."""
    chat = encoder.conversation(row)
    if [message["role"] for message in chat.messages[-2:]] != ["user", "assistant"]:
        encoder.note("dropped: does not end in a user's turn and its answer")
        return None
    *history, question, worked = chat.messages
    if not worked["content"].strip() or "tool_calls" in worked:
        encoder.note("dropped: no answer in text")
        return None
    markers = [token.content for token in encoder.tokenizer.added_tokens_decoder.values() if token.special]
    if question["content"].startswith(tuple(markers)):
        raise row.error("has been through a chat template, so the hint has no place in it; give messages or plain text")
    if not encoder.example(replace(chat, first_trained=len(chat.messages) - 1)):  # such as an answer of weight 0
        return None
    answer = f"{worked.get('reasoning_content', '')}\n\n{worked['content']}".strip()
    shown = question | {"content": hinted(cfg.hint, question["content"], answer)}
    teachers = encoder.prompt(replace(chat, messages=[*history, shown]))
    students = encoder.prompt(replace(chat, messages=[*history, question]))  # last, since rows are held out by it
    if len(teachers) >= encoder.max_length:
        encoder.note("dropped: longer than --max-length")
        return None
    return Example.of(students, teachers, first_target=len(teachers))


class Rollout(NamedTuple):
    """The student's samples, after each of the two prompts. Both lists have the same targets."""

    students: list[Example]
    teachers: list[Example]
    samples: list

    @property
    def n_targets(self) -> int:
        return sum(example.n_targets for example in self.students)


def roll_out(rows: Sequence[Example], step: int, sampler: Sampler, limit: int, cfg: Config) -> Rollout:
    prompts = [[ids.tolist() for ids, _ in row.branches] for row in rows]
    keys = [(cfg.seed, step, n) for n in range(len(rows))]
    rollout = Rollout([], [], sampler.sample([students for students, _ in prompts], keys))
    for (students, teachers), sample in zip(prompts, rollout.samples):
        answer = sample.ids[: limit - len(teachers)]
        rollout.students.append(Example.of(students + answer, first_target=len(students)))
        rollout.teachers.append(Example.of(teachers + answer, first_target=len(teachers)))
    return rollout


def reverse_kl(engine: Engine, teacher: Engine, rollout: Rollout, teachers_batch: Batch) -> tuple[Tensor, Tensor]:
    """Compute a micro-batch's part of the mean KL, and of the balance loss of a mixture of experts."""
    teacher_logits, indices = teacher.logits(teachers_batch), teachers_batch.indices

    def score(logits: Tensor, at: slice) -> Tensor:
        ours, theirs = logits.log_softmax(-1), teacher_logits(at).log_softmax(-1)
        return (ours.exp() * (ours - theirs)).sum(-1)

    batch = Batch([rollout.students[n] for n in indices], indices, join().device, like=rollout.students)
    out = engine(batch, score=score, summed=True)
    return out.score / rollout.n_targets, out.router_loss


def follow(teacher: Engine, student: Engine, rate: float) -> None:
    """Move the teacher's weights towards the student's."""
    for name in student.trained if rate else ():
        teacher.write(name, teacher.read(name).lerp(student.read(name), rate))


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, teacher: Engine, rollout: Rollout) -> dict[str, float]:
    metrics = Metrics()
    for batch in engine.evaluate(rollout.teachers):
        kl, _ = reverse_kl(engine, teacher, rollout, batch)
        metrics.add(loss=kl)
    return metrics.pop() | Sampler.metrics(rollout.samples)


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source = encoder.source
    data = ChatData(cfg, encoder, partial(prompts_of, encoder=encoder, cfg=cfg))
    run = Run.open("self_distill", cfg, source, data, samples=1, frozen=[source])
    teacher = Engine(Model.load(source, cfg), cfg)  # loaded like the student, but without an optimizer
    model = Model.load(source, cfg, dropout=False)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg), extras={"teacher": teacher})
    sampler = Sampler(engine, cfg, max_new_tokens=cfg.max_new_tokens, temperature=cfg.sample_temp)
    sampled = partial(roll_out, sampler=sampler, limit=encoder.max_length, cfg=cfg)
    held_out_metrics = partial(data.held_out.by_source, lambda rows: evaluate(engine, teacher, sampled(rows, 0)))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            rollout = sampled([data[row] for row in run.plan.rows(step)], step)
            for batch in engine.accumulate(rollout.teachers):  # the longer examples, so that both fit --micro-tokens
                kl, router_loss = reverse_kl(engine, teacher, rollout, batch)
                loss = kl + router_loss
                engine.backward(loss)
                metrics.add(loss=loss)
            grad_norm = engine.step(run.plan.lr(step))
            follow(teacher, engine, cfg.teacher_rate)
            tokens = sum(example.n_tokens for example in rollout.students + rollout.teachers)
            run.log(grad_norm=grad_norm, tokens=tokens, **metrics.pop(), **sampler.metrics(rollout.samples))
            if run.eval_due():
                run.log_eval("eval", held_out_metrics())
            if run.save_due():
                run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
