"""Supervised fine-tuning, of all weights or a LoRA adapter.

    loss = -(1 / N) x sum over the N targets of the update of log p(token | the conversation before it)

The targets are the assistant's tokens and its end-of-turn token (InstructGPT, arXiv 2203.02155). Training a mixture of
experts adds its balance loss. Rows may hold messages, ShareGPT, Alpaca, prompt/completion, question/answer or text.

    torchrun --nproc-per-node 8 recipes/sft.py --model Qwen/Qwen3-0.6B --data chats.jsonl --out runs/sft
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch

from common import Engine, Example, Metrics, Model, Run, decay_groups, launch
from data_tools import ChatData, ChatFlags, Encoder


@dataclass(kw_only=True)
class Config(ChatFlags):
    """A copy's own flags go here."""


def make_optimizer(parameters: dict[str, torch.Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, examples: Sequence[Example]) -> dict[str, float]:
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        metrics.add(loss=-engine(batch).logp)
    means = metrics.pop(per=sum(example.n_targets for example in examples))
    return {**means, "ppl": math.exp(min(means["loss"], 700))}


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    data = ChatData(cfg, encoder)  # a copy may pass its own function from a row to an Example
    run = Run.open("sft", cfg, encoder.source, data)
    model = Model.load(encoder.source, cfg)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        examples = [data[row] for row in run.plan.rows(step)]
        n_targets = sum(example.n_targets for example in examples)  # one denominator for all ranks and micro-batches
        for batch in engine.accumulate(examples):
            out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
            loss = -out.logp / n_targets + out.router_loss  # which is 0, unless the model is a mixture of experts
            engine.backward(loss)
            metrics.add(loss=loss)
        grad_norm = engine.step(run.plan.lr(step))
        run.log(grad_norm=grad_norm, **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)  # the last step, or with --keep-best the best one
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
