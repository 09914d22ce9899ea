"""Two generated tasks: sentences, which have many right answers, and word problems that need a calculator."""

import itertools
import random
import re
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from data_tools.agent.calculator import calculator

PEOPLE = "Anna Boris Carla David Elena Farid Greta Hugo Irene Jamal Karin Lucas Maria Nadia Oscar Priya Rosa Simon"
THINGS = "anchor basket candle drum engine flute guitar hammer jacket kettle ladder mirror needle pillow rocket saddle"
CHOICES = {
    "when": ["Yesterday", "Today", "Last week", "Last night", "On Monday", "On Friday"],
    "verb": ["found", "fixed", "bought", "borrowed", "painted", "packed", "sold", "stored"],
    "quality": ["old", "new", "green", "grey", "small", "shiny", "heavy", "broken"],
    "where": ["in the garden", "in the kitchen", "at the market", "at home", "near the river", "behind the school"],
}
FORMS = [
    "{when} {person} {verb} the {quality} {thing} {where}.",
    "{when} the {quality} {thing} was {verb} by {person} {where}.",
    "{person} {verb} the {thing} {where} because it was {quality}.",
]

NAMES = ["Ada", "Ben", "Carla", "Deniz", "Emma", "Farid", "Grace", "Hiro", "Ines", "Jon", "Kofi", "Lena"]
GOODS = ["apples", "stamps", "coins", "nails", "beads", "cards", "bricks", "seeds", "shells", "tickets"]
# Each story, and its arithmetic. The numbers a and b are large, and m and n are small.
STORIES = {
    "{name} has {a} {things} and buys {b} more. How many does {name} have now?": "{a} + {b}",
    "{name} had {total} {things} and sold {b}. How many are left?": "{total} - {b}",
    "After selling {b} {things}, {name} has {a} left. How many were there at first?": "{a} + {b}",
    "{name} has {b} {things} and needs {total}. How many are missing?": "{total} - {b}",
    "A box holds {a} {things}. How many are in {m} boxes?": "{a} * {m}",
    "{name} packs {product} {things} evenly into {m} boxes. How many are in each box?": "{product} / {m}",
    "Each box takes {m} {things}. How many boxes does {name} need for {product} {things}?": "{product} / {m}",
    "{name} has {m} boxes of {a} {things}, and {b} loose ones. How many is that in all?": "{m} * {a} + {b}",
    "{name} buys {m} boxes of {a} {things} and gives {b} away. How many are left?": "{m} * {a} - {b}",
    "{name} makes {a} {things} each morning and {b} each evening. How many in {m} days?": "({a} + {b}) * {m}",
    "{name} has {total} {things}, and gives {n} to each of {m} friends. How many are left?": "{total} - {n} * {m}",
    "{name} has {total} {things}, loses {b}, and then finds {m}. How many are there now?": "{total} - {b} + {m}",
}
SIZES = {"eval": 200, "dev": 200, "sft": 1000, "rl": 4000}


def is_valid(prompt: str, sentence: str) -> bool:
    person, thing = map(re.escape, prompt.split(", "))
    choices = {name: f"({'|'.join(words)})" for name, words in CHOICES.items()}
    patterns = (form.replace(".", r"\.").format(person=person, thing=thing, **choices) for form in FORMS)
    return any(re.fullmatch(pattern, sentence) for pattern in patterns)


def sentences(shuffle: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Make the sentence task's splits. No pair of a person and a thing is in two of train, dev and eval."""

    def row(person: str, thing: str) -> dict[str, str]:
        choices = {name: shuffle.choice(words) for name, words in CHOICES.items()}
        sentence = shuffle.choice(FORMS).format(person=person, thing=thing, **choices)
        return {"prompt": f"{person}, {thing}", "completion": sentence}

    pairs = list(itertools.product(PEOPLE.split(), THINGS.split()))
    shuffle.shuffle(pairs)
    splits = {"eval": (pairs[:25], 500), "dev": (pairs[25:50], 500), "train": (pairs[50:], 50_000)}
    sets = {name: [row(*shuffle.choice(some)) for _ in range(count)] for name, (some, count) in splits.items()}
    return sets | {"text": [{"text": row["completion"]} for row in sets["train"][:100]]}


def _problem(shuffle: random.Random) -> tuple[str, str]:
    a, b, m, n = shuffle.randint(1000, 9999), shuffle.randint(100, 999), shuffle.randint(12, 99), shuffle.randint(2, 9)
    words = {"name": shuffle.choice(NAMES), "things": shuffle.choice(GOODS)}
    numbers = {"a": a, "b": b, "m": m, "n": n, "total": a + b, "product": a * m}
    story = shuffle.choice(list(STORIES))
    return story.format(**words, **numbers), STORIES[story].format(**numbers)


def _worked(question: str, expression: str) -> dict[str, Any]:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    messages = [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": calculator(expression)},
        {"role": "assistant", "content": f"Answer: {calculator(expression)}"},
    ]
    return {"messages": messages, "tools": [get_json_schema(calculator)]}


def word_problems(shuffle: random.Random) -> dict[str, list[dict[str, Any]]]:
    """Make word problems, no two with the same arithmetic. `dev` is for choosing settings, `eval` for the result."""
    questions: dict[str, str] = {}
    while len(questions) < sum(SIZES.values()):
        question, expression = _problem(shuffle)
        questions.setdefault(expression, question)
    sets = {}
    for name, size in SIZES.items():
        some = [questions.popitem() for _ in range(size)]
        if name == "sft":
            sets[name] = [_worked(question, expression) for expression, question in some]
        else:
            sets[name] = [{"prompt": question, "answer": calculator(expression)} for expression, question in some]
    return sets
