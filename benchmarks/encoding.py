"""Measures the encoding of a large fine-tuning set: its rate, a second start, a rank's memory, and long rows.

python -m benchmarks.encoding --data train.jsonl --beside OTHER_CHECKOUT
"""

import gzip
import json
import os
import random
import string
import tempfile
import threading
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import ROOT, Record, host_megabytes, in_new_process, interleave, show, timed
from common import Plan, join, launch
from data_tools import ChatData, Encoder
from recipes import sft


@dataclass(kw_only=True)
class Config:
    data: str
    """A JSONL file with question and answer, such as GSM8K's. Its rows are repeated, each time with other digits."""
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows: int = 1_000_000
    long_rows: int = 300
    """Of 7 MB each, in a gzip."""
    beside: str | None = None
    """Another checkout of onepan, which takes turns with this one."""
    rounds: int = 2


def write_rows(path: Path, data: str, count: int) -> Path:
    found = [json.loads(line) for line in Path(data).read_text().splitlines()]
    draws = random.Random(0)
    with path.open("w") as file:
        for n in range(count):
            digits = str.maketrans(string.digits, "".join(draws.sample(string.digits, 10)))
            print(json.dumps({name: text.translate(digits) for name, text in found[n % len(found)].items()}), file=file)
    return path


def write_long_rows(path: Path, count: int) -> Path:
    with gzip.open(path, "wt") as file:
        for n in range(count):
            print(json.dumps({"text": f"Count to {n}. " + "one two three " * 500_000}), file=file)
    return path


def read(model: str, path: str) -> Record:
    """Read a file as sft.py does, and return what the slowest and the largest rank measure.

    Memory is the private part, which has to be polled: the ranks share the pages of mapped files.
    """
    world, cfg = join(), sft.Config(model=model, data=[path], out="-")
    encoder = Encoder.of(cfg)
    private = [host_megabytes("RssAnon")]

    def poll() -> None:
        while True:
            private.append(host_megabytes("RssAnon"))
            time.sleep(0.05)

    threading.Thread(target=poll, daemon=True).start()
    reading, data = timed(ChatData, cfg, encoder)
    planning, plan = timed(Plan, cfg, world.size, data.sizes)
    for step in range(1, min(plan.steps, 100) + 1):
        for row in plan.rows(step):
            data[row]
    added = max(host_megabytes("RssAnon"), *private) - private[0]
    seconds, megabytes = map(max, zip(*world.gather((reading + planning, added))))
    count = len(data) + len(data.held_out)
    return {"rows": count, "data, s": seconds, "rows a second": round(count / seconds), "peak MB": round(megabytes)}


def main(cfg: Config) -> None:
    def measure(name: str, data: Path, checkout: Path = ROOT, cache: str = "", ranks: int = 1) -> Record:
        with patch.dict(os.environ, ONEPAN_CACHE=cache or tempfile.mkdtemp(dir=folder)):
            seconds, record = timed(in_new_process, read, cfg.tokenizer, str(data), checkout=checkout, ranks=ranks)
        return {"start": name, **record, "command, s": seconds}

    with tempfile.TemporaryDirectory() as folder:
        tenth = write_rows(Path(folder, "tenth.jsonl"), cfg.data, cfg.rows // 10)
        checkouts = {"first": ROOT} | ({"first, other checkout": Path(cfg.beside).absolute()} if cfg.beside else {})
        sides = {name: partial(measure, name, tenth, checkout) for name, checkout in checkouts.items()}
        records = [turn.value for turns in interleave(sides, cfg.rounds).values() for turn in turns]
        whole, cache = write_rows(Path(folder, "whole.jsonl"), cfg.data, cfg.rows), f"{folder}/cache"
        if cfg.beside:
            records.append(measure("first, other checkout", whole, Path(cfg.beside).absolute()))
        for name, ranks in (("first", 1), ("second", 1), ("second, 2 ranks", 2)):
            records.append(measure(name, whole, cache=cache, ranks=ranks))
        long = write_long_rows(Path(folder, "long.jsonl.gz"), cfg.long_rows)
        show([*records, measure("first, rows of 7 MB", long)])


if __name__ == "__main__":
    launch(main, Config)
