"""Supervised fine-tuning, of all weights or a LoRA adapter.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the conversation before it)

The targets are the assistant's tokens and its end-of-turn token (InstructGPT, arXiv 2203.02155). Rows may hold
messages, ShareGPT, Alpaca, prompt/completion, question/answer or text; --dry-run shows how yours are read.

    torchrun --nproc-per-node 8 recipes/sft.py --model Qwen/Qwen3-0.6B --data chats.jsonl --out runs/sft
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from common import Engine, Example, Metrics, Model, Plan, Run, decay_groups, join, launch
from data_tools import ChatData, ChatFlags, Encoder, Row


@dataclass(kw_only=True)
class Config(ChatFlags):
    """A copy's own flags go here."""


def example_of(row: Row, encoder: Encoder) -> Example | None:
    """None drops the row."""
    return encoder.example(encoder.conversation(row))


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, examples: Sequence[Example]) -> dict[str, float]:
    if not examples:
        return {}
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        metrics.add(loss=-engine(batch).logp)
    means = metrics.pop(per=sum(example.n_targets for example in examples))
    return {**means, "ppl": math.exp(min(means["loss"], 700))}


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source = encoder.source
    data = ChatData(cfg, encoder, partial(example_of, encoder=encoder))
    plan = Plan(cfg, join().size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return Run.preview(cfg, plan, source, data.lengths)
    run = Run("sft", cfg, plan, {"model": source.fingerprint(), **data.fingerprints})
    if run.finished:
        return
    model = Model.load(source, cfg)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        examples = [data[row] for row in plan.rows(step)]
        n_targets = sum(example.n_targets for example in examples)  # one denominator for all ranks and micro-batches
        for batch in engine.accumulate(examples):
            out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
            balance = out.balance / len(examples)  # 0, unless the model is a mixture of experts
            loss = -out.logp / n_targets + cfg.balance_coef * balance
            engine.backward(loss)
            metrics.add(loss=loss)
            metrics.add_routing(balance, out.load)
        grad_norm = engine.step(plan.lr(step))
        run.log(grad_norm=grad_norm, tokens=sum(example.n_tokens for example in examples), **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)
        if run.interrupted():
            run.exit()

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
