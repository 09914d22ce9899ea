"""For a model of each kind, an update on 16 answers to one prompt beside one on 16 answers to 16 prompts.

python -m benchmarks.shared_prompt
"""

import statistics
import tempfile
from dataclasses import dataclass, field

import numpy as np

from benchmarks.shapes import KINDS
from benchmarks.sides import now
from benchmarks.training import start
from common import Example, Flags, Source, cli
from common.console import say
from data_tools.shared.table import table
from onepan.errors import require

ANSWERS = 16


@dataclass(kw_only=True)
class Config:
    kinds: list[str] = field(default_factory=lambda: list(KINDS))
    prompt_tokens: int = 500
    answer_tokens: int = 64
    micro_tokens: int = 2048
    rounds: int = 3


def examples_of(prompts: int, cfg: Config) -> list[Example]:
    random = np.random.RandomState(0)
    starts = random.randint(0, 1000, (prompts, cfg.prompt_tokens))
    rows = [[*starts[n % prompts], *random.randint(0, 1000, cfg.answer_tokens)] for n in range(ANSWERS)]
    return [Example.of(row, first_target=cfg.prompt_tokens) for row in rows]


def measure(kind: str, cfg: Config) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        KINDS[kind]().save_pretrained(folder)
        engine = start(Source(folder, seed=0), Flags(model=folder, data=["-"], out="-", micro_tokens=cfg.micro_tokens))

    def seconds(examples: list[Example]) -> float:
        began = now()
        for batch in engine.accumulate(examples):
            engine.backward(-engine(batch, summed=True).logp)
        engine.step(0)
        return now() - began

    shared, apart = examples_of(1, cfg), examples_of(ANSWERS, cfg)
    seconds(shared)
    rounds = [(seconds(shared), seconds(apart)) for _ in range(cfg.rounds)]
    ratios = [slow / fast for fast, slow in rounds]
    fast, slow = map(statistics.median, zip(*rounds))
    speed_up = f"{statistics.median(ratios):.1f} ({min(ratios):.1f}-{max(ratios):.1f})"
    return {"model": kind, "one prompt, s": f"{fast:.2f}", "16 prompts, s": f"{slow:.2f}", "times as fast": speed_up}


def main(cfg: Config) -> None:
    require(set(cfg.kinds) <= set(KINDS), f"--kinds are {', '.join(KINDS)}")
    say(table([measure(kind, cfg) for kind in cfg.kinds]))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
