"""Writes generated tasks, small enough to learn on a CPU. No held-out question is in any other file.

numbers     six-digit numbers in words, for seminat_demo/
sentences   a sentence about a person and a thing, with many right answers, for seminat_sentences/
arithmetic  sums, in the files that launch/pipeline.sh reads
words       word problems whose numbers need a calculator, for calculator/

python launch/experiments/toy_data.py --task arithmetic --out data
"""

import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from common import cli, say
from common.launching import tool
from common.paths import new_folder
from launch.experiments.toy_tasks import sentences, word_problems
from onepan import files

Rows = list[dict[str, Any]]
Pair = tuple[int, int]

_SMALL = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
SMALL = ["", *_SMALL.split(), "eighteen", "nineteen"]
TENS = ["", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]


@dataclass(kw_only=True)
class Config:
    task: Literal["numbers", "sentences", "arithmetic", "words"]
    out: str
    seed: int = 0


def in_words(number: int) -> str:
    for unit, name in ((1000, "thousand"), (100, "hundred")):
        if number >= unit:
            return f"{in_words(number // unit)} {name} {in_words(number % unit)}".strip()
    return SMALL[number] if number < 20 else f"{TENS[number // 10]} {SMALL[number % 10]}".strip()


def numbers(shuffle: random.Random) -> dict[str, Rows]:
    rows = [{"prompt": str(n), "completion": in_words(n)} for n in shuffle.sample(range(10**5, 10**6), 40_500)]
    return {"train": rows[500:], "eval": rows[:500], "text": [{"text": row["completion"]} for row in rows[500:600]]}


def working(a: int, b: int, carries: bool = True) -> str:
    """Write out a sum: the units, and then the tens with any carry."""
    units = a % 10 + b % 10
    carry = units // 10 * carries
    return f"{a % 10}+{b % 10}={units},{a // 10}+{b // 10}+{carry}={a // 10 + b // 10 + carry}"


def careless_reply(a: int, b: int, shuffle: random.Random) -> str:
    """Write a reply that drops the carry two times in three, which leaves reinforcement learning something to fix."""
    steps = working(a, b, carries=shuffle.random() < 1 / 3)
    return f"<think>{steps}</think><answer>{steps.rpartition('=')[2]}{(a + b) % 10}</answer>"


def reply(a: int, b: int, think: bool, slip: int = 0) -> str:
    return f"<think>{working(a, b) * think}</think><answer>{a + b + slip}</answer>"


def stages(pairs: Sequence[Pair], shuffle: random.Random, repeats: int) -> dict[str, Rows]:
    def documents(length: int) -> Rows:
        drawn = [pair for _ in range(repeats) for pair in shuffle.sample(pairs, len(pairs))]
        lines = [
            f"What is {a}+{b}? {a + b}." if shuffle.random() < 0.8 else f"{a}+{b}: {working(a, b)}." for a, b in drawn
        ]
        return [{"text": "\n".join(lines[at : at + length])} for at in range(0, len(lines), length)]

    modes = [
        (f"What is {a}+{b}? {'/think' if think else '/no think'}", a, b, think)
        for a, b in pairs
        for think in (True, False)
    ]
    mixed = [{"prompt": prompt, "completion": reply(a, b, think)} for prompt, a, b, think in modes]
    preferences = []
    for prompt, a, b, think in modes:
        slip = shuffle.choice([0, 1, -1, 10, -10])  # a wrong sum, or the right one in the wrong mode
        preferences.append(
            {"prompt": prompt, "chosen": reply(a, b, think), "rejected": reply(a, b, think == bool(slip), slip)}
        )
    return {
        "pretrain": documents(4),
        "long": documents(24),
        "reasoning": [{"prompt": f"What is {a}+{b}?", "completion": careless_reply(a, b, shuffle)} for a, b in pairs],
        "rl": [{"prompt": f"What is {a}+{b}?", "answer": str(a + b)} for a, b in pairs],
        "mixed": mixed,
        "dpo": preferences,
        "distill": mixed,
    }


def arithmetic(shuffle: random.Random) -> dict[str, Rows]:
    unordered = list(itertools.combinations_with_replacement(range(10, 100), 2))
    shuffle.shuffle(unordered)  # b+a would give a+b away
    train = sorted({ordered for pair in unordered[200:] for ordered in (pair, pair[::-1])})
    held_out = [shuffle.choice([pair, pair[::-1]]) for pair in unordered[:200]]
    sets = stages(shuffle.sample(train, len(train)), shuffle, repeats=4)
    return sets | {f"{name}.eval": rows for name, rows in stages(held_out, shuffle, repeats=2).items()}


def main(cfg: Config) -> None:
    out = new_folder(cfg.out)
    tasks = {"numbers": numbers, "sentences": sentences, "arithmetic": arithmetic, "words": word_problems}
    sets = tasks[cfg.task](random.Random(cfg.seed))
    with files.staged(out) as partial:
        for name, rows in sets.items():
            files.write_text(partial / f"{name}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    say(f"wrote {len(sets)} files to {out}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
