"""Direct preference optimisation (arXiv 2305.18290), with label smoothing and an NLL term.

    h    = [log p(chosen) - log p(rejected)] - [the same under the starting model]
    loss = -(1 - e) log sigmoid(beta h) - e log sigmoid(-beta h) + c x (the chosen answer's NLL per token)

Rows hold prompt/chosen/rejected, two whole conversations or transcripts, or Alpaca or ShareGPT with chosen and
rejected. The starting model's figures are computed first and kept in --out, so there is no second model.

    torchrun --nproc-per-node 8 recipes/dpo.py --model runs/sft --data pairs.jsonl --out runs/dpo
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.numpy import load, save
from torch import Tensor

from common import chat, cli, experts, files, models
from common import engine as engines
from common.examples import ChatData, ChatFlags, encoder_for
from common.export import export
from common.messages import progress, require
from common.rows import Row
from common.run import Run
from common.schedule import Plan, due
from common.tree import Batch, Example
from common.world import join, to_device
from data_tools.pairs import sides_of

FIGURES = ("loss", "margin", "accuracy", "chosen_reward", "rejected_reward", "nll")


@dataclass(kw_only=True)
class Config(ChatFlags):
    beta: float = 0.1
    label_smoothing: float = 0.0
    """The share of pairs assumed to be labelled the wrong way round."""
    nll_coef: float = 0.0
    lr: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.beta > 0, "--beta must be above 0")
        cli.between(self, 0, 0.5, "label_smoothing")
        cli.at_least(self, 0, "nll_coef")


def pair_of(row: Row, encoder: chat.Encoder, cfg: Config) -> Example | None:
    """Both sides in one example, so that they meet in one micro-batch and share their prompt."""
    first, second = sides_of(row, cfg.prompt_column)
    if first != second:
        chosen = encoder.example(first)
        rejected = chosen and encoder.example(second)
        if not chosen or not rejected:
            return None
        if [b.ids.tolist() for b in chosen.branches] != [b.ids.tolist() for b in rejected.branches]:
            return Example([*chosen.branches, *rejected.branches], split=len(chosen.branches))
    encoder.note("dropped: equal sides")
    return None


def by_side(batch: Batch, values: Tensor) -> Tensor:
    """[targets] -> [pairs, 2]: sums over the chosen and over the rejected answer."""
    slots = [2 * n + (k >= pair.split) for n, pair in enumerate(batch.examples) for k in range(len(pair.branches))]
    index = to_device(slots, values.device, torch.long)
    return values.new_zeros(2 * len(batch.examples)).index_add(0, index, batch.per_branch(values)).view(-1, 2)


def pair_figures(batch: Batch, logp: Tensor, reference: np.ndarray, cfg: Config) -> Tensor:
    """FIGURES, each summed over the batch's pairs. The first is the loss."""
    sums, lengths = by_side(batch, logp), by_side(batch, torch.ones_like(logp))
    chosen, rejected = (cfg.beta * (sums - to_device(reference, logp.device))).T
    margin, nll = chosen - rejected, -sums[:, 0] / lengths[:, 0]
    losses = -(1 - cfg.label_smoothing) * F.logsigmoid(margin) - cfg.label_smoothing * F.logsigmoid(-margin)
    accuracy = (1 + margin.round(decimals=4).sign()) / 2  # a tie, as at the start, is half right
    return torch.stack([losses + cfg.nll_coef * nll, margin, accuracy, chosen, rejected, nll]).sum(1)


def reference_logp(engine: engines.Engine, data: ChatData, plan: Plan, path: Path, identity: str) -> np.ndarray:
    """[pairs, 2] for the training pairs and then the held-out ones. The engine must still hold the starting model."""
    world, stamp = engine.world, np.frombuffer(identity.encode(), np.uint8)

    def stored() -> np.ndarray:
        found = load(path.read_bytes()) if path.exists() else {}
        empty = np.full((len(data) + len(data.held_out), 2), np.nan, np.float32)
        return found["logp"].copy() if np.array_equal(found.get("identity", []), stamp) else empty

    def keep() -> None:
        world.on_main(lambda: files.write_bytes(path, save({"logp": table, "identity": stamp})))

    def compute(rows: Sequence[int]) -> None:
        if rows := [row for row in rows if np.isnan(table[row, 0])]:
            pairs = [data[row] if row < len(data) else data.held_out[row - len(data)] for row in rows]
            sums = [(batch, by_side(batch, engine(batch).score)) for batch in engine.evaluate(pairs)]
            table[rows] = world.in_order({n: x for batch, found in sums for n, x in zip(batch.indices, found.tolist())})

    table = world.on_main(stored)
    compute(range(len(data), len(table)))
    # In the batches of the first epoch, so that even in bf16 the rounding is the same on both sides.
    for step in progress(iterable=range(1, plan.steps + 1), desc="reference", unit="step", delay=1, leave=False):
        compute(plan.rows(step))
        if due(step, engine.cfg.save_steps):
            keep()
    keep()
    return table


def main(cfg: Config) -> None:
    world = join()
    source = models.Source.of(cfg)
    encoder = encoder_for(source, cfg)
    data = ChatData(cfg, encoder, world, lambda row: pair_of(row, encoder, cfg))
    plan = Plan(cfg, world.size, data.sizes, cfg.weights)
    if cfg.dry_run:
        return
    inputs = {"model": source.fingerprint(), **data.fingerprints}
    run = Run("dpo", cfg, world, plan, inputs)
    model = models.trainable(source, cfg, world, dropout=False)
    chat.teach_stopping(model, encoder, world)
    engine = engines.start(model, cfg, world)
    identity = json.dumps([inputs, cfg.eval_rows])
    reference = reference_logp(engine, data, plan, run.out / "reference.logp", identity)

    def evaluate() -> dict[str, float]:
        if not data.held_out:
            return {}
        sums = torch.zeros(len(FIGURES), device=world.device)
        for batch in engine.evaluate(data.held_out):
            sums += pair_figures(batch, engine(batch).score, reference[len(data) :][batch.indices], cfg)
        return dict(zip(FIGURES, world.sum(*sums / len(data.held_out))))

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        rows = plan.rows(step)
        pairs = [data[row] for row in rows]
        routing = experts.Tally(cfg.balance_coef, len(pairs))
        means = torch.zeros(len(FIGURES), device=world.device)
        for batch in engine.accumulate(pairs):
            out = engine(batch)
            figures = pair_figures(batch, out.score, reference[rows][batch.indices], cfg) / len(pairs)
            figures[0] += routing.loss(out)
            engine.backward(figures[0])
            means += figures.detach()
        grad_norm = engine.step(plan.lr(step))
        logged = dict(zip(FIGURES, world.sum(*means))) | routing.figures(world)
        run.log_train(grad_norm=grad_norm, tokens=sum(pair.n_tokens for pair in pairs), **logged)
        if run.eval_due():
            run.log_eval("eval", evaluate())
        run.end_step(engine)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config)
