"""Draws pictures of coloured shapes, and asks of each how many have each colour. No picture is in two files.

sft.jsonl, rl.jsonl   to train on
dev.jsonl             to choose settings by
test.jsonl            to report
blank.jsonl           the questions and answers of test.jsonl, with a white picture

python launch/experiments/counting/shapes.py --out data
"""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from common import cli, say
from common.launching import tool
from common.paths import new_folder

SIDE, CELLS = 512, 5  # the pixels of a picture's side, and the places along it
COLOURS = ("red", "green", "blue")
MOST = 5  # shapes of one colour. Every count from 0 is as likely, so guessing is right one time in six.


@dataclass(kw_only=True)
class Config:
    out: str
    train: int = 300
    """Pictures for each of the two methods."""
    test: int = 150
    seed: int = 0


def picture(counts: dict[str, int], draws: random.Random) -> Image.Image:
    image, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE / CELLS
    colours = [colour for colour, count in counts.items() for _ in range(count)]
    places = draws.sample(list(itertools.product(range(CELLS), repeat=2)), len(colours))
    for colour, place in zip(colours, places):
        x, y = ((index + draws.uniform(0.4, 0.6)) * cell for index in place)
        circle, corners = (x, y, draws.uniform(0.25, 0.38) * cell), draws.choice([3, 4, 32])
        ImageDraw.Draw(image).regular_polygon(circle, corners, draws.uniform(0, 360), fill=colour)
    return image


def rows_of(folder: Path, name: str, count: int, draws: random.Random) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    while len(rows) < count * len(COLOURS):
        counts, path = {colour: draws.randint(0, MOST) for colour in COLOURS}, f"pictures/{name}-{len(rows)}.png"
        if any(counts.values()):  # all empty pictures would be the same one
            picture(counts, draws).save(folder / path)
            question = "How many {} shapes are there? Answer with a number."
            rows += [{"image": path, "prompt": question.format(c), "answer": str(n)} for c, n in counts.items()]
    return rows


def main(cfg: Config) -> None:
    out, draws = new_folder(cfg.out), random.Random(cfg.seed)
    (out / "pictures").mkdir(parents=True)
    sizes = {"test": cfg.test, "dev": cfg.test // 3, "sft": cfg.train, "rl": cfg.train}
    sets = {name: rows_of(out, name, size, draws) for name, size in sizes.items()}
    picture({}, draws).save(out / "pictures" / "blank.png")
    sets["blank"] = [row | {"image": "pictures/blank.png"} for row in sets["test"]]
    for name, rows in sets.items():
        (out / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    say(f"wrote {len(sets)} files to {out}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
