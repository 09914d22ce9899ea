"""Memory on long examples. Alone it measures attention, and on several ranks --context-parallel.

python -m benchmarks.long_context
torchrun --nproc-per-node 2 -m benchmarks.long_context
"""

import tempfile
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from benchmarks.peak import Peak
from benchmarks.shapes import KINDS
from benchmarks.training import start
from common import Example, Flags, Source, cli, join
from common.console import say
from data_tools.shared.table import table
from onepan.tree.example import branch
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
    """Of one layer's forward and backward pass, without its inputs."""
    device, fork = join().device, length * 3 // 5
    ends = np.arange(fork, length).reshape(2, -1) if case == BRANCHES else [np.arange(fork, length)]
    attention = as_tree([branch([*range(fork), *end]) for end in ends]).attention
    assert attention
    q, k, v = (torch.randn(1, n, length, WIDTH, device=device, requires_grad=True) for n in (HEADS, *[KEY_HEADS] * 2))
    rules = replace(Rules(0, None, 0.0, None, None), **CASES[case])
    if rules.sinks is not None:
        rules = replace(rules, sinks=rules.sinks.to(device))
    peak = Peak()
    attention(q, k, v, rules).sum().backward()
    return peak.megabytes()


def activation_megabytes(folder: str, tokens: int, split: int) -> float:
    """The most that a forward and backward pass add on any rank. Without a split, one rank has the whole example."""
    engine = start(Source(folder, seed=0), Flags(model=folder, data=["-"], out="-", context_parallel=split))

    def update(length: int) -> None:
        for batch in engine.accumulate([Example.of(np.random.RandomState(0).randint(0, 1000, length))]):
            engine.backward(-engine(batch, summed=True).logp)
        engine.step(0)

    update(64)  # which makes the optimizer's state
    peak = Peak()
    update(tokens)
    return max(join().gather(peak.megabytes()))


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
    say(table(lines))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
