"""The share of a bf16 update that goes to rounding the masters, under each engine. docs/bf16.md has the results.

python -m benchmarks.rounding --data train.jsonl
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from common import Engine, Model, Plan, cli, say
from data_tools import ChatData, Encoder
from data_tools.shared.table import table
from recipes import sft


@dataclass(kw_only=True)
class Config:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engines: list[str] = field(default_factory=lambda: ["ddp", "fsdp", "zero2", "zero3"])
    global_batch: int = 8
    updates: int = 8


def timed(work: Callable[..., None], seconds: list[float], *arguments: Any) -> None:
    start = time.perf_counter()
    work(*arguments)
    seconds.append(time.perf_counter() - start)


def update(engine: Engine, examples: list) -> None:
    for batch in engine.accumulate(examples):
        engine.backward(-engine(batch, summed=True).logp / sum(example.n_targets for example in examples))
    engine.step(engine.cfg.lr)


def measure(flags: sft.Config, encoder: Encoder, data: ChatData, updates: int) -> dict[str, Any]:
    """The first update is not counted."""
    engine = Engine(Model.load(encoder.source, flags), flags, partial(sft.make_optimizer, cfg=flags))
    plan, rounding, whole, in_rounding = Plan(flags, 1, data.sizes), list[float](), list[float](), list[float]()
    name = "_lend_rounded" if flags.engine.startswith("zero") else "_round_masters"
    setattr(engine.backend, name, partial(timed, getattr(engine.backend, name), rounding))
    for step in range(1, updates + 2):
        timed(update, whole, engine, [data[row] for row in plan.rows(step)])
        in_rounding.append(sum(rounding))
        rounding.clear()
    return {
        "engine": flags.engine,
        "update, s": statistics.fmean(whole[1:]),
        "rounding, s": statistics.fmean(in_rounding[1:]),
        "share": sum(in_rounding[1:]) / sum(whole[1:]),
    }


def main(cfg: Config) -> None:
    flags = sft.Config(model=cfg.model, data=[cfg.data], out="unused", dtype="bf16", global_batch=cfg.global_batch)
    encoder = Encoder.of(flags)
    data = ChatData(flags, encoder)
    say(table([measure(replace(flags, engine=name), encoder, data, cfg.updates) for name in cfg.engines]))  # type: ignore[arg-type]


if __name__ == "__main__":
    cli.launch(main, Config)
