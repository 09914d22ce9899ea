"""Distillation from a teacher with the same tokenizer (arXiv 1503.02531; on the student's samples, 2306.13649).

    loss = (1 - a) x cross-entropy + a x T^2 x KL(teacher || student) at temperature T,  a mean over the targets

It reads the rows that sft.py reads. With --student-samples the student writes the last answer itself, and rows
need only a prompt. Neither model's logits ever exist for more than a chunk of targets.

    torchrun --nproc-per-node 8 recipes/distill.py --teacher Qwen/Qwen3-8B --model Qwen/Qwen3-0.6B \\
        --data chats.jsonl --out runs/student
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from common import chat, cli, experts, head, models, sampling, shapes, vocab
from common import engine as engines
from common.examples import ChatData, ChatFlags, encoder_for
from common.export import export
from common.forward import Output
from common.messages import require
from common.rows import Row
from common.run import Run
from common.schedule import Plan
from common.tree import Batch, Example, branch
from common.world import join


@dataclass(kw_only=True)
class Config(ChatFlags):
    teacher: str
    """Hub name, folder or adapter. Under fsdp and zero3 it is sharded too."""
    kd_coef: float | None = None
    """The a of the loss: 0.4, or 1 with --student-samples, whose cross-entropy teaches nothing."""
    temperature: float = 1.0
    reverse_kl: bool = False
    """KL(student || teacher), which seeks the teacher's modes instead of covering them all."""
    student_samples: bool = False
    sample_temp: float = 1.0
    max_new_tokens: int = 256
    sample_batch: int = 128
    sample_sharded: bool = False
    """Under fsdp or zero3, sample without gathering the weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.temperature > 0, "--temperature must be above 0")
        cli.between(self, 0, 1, "kd_coef")
        cli.at_least(self, 0, "sample_temp")
        cli.at_least(self, 1, "max_new_tokens", "sample_batch")


def token_terms(student: Tensor, teacher: Tensor, targets: Tensor, n_tokens: int, cfg: Config) -> Tensor:
    """[targets, 3]: the loss, the cross-entropy and the KL. Heads are often padded past the last real token."""
    a = cfg.kd_coef if cfg.kd_coef is not None else 1.0 if cfg.student_samples else 0.4
    ours, theirs = ((logits[:, :n_tokens] / cfg.temperature).log_softmax(-1) for logits in (student, teacher))
    p, q = (ours, theirs) if cfg.reverse_kl else (theirs, ours)
    kl, cross_entropy = (p.exp() * (p - q)).sum(-1), -head.log_prob(student, targets)
    return torch.stack([(1 - a) * cross_entropy + a * cfg.temperature**2 * kl, cross_entropy, kl], dim=1)


def shared_vocabulary(student: models.Source, teacher: models.Source) -> int:
    """How many of the first ids both heads have. They must mean the same to both."""
    ours, theirs = ({n: token for token, n in s.tokenizer.get_vocab().items()} for s in (student, teacher))
    same = vocab.fingerprint(student.tokenizer) == vocab.fingerprint(teacher.tokenizer)
    require(
        same and all(theirs.get(n, token) == token for n, token in ours.items()) and not student.new_tokens,
        f"--teacher {teacher.name} has another tokenizer than the student; see data_tools/swap_tokenizer.py",
    )
    return min(max(ours) + 1, student.vocab_size, teacher.vocab_size)


def main(cfg: Config) -> None:
    world = join()
    source = models.Source.of(cfg)
    teacher_source = models.Source(cfg.teacher, cfg.trust_remote_code, cfg.cache_dir, "--teacher")
    encoder = encoder_for(source, cfg)
    encoder.max_length = min(encoder.max_length, teacher_source.context or encoder.max_length)
    n_tokens = shared_vocabulary(source, teacher_source)

    def prompt_only(row: Row) -> Example | None:
        ids = encoder.prompt(shapes.prompt(row, cfg.prompt_column))
        if len(ids) < encoder.max_length:
            return Example([branch(ids, len(ids))])
        encoder.note("dropped: prompt longer than --max-length")
        return None

    data = ChatData(cfg, encoder, world, prompt_only if cfg.student_samples else None)
    plan = Plan(cfg, world.size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return
    inputs = {"model": source.fingerprint(), "teacher": teacher_source.fingerprint(), **data.fingerprints}
    run = Run("distill", cfg, world, plan, inputs, free=["teacher", "sample_batch", "sample_sharded"])
    model = models.trainable(source, cfg, world)
    options = sampling.Options(
        stop=chat.teach_stopping(model, encoder, world),
        suppress=range(n_tokens, source.vocab_size),
        temperature=cfg.sample_temp,
        max_new_tokens=cfg.max_new_tokens,
        sample_batch=cfg.sample_batch,
    )
    engine = engines.start(model, cfg, world)
    teacher = engines.start(models.frozen(teacher_source, world, cfg.dtype), cfg, world)

    def answered(examples: Sequence[Example], step: int) -> Sequence[Example]:
        if not cfg.student_samples:
            return examples
        prompts = [example.branches[0].ids.tolist() for example in examples]
        keys = [(cfg.seed, step, n) for n in range(len(prompts))]
        samples = sampling.sample_on_ranks(engine, prompts, options, keys, cfg.sample_sharded)
        return [Example([branch((p + s.ids)[: encoder.max_length], len(p))]) for p, s in zip(prompts, samples)]

    def compare(batch: Batch) -> Output:
        teacher_logits = teacher(batch, method="logits")

        def score(logits: Tensor, at: slice) -> Tensor:
            return token_terms(logits, teacher_logits(at), batch.targets[at], n_tokens, cfg)

        return engine(batch, score=score, summed=True)

    def evaluate() -> dict[str, float]:
        if not data.held_out:
            return {}
        examples, sums = answered(data.held_out, step=0), torch.zeros(3, device=world.device)
        for out in map(compare, engine.evaluate(examples)):
            sums += torch.cat([out.score[None], out.notes])
        return dict(zip(("loss", "cross_entropy", "kl"), world.sum(*sums / sum(e.n_targets for e in examples))))

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        examples = answered([data[row] for row in plan.rows(step)], step)
        n_targets = sum(example.n_targets for example in examples)
        routing = experts.Tally(cfg.balance_coef, len(examples))
        means = torch.zeros(3, device=world.device)
        for batch in engine.accumulate(examples):
            out = compare(batch)
            loss = out.score / n_targets + routing.loss(out)
            engine.backward(loss)
            means += torch.cat([loss.detach()[None], out.notes / n_targets])
        grad_norm = engine.step(plan.lr(step))
        figures = dict(zip(("loss", "cross_entropy", "kl"), world.sum(*means))) | routing.figures(world)
        run.log_train(grad_norm=grad_norm, tokens=sum(example.n_tokens for example in examples), **figures)
        if run.eval_due():
            run.log_eval("eval", evaluate())
        run.end_step(engine)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config)
