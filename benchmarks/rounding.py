"""Measures the share of a bf16 update that goes to rounding the masters, under each engine. See docs/bf16.md.

python -m benchmarks.rounding --data train.jsonl
"""

from dataclasses import dataclass, field

from benchmarks.harness import Record, Stopwatch, show, timed
from benchmarks.training import engine_for, update
from common import Example, Plan, launch
from data_tools import ChatData, ChatFlags, Encoder


@dataclass(kw_only=True)
class Config:
    data: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    engines: list[str] = field(default_factory=lambda: ["ddp", "fsdp", "zero2", "zero3"])
    global_batch: int = 8
    updates: int = 8
    """That are timed, after one that is not."""


def measure(model: str, name: str, updates: list[list[Example]]) -> Record:
    engine, rounding = engine_for(model, engine=name, dtype="bf16"), Stopwatch()
    warm_up, *counted = updates
    update(engine, warm_up, engine.cfg.lr)
    rounding.watch(engine.backend, "_lend_rounded" if name.startswith("zero") else "_round_masters")
    seconds = sum(timed(update, engine, examples, engine.cfg.lr).seconds for examples in counted)
    return {"engine": name, "update, s": seconds / len(counted), "rounding": f"{rounding.pop() / seconds:.1%}"}


def main(cfg: Config) -> None:
    flags = ChatFlags(model=cfg.model, data=[cfg.data], out="-", global_batch=cfg.global_batch)
    data = ChatData(flags, Encoder.of(flags))
    plan = Plan(flags, 1, data.sizes)
    updates = [[data[row] for row in plan.rows(step)] for step in range(1, cfg.updates + 2)]
    show([measure(cfg.model, name, updates) for name in cfg.engines])


if __name__ == "__main__":
    launch(main, Config)
