"""Measures memory on long examples: alone that of attention, and on several ranks that of --context-parallel.

python -m benchmarks.long_context
torchrun --nproc-per-node 2 -m benchmarks.long_context
"""

import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from benchmarks.harness import added_peak, show
from benchmarks.shapes import KINDS
from benchmarks.training import engine_for, update
from common import Example, join, launch
from onepan.tree.layout import as_tree
from onepan.tree.sdpa import Rules

HEADS, KEY_HEADS, WIDTH = 8, 2, 64
BRANCHES = "two branches on a long prefix"
CASES: dict[str, dict[str, Any]] = {
    "plain": {},
    "soft cap": {"softcap": 50.0},
    "window of 1,024": {"window": 1024},
    "chunks of 1,024": {"chunk": 1024},
    "sinks": {"sinks": torch.zeros(HEADS)},
    BRANCHES: {},
}


@dataclass(kw_only=True)
class Config:
    lengths: list[int] = field(default_factory=lambda: [2000, 20000])
    """For attention."""
    tokens: int = 16384
    """Of the example that is split."""
    kinds: list[str] = field(default_factory=lambda: ["llama"])


def attention_megabytes(case: str, length: int) -> float:
    """Measure one layer's forward and backward pass, without its inputs."""
    device, fork = join().device, length * 3 // 5
    ends = np.arange(fork, length).reshape(2, -1) if case == BRANCHES else [np.arange(fork, length)]
    attention = as_tree(Example.of(*([*range(fork), *end] for end in ends)).branches).attention
    assert attention
    q, k, v = (torch.randn(1, n, length, WIDTH, device=device, requires_grad=True) for n in (HEADS, *[KEY_HEADS] * 2))
    rules = replace(Rules(None, 0.0, None, None), **CASES[case])
    if rules.sinks is not None:
        rules = replace(rules, sinks=rules.sinks.to(device))
    peak = added_peak()
    attention(q, k, v, rules).sum().backward()
    return peak()


def activation_megabytes(folder: str, tokens: int, split: int) -> float:
    """Measure the most that an update adds on any rank. Without a split, one rank has the whole example."""
    engine, ids = engine_for(folder, seed=0, context_parallel=split), np.random.RandomState(0).randint(0, 1000, tokens)
    update(engine, [Example.of(ids[:64])])  # which makes the optimizer's state
    peak = added_peak()
    update(engine, [Example.of(ids)])
    return max(join().gather(peak()))


def main(cfg: Config) -> None:
    ranks, lines = join().size, []
    if ranks == 1:
        for case in CASES:
            attention_megabytes(case, 2000)  # so that no library is set up while it is measured
            found = {f"MB at {length:,}": f"{attention_megabytes(case, length):,.0f}" for length in cfg.lengths}
            lines.append({"attention": case, **found})
    for kind in cfg.kinds if ranks > 1 else ():
        with tempfile.TemporaryDirectory() as folder:
            KINDS[kind]().save_pretrained(folder)
            whole, split = (activation_megabytes(folder, cfg.tokens, n) for n in (1, ranks))
        line = {"model": kind, "MB on one rank": f"{whole:,.0f}", f"on each of {ranks}": f"{split:,.0f}"}
        lines.append(line | {"share": f"{split / whole:.0%}"})
    show(lines)


if __name__ == "__main__":
    launch(main, Config)
