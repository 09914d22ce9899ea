"""Times an update on 16 answers to one prompt beside one on 16 answers to 16 prompts, for a model of each kind.

python -m benchmarks.shared_prompt
"""

import tempfile
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from benchmarks.harness import Record, interleave, median_seconds, show, speed_up
from benchmarks.shapes import KINDS
from benchmarks.training import engine_for, update
from common import Example, launch, require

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


def measure(kind: str, cfg: Config) -> Record:
    with tempfile.TemporaryDirectory() as folder:
        KINDS[kind]().save_pretrained(folder)
        engine = engine_for(folder, seed=0, micro_tokens=cfg.micro_tokens)
    sides = {prompts: partial(update, engine, examples_of(prompts, cfg)) for prompts in (1, ANSWERS)}
    sides[1]()  # to warm up
    shared, apart = interleave(sides, cfg.rounds).values()
    seconds = {"one prompt, s": median_seconds(shared), "16 prompts, s": median_seconds(apart)}
    return {"model": kind, **seconds, "times as fast": speed_up(shared, apart)}


def main(cfg: Config) -> None:
    require(set(cfg.kinds) <= set(KINDS), f"--kinds are {', '.join(KINDS)}")
    show([measure(kind, cfg) for kind in cfg.kinds])


if __name__ == "__main__":
    launch(main, Config)
