"""Direct preference optimisation (arXiv 2305.18290), with label smoothing and an NLL term.

    h    = [log p(chosen) - log p(rejected)] - [the same under the starting model]
    loss = -(1 - e) log sigmoid(beta h) - e log sigmoid(-beta h) + c x (the chosen answer's NLL per token)

Rows hold prompt/chosen/rejected, two whole conversations or transcripts, or Alpaca or ShareGPT with chosen and
rejected. The starting model's log-probabilities are computed first and kept in --out, so no second one is held.

    torchrun --nproc-per-node 8 recipes/dpo.py --model runs/sft --data pairs.jsonl --out runs/dpo
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load, save
from torch import Tensor

from common import Batch, Engine, Example, Metrics, Model, Run, decay_groups, flag, join, launch
from data_tools import ChatData, ChatFlags, Encoder, Row

REFERENCE_FILE = "reference.logp"


@dataclass(kw_only=True)
class Config(ChatFlags):
    beta: float = flag(0.1, above=0)
    """The beta of the loss: a higher one keeps the model closer to the starting model."""
    label_smoothing: float = flag(0.0, at_least=0, at_most=0.5)
    """The share of pairs assumed to be labelled the wrong way round."""
    nll_coef: float = flag(0.0, at_least=0)
    """The c of the loss: the weight of the chosen answer's NLL."""
    lr: float = 1e-6


def example_of(row: Row, encoder: Encoder) -> Example | None:
    """Encode both sides as one example, so that they meet in one micro-batch and share their prompt."""
    first, second = encoder.sides(row)
    if first != second:
        chosen = encoder.example(first)
        rejected = chosen and encoder.example(second)
        if not chosen or not rejected:
            return None
        if [b.ids.tolist() for b in chosen.branches] != [b.ids.tolist() for b in rejected.branches]:
            is_rejected = np.repeat([False, True], [chosen.n_targets, rejected.n_targets])
            return Example([*chosen.branches, *rejected.branches]).with_target_values(is_rejected=is_rejected)
    encoder.note("dropped: equal sides")
    return None


def sides_of(pair: Example) -> list[str]:
    """Name the side of each branch, for the example that is printed at the start."""
    first_targets = np.cumsum([0, *(branch.is_target.sum() for branch in pair.branches[:-1])])
    return ["rejected" if is_rejected else "chosen" for is_rejected in pair.target_values["is_rejected"][first_targets]]


def by_side(batch: Batch, values: Tensor) -> Tensor:
    """Sum the values over the chosen and over the rejected answer: [targets] -> [pairs, 2]."""
    is_rejected = batch["is_rejected"]
    return batch.per_example(torch.stack([values * ~is_rejected, values * is_rejected], dim=1))


def pair_terms(batch: Batch, logp: Tensor, cfg: Config) -> dict[str, Tensor]:
    """Compute the loss and the other metrics, each [pairs]."""
    sums = by_side(batch, logp)
    lengths = by_side(batch, torch.ones_like(logp))
    chosen, rejected = (cfg.beta * (sums - batch.values("reference"))).T
    margin = chosen - rejected
    loss = -(1 - cfg.label_smoothing) * F.logsigmoid(margin) - cfg.label_smoothing * F.logsigmoid(-margin)
    nll = -sums[:, 0] / lengths[:, 0]
    return {
        "loss": loss + cfg.nll_coef * nll,
        "margin": margin,
        "accuracy": (1 + margin.round(decimals=4).sign()) / 2,  # a tie, as at the start, is half right
        "chosen_reward": chosen,
        "rejected_reward": rejected,
        "nll": nll,
    }


def reference_table(engine: Engine, data: ChatData, run: Run, identity: str) -> np.ndarray:
    """Compute [pairs, 2] log-probabilities, training pairs then held-out ones. The engine must not have trained yet."""
    path, stamp = run.out / REFERENCE_FILE, np.frombuffer(identity.encode(), np.uint8)
    stored = join().on_main(lambda: load(path.read_bytes()) if path.exists() else {})
    table = np.full((len(data) + len(data.held_out), 2), np.nan, np.float32)
    if np.array_equal(stored.get("identity", []), stamp):
        table[: len(stored["logp"])] = stored["logp"][: len(table)]
    # In the batches of the first epoch, so that even in bf16 the rounding is the same on both sides.
    for step in run.progress(range(run.plan.steps + 1), "reference"):
        wanted = run.plan.rows(step) if step else range(len(data), len(table))
        if rows := [row for row in wanted if np.isnan(table[row, 0])]:
            pairs = [data[row] if row < len(data) else data.held_out[row - len(data)] for row in rows]
            found = [(batch, by_side(batch, engine(batch).logp)) for batch in engine.evaluate(pairs)]
            mine = {n: sums for batch, values in found for n, sums in zip(batch.indices, values.tolist())}
            table[rows] = join().in_order(mine)
        if step == run.plan.steps or (run.cfg.save_steps and step % run.cfg.save_steps == 0):
            run.write(REFERENCE_FILE, save({"logp": table, "identity": stamp}))
    return table


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(engine: Engine, pairs: Sequence[Example], cfg: Config) -> dict[str, float]:
    metrics = Metrics()
    for batch in engine.evaluate(pairs):
        metrics.add(**pair_terms(batch, engine(batch).logp, cfg))
    return metrics.pop(per=len(pairs))


def main(cfg: Config) -> None:
    encoder = Encoder.of(cfg)
    data = ChatData(cfg, encoder, partial(example_of, encoder=encoder), sides_of)
    run = Run.open("dpo", cfg, encoder.source, data)
    model = Model.load(encoder.source, cfg, dropout=False)
    engine = Engine(model, cfg, partial(make_optimizer, cfg=cfg))
    starting_model = encoder.source.fingerprint()
    arithmetic = [str(engine.dtype), cfg.quantize, run.code_fingerprint]  # a copy may edit the model
    identity = json.dumps([starting_model, starting_model.parts, arithmetic, data.fingerprints, cfg.eval_rows])
    reference = reference_table(engine, data, run, identity)
    data.held_out[:] = [pair.with_values(reference=sums) for pair, sums in zip(data.held_out, reference[len(data) :])]
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    for step in run.remaining_steps():
        pairs = [data[row].with_values(reference=reference[row]) for row in run.plan.rows(step)]
        for batch in engine.accumulate(pairs):
            out = engine(batch)
            means = {name: term.sum() / len(pairs) for name, term in pair_terms(batch, out.logp, cfg).items()}
            loss = means.pop("loss") + out.router_loss
            engine.backward(loss)
            metrics.add(loss=loss, **means)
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
