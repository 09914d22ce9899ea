"""Kahneman-Tversky optimisation (arXiv 2402.01306): learning from single answers that are labelled good or bad.

    r    = log p(answer) - the same under the starting model
    kl   = max(0, the mean of r over the update, with each answer moved to the next row's prompt),  without gradient
    loss = w+ x sigmoid(-beta (r - kl)) for a good answer, w- x sigmoid(beta (r - kl)) for a bad one,  a mean over rows

It reads the rows that sft.py reads, each with a `label` of true or false for its last answer.

    torchrun --nproc-per-node 8 recipes/kto.py --model runs/sft --data labelled.jsonl --out runs/kto
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from common import Batch, Engine, Example, Metrics, Model, Plan, Run, Source, decay_groups, flag, join, launch, require
from data_tools import ChatData, ChatFlags, Encoder, Row
from data_tools.chat.messages import truth

Logps = Callable[[Sequence[Example]], np.ndarray]  # each example's summed log-probability under some model


@dataclass(kw_only=True)
class Config(ChatFlags):
    beta: float = flag(0.1, above=0)
    """How fast the loss flattens as the model leaves the starting model."""
    desirable_weight: float = flag(1.0, at_least=0)
    """The w+ of the loss."""
    undesirable_weight: float = flag(1.0, at_least=0)
    """The w- of the loss. If one label is rare, weigh it up until both kinds count about the same."""
    last_turn_only: bool = True
    """A label judges a chat's last answer. With --no-last-turn-only it judges them all."""
    lr: float = 1e-6


def label_of(row: Row) -> bool:
    columns = row.value if isinstance(row.value, dict) else {}
    name = "kto_tag" if "kto_tag" in columns else "label"
    if name not in columns:
        raise row.error("has no label, which must be true or false; for chosen and rejected, use dpo.py")
    label = truth(columns[name])
    if label is None:
        raise row.error(f"{name} must be true or false, or 1 or 0, and not {columns[name]!r:.40}")
    return label


def example_of(row: Row, encoder: Encoder) -> Example | None:
    is_good = label_of(row)
    example = encoder.example(encoder.conversation(row))
    return example and example.with_values(is_good=is_good)


def verdicts_of(example: Example) -> list[str]:
    """Name the label of each branch, for the example that is printed at the start."""
    return ["desirable" if example.values["is_good"] else "undesirable"] * len(example.branches)


def mismatched(example: Example, other: Example, limit: int) -> Example:
    """Put the other example's answer after this one's prompt."""
    ids, is_target = example.branches[0]
    other_ids, other_is_target = other.branches[0]
    end, start = is_target.argmax(), other_is_target.argmax()
    joined = np.concatenate([ids[:end], other_ids[start:]])
    is_joined_target = np.concatenate([is_target[:end], other_is_target[start:]])
    return example.with_branches([(joined[:limit], is_joined_target[:limit])])


def answer_logps(engine: Engine, examples: Sequence[Example]) -> np.ndarray:
    """Compute each example's summed log-probability, without gradient. Every rank gets them all."""
    mine: dict[int, float] = {}
    for batch in engine.evaluate(examples):
        mine.update(zip(batch.indices, batch.per_example(engine(batch).logp).tolist()))
    return np.array(join().in_order(mine))


def starting_model(engine: Engine, model: Model, source: Source, cfg: Config) -> Logps:
    """Load the reference. Under a new adapter, that is the model itself with the adapter off."""
    of_adapter = [re.search("lora_|modules_to_save|trainable_tokens", name) for name in engine.trained]
    if source.is_adapter or not all(of_adapter):
        return partial(answer_logps, Engine(Model.frozen(source, cfg), cfg))

    def without_adapter(examples: Sequence[Example]) -> np.ndarray:
        with model.adapter_off():
            return answer_logps(engine, examples)

    return without_adapter


def kl_estimate(engine: Engine, reference: Logps, examples: Sequence[Example], limit: int) -> float:
    """Estimate KL(model || starting model) on all the examples, so that it depends on neither ranks nor batches."""
    if len(examples) == 1:  # an epoch's last update may have no other row
        return 0.0
    moved = [mismatched(example, examples[n - 1], limit) for n, example in enumerate(examples)]
    return max(0.0, float(np.mean(answer_logps(engine, moved) - reference(moved))))


def with_reference(reference: Logps, examples: Sequence[Example]) -> list[Example]:
    return [example.with_values(reference=logp) for example, logp in zip(examples, reference(examples))]


def row_terms(batch: Batch, logp: Tensor, kl: float, cfg: Config) -> dict[str, Tensor]:
    """Compute the loss and the other metrics, each [rows]."""
    is_good = batch.values("is_good")
    reward = cfg.beta * (batch.per_example(logp) - batch.values("reference"))
    margin = torch.where(is_good, 1, -1) * (reward - cfg.beta * kl)
    weight = torch.where(is_good, cfg.desirable_weight, cfg.undesirable_weight)
    return {
        "loss": weight * torch.sigmoid(-margin),
        "margin": margin,
        "accuracy": (1 + margin.round(decimals=4).sign()) / 2,  # a tie, as at the start, is half right
        "reward": reward,
    }


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(
    engine: Engine, reference: Logps, examples: Sequence[Example], limit: int, cfg: Config
) -> dict[str, float]:
    # Held-out rows are in the file's order, where neighbours often share their prompt.
    shuffled = [examples[n] for n in np.random.RandomState(0).permutation(len(examples))]
    kl = kl_estimate(engine, reference, shuffled, limit)
    metrics = Metrics()
    for batch in engine.evaluate(with_reference(reference, examples)):
        metrics.add(**row_terms(batch, engine(batch).logp, kl, cfg))
    return {**metrics.pop(per=len(examples)), "kl": kl}


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    source, limit = encoder.source, encoder.max_length
    data = ChatData(cfg, encoder, partial(example_of, encoder=encoder), verdicts_of)
    plan = Plan(cfg, join().size, data.sizes, cfg.weights)
    require(plan.batch > 1, "the KL estimate needs an update of at least two rows; raise --global-batch")
    frozen = [source] if source.is_adapter or not cfg.lora_r else []  # for the dry run's estimate
    run = Run.open("kto", cfg, source, data, plan, frozen=frozen)
    model = Model.load(source, cfg, dropout=False)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    reference = starting_model(engine, model, source, cfg)
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, reference, limit=limit, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        examples = with_reference(reference, [data[row] for row in plan.rows(step)])
        kl = kl_estimate(engine, reference, examples, limit)
        for batch in engine.accumulate(examples):
            out = engine(batch)
            means = {name: term.sum() / len(examples) for name, term in row_terms(batch, out.logp, kl, cfg).items()}
            loss = means.pop("loss") + out.router_loss
            engine.backward(loss)
            metrics.add(loss=loss, **means)
        grad_norm = engine.step(plan.lr(step))
        run.log(grad_norm=grad_norm, kl=kl, **metrics.pop())
        if run.eval_due():
            run.log_eval("eval", held_out_metrics())
        if run.save_due():
            run.save(engine)

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config)
