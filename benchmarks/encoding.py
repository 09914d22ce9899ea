"""Encoding a large fine-tuning set: its rate, a second start, the memory of a rank, and long chats and rows.

python -m benchmarks.encoding --data train.jsonl --beside OTHER_CHECKOUT
"""

import gzip
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import cli
from common.console import say
from data_tools import ChatFlags, Encoder, Row
from data_tools.shared.table import table

ROOT = Path(__file__).parents[1]


@dataclass(kw_only=True)
class Config:
    data: str
    """A JSONL file with question and answer, such as GSM8K's. Its rows are repeated, each time with other digits."""
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows: int = 1_000_000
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


def write_long_rows(path: Path) -> Path:
    with gzip.open(path, "wt") as file:
        for n in range(300):
            print(json.dumps({"text": f"Count to {n}. " + "one two three " * 500_000}), file=file)
    return path


def start(cfg: Config, data: Path, cache: Path, checkout: Path = ROOT, ranks: int = 1) -> dict[str, Any]:
    """What the slowest and the largest rank measure, in new processes, and the seconds of the whole command."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)] if ranks > 1 else []
    command = [sys.executable, *launcher, str(ROOT / "benchmarks" / "one_start.py"), cfg.tokenizer, str(data)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "ONEPAN_CACHE": str(cache)}
    began = time.perf_counter()
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return dict(json.loads(printed.splitlines()[-1])) | {"command, s": time.perf_counter() - began}


def long_chat(cfg: Config, turns: int) -> float:
    encoder = Encoder.of(ChatFlags(model=cfg.tokenizer, data=["-"], out="-"))
    encoder.max_length = 2**24  # so that every turn is encoded
    lines = Path(cfg.data).read_text().splitlines()[: turns // 2]
    texts = [json.loads(line)[name] for line in lines for name in ("question", "answer")]
    row = Row("a chat", [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)])
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        encoder.example(encoder.conversation(row))
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)


def main(cfg: Config) -> None:
    records = []

    def measure(name: str, *args: Any, **options: Any) -> None:
        records.append({"start": name, **start(cfg, *args, **options)})
        say(str(records[-1]))

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        tenth = write_rows(folder / "tenth.jsonl", cfg.data, cfg.rows // 10)
        for n in range(cfg.rounds):
            if cfg.beside:
                measure("first, other checkout", tenth, folder / f"other-{n}", Path(cfg.beside).absolute())
            measure("first", tenth, folder / f"cache-{n}")
        whole = write_rows(folder / "whole.jsonl", cfg.data, cfg.rows)
        if cfg.beside:
            measure("first, other checkout", whole, folder / "other", Path(cfg.beside).absolute())
        measure("first", whole, folder / "cache")
        measure("second", whole, folder / "cache")
        measure("second, 2 ranks", whole, folder / "cache", ranks=2)
        measure("first, rows of 7 MB", write_long_rows(folder / "long.jsonl.gz"), folder / "cache")
    say(table(records))
    say(", ".join(f"a chat of {turns} turns: {long_chat(cfg, turns):.3f} s" for turns in (400, 800)))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
