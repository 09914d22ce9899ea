"""Measures what models have forgotten: on other rows' answers, their loss and their KL from the starting model.

python launch/experiments/self_distill/drift.py --start runs/start --models runs/a runs/b --data other.jsonl
"""

from dataclasses import dataclass

from benchmarks.harness import show
from common import Engine, Model, Source, launch
from data_tools import Encoder
from data_tools.chat import shapes
from data_tools.rows import rows
from recipes import distill


@dataclass(kw_only=True)
class Config:
    start: str
    models: list[str]
    data: list[str]


def main(cfg: Config) -> None:
    flags = distill.Config(model=cfg.start, teacher=cfg.start, data=cfg.data, out="unused")
    source = Source(cfg.start)
    encoder = Encoder(source.tokenizer, source.context)
    chats = (encoder.conversation(row) for row in rows.read(cfg.data, shapes.COLUMNS))
    examples = list(filter(None, map(encoder.example, chats)))
    start = Engine(Model.frozen(source, flags), flags)
    records = []
    for name in cfg.models:
        engine = Engine(Model.frozen(Source(name), flags), flags)
        found = distill.evaluate(engine, start, examples, source.vocab_size, flags)
        records.append({"model": name, "loss": found["cross_entropy"], "KL from the start": found["kl"]})
    show(records)


if __name__ == "__main__":
    launch(main, Config)
