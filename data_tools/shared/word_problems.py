"""Word problems of one or two steps, with numbers too large to work out unaided, and worked examples with the tool."""

import random
from typing import Any

from transformers.utils.chat_template_utils import get_json_schema

from data_tools.agent.calculator import calculator

NAMES = ["Ada", "Ben", "Carla", "Deniz", "Emma", "Farid", "Grace", "Hiro", "Ines", "Jon", "Kofi", "Lena"]
THINGS = ["apples", "stamps", "coins", "nails", "beads", "cards", "bricks", "seeds", "shells", "tickets"]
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


def _problem(shuffle: random.Random) -> tuple[str, str]:
    a, b, m, n = shuffle.randint(1000, 9999), shuffle.randint(100, 999), shuffle.randint(12, 99), shuffle.randint(2, 9)
    words = {"name": shuffle.choice(NAMES), "things": shuffle.choice(THINGS)}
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
    """`dev` is for choosing settings, and `eval` for the result. No two problems have the same arithmetic."""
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
