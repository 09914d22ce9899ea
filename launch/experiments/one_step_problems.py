"""Writes one-step word problems, for one_shot_em_base/ and self_distill/. No question is in two splits.

Each format's folder has train, dev, test and dev-4-shot.jsonl. `chat` is the question alone, for a chat template, and
its training rows have a worked answer. The other formats are for a base model.

python launch/experiments/one_step_problems.py --out problems
"""

import json
import random
from dataclasses import dataclass
from typing import NamedTuple

from common import cli
from common.launching import tool
from common.paths import new_folder
from launch.experiments.toy_tasks import GOODS, NAMES
from onepan import files

STORIES = {
    "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?": "{a} + {b} = {total}",
    "There are {a} {things} in one box and {b} in another. How many {things} are there in all?": "{a} + {b} = {total}",
    "{name} had {total} {things} and sold {b}. How many {things} are left?": "{total} - {b} = {a}",
    "{name} has {b} {things} and needs {total}. How many more {things} does {name} need?": "{total} - {b} = {a}",
    "A box holds {n} {things}. How many {things} are in {m} boxes?": "{n} * {m} = {product}",
    "{name} makes {n} {things} a day. How many {things} does {name} make in {m} days?": "{n} * {m} = {product}",
    "{name} packs {product} {things} evenly into {m} boxes. How many are in each box?": "{product} / {m} = {n}",
    "{m} friends share {product} {things} equally. How many {things} does each friend get?": "{product} / {m} = {n}",
}
FORMATS = {"chat": "{question}", "answer": "Question: {question}\nAnswer:", "sentence": "{question} The answer is"}
SIZES = {"shots": 4, "dev": 200, "test": 500, "train": 1000}


@dataclass(kw_only=True)
class Config:
    out: str


class Problem(NamedTuple):
    question: str
    equation: str

    @property
    def answer(self) -> str:
        return self.equation.split()[-1]


def problems(shuffle: random.Random) -> list[Problem]:
    found: dict[Problem, None] = {}
    while len(found) < sum(SIZES.values()):
        a, b, m, n = shuffle.randint(5, 40), shuffle.randint(2, 20), shuffle.randint(2, 9), shuffle.randint(2, 12)
        numbers = {"a": a, "b": b, "m": m, "n": n, "total": a + b, "product": m * n}
        story = shuffle.choice(list(STORIES))
        question = story.format(name=shuffle.choice(NAMES), things=shuffle.choice(GOODS), **numbers)
        found[Problem(question, STORIES[story].format(**numbers))] = None
    return shuffle.sample(list(found), len(found))


def rows_of(splits: dict[str, list[Problem]], form: str) -> dict[str, list[dict[str, str]]]:
    def asked(some: list[Problem], start: str = "") -> list[dict[str, str]]:
        return [{"prompt": start + form.format(question=one.question), "answer": one.answer} for one in some]

    shots = "".join(f"{row['prompt']} {row['answer']}\n\n" for row in asked(splits["shots"]))
    return {name: asked(splits[name]) for name in ("train", "dev", "test")} | {
        "dev-4-shot": asked(splits["dev"], shots)
    }


def main(cfg: Config) -> None:
    left = problems(random.Random(0))
    splits = {name: [left.pop() for _ in range(size)] for name, size in SIZES.items()}
    sets = {name: rows_of(splits, form) for name, form in FORMATS.items()}
    sets["chat"]["train"] = [
        {"prompt": one.question, "completion": f"{one.equation}. The answer is {one.answer}."}
        for one in splits["train"]
    ]
    with files.staged(new_folder(cfg.out)) as partial:
        for name, by_split in sets.items():
            (partial / name).mkdir()
            for split, rows in by_split.items():
                files.write_text(partial / name / f"{split}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
