"""A task with many right answers: given a person and a thing, write a sentence about them from word lists."""

import itertools
import random
import re
from typing import Any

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


def is_valid(prompt: str, sentence: str) -> bool:
    person, thing = map(re.escape, prompt.split(", "))
    choices = {name: f"({'|'.join(words)})" for name, words in CHOICES.items()}
    patterns = (form.replace(".", r"\.").format(person=person, thing=thing, **choices) for form in FORMS)
    return any(re.fullmatch(pattern, sentence) for pattern in patterns)


def sentences(shuffle: random.Random) -> dict[str, list[dict[str, Any]]]:
    """No pair of a person and a thing is in two of train, dev and eval."""

    def row(person: str, thing: str) -> dict[str, str]:
        choices = {name: shuffle.choice(words) for name, words in CHOICES.items()}
        sentence = shuffle.choice(FORMS).format(person=person, thing=thing, **choices)
        return {"prompt": f"{person}, {thing}", "completion": sentence}

    pairs = list(itertools.product(PEOPLE.split(), THINGS.split()))
    shuffle.shuffle(pairs)
    splits = {"eval": (pairs[:25], 500), "dev": (pairs[25:50], 500), "train": (pairs[50:], 50_000)}
    sets = {name: [row(*shuffle.choice(some)) for _ in range(count)] for name, (some, count) in splits.items()}
    return sets | {"text": [{"text": row["completion"]} for row in sets["train"][:100]]}
