"""Counts how often a model has raised a pair's chosen answer more than its rejected one, which is DPO's accuracy.

python launch/experiments/kto/pair_accuracy.py --model runs/kto --reference runs/sft --data pairs.jsonl
"""

from dataclasses import dataclass

import torch

from benchmarks.harness import show
from common import Engine, Model, Source, launch
from data_tools import ChatFlags, Encoder
from data_tools.chat import shapes
from data_tools.rows import rows
from recipes import dpo


@dataclass(kw_only=True)
class Config:
    model: str
    reference: str
    data: list[str]


def main(cfg: Config) -> None:
    flags = ChatFlags(model=cfg.model, data=cfg.data, out="unused")
    encoder = Encoder(Source(cfg.model).tokenizer)
    pairs = [pair for row in rows.read(cfg.data, shapes.COLUMNS) if (pair := dpo.example_of(row, encoder))]

    def logps(name: str) -> torch.Tensor:
        engine, sums = Engine(Model.frozen(Source(name), flags), flags), torch.empty(len(pairs), 2)
        for batch in engine.evaluate(pairs):
            sums[batch.indices] = dpo.by_side(batch, engine(batch).logp).cpu()
        return sums

    start = logps(cfg.reference)
    is_rejected = [torch.tensor(pair.target_values["is_rejected"]) for pair in pairs]
    scores = {
        "the longer answer": torch.tensor([[(~side).sum(), side.sum()] for side in is_rejected]),
        "the likelier answer, untrained": start,
        "the answer that training raised more": logps(cfg.model) - start,
    }
    accuracy = {rule: ((1 + (x[:, 0] - x[:, 1]).sign()) / 2).mean().item() for rule, x in scores.items()}
    show([{"picking": rule, "pairs": len(pairs), "accuracy": share} for rule, share in accuracy.items()])


if __name__ == "__main__":
    launch(main, Config)
