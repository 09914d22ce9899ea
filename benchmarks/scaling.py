"""Time and memory at ten times the usual --micro-tokens and ten times the rows, and the cost of building trees.

python -m benchmarks.scaling --data train.jsonl
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import LlamaConfig

from benchmarks.peak import Peak
from benchmarks.training import start
from common import Batch, Example, Source, cli
from common.console import say
from common.schedule import Plan
from common.world import join
from data_tools import ChatData, ChatFlags, Encoder
from data_tools.shared.table import table
from onepan.tree.batch import pack


@dataclass(kw_only=True)
class Config:
    data: str
    """A JSONL file that sft.py can read."""
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    micro_tokens: int = 4096
    rows: int = 2000
    rounds: int = 2


def compare(
    name: str, size: int, work: Callable[[int], Callable[[], Any]], rounds: int, on_host: bool
) -> dict[str, Any]:
    def measure(amount: int) -> tuple[float, float]:
        ready, peak, began = work(amount), Peak(on_host), time.perf_counter()
        ready()
        return time.perf_counter() - began, peak.megabytes()

    work(size)()
    found = [(*measure(size), *measure(10 * size)) for _ in range(rounds)]
    seconds, megabytes, more_seconds, more_megabytes = map(statistics.median, zip(*found))
    usual, tenfold = f"{seconds:.3g} s, {megabytes:,.0f} MB", f"{more_seconds:.3g} s, {more_megabytes:,.0f} MB"
    return {"work": name, "size": size, "usual": usual, "ten times": tenfold, "time": f"x {more_seconds / seconds:.1f}"}


def main(cfg: Config) -> None:
    world, flags = join(), ChatFlags(model=cfg.tokenizer, data=[cfg.data], out="-", eval_rows=0)
    encoder, lines = Encoder.of(flags), Path(cfg.data).read_text().splitlines()
    with tempfile.TemporaryDirectory() as folder:

        def read(count: int) -> ChatData:
            os.environ["ONEPAN_CACHE"] = tempfile.mkdtemp(dir=folder)  # so that every round encodes
            with open(f"{folder}/rows.jsonl", "w") as file:
                file.writelines(lines[n % len(lines)] + "\n" for n in range(count))
            with contextlib.redirect_stdout(io.StringIO()):
                data = ChatData(replace(flags, data=[file.name]), encoder)
            Plan(flags, 1, data.sizes).rows(1)
            return data

        records = [compare("encoding, rows", cfg.rows, lambda n: partial(read, n), cfg.rounds, True)]
        data = read(cfg.rows)
        # A small model, so that any cost beyond the linear would stand out.
        body = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
        LlamaConfig(vocab_size=2048, **body).save_pretrained(folder)
        engine = start(Source(folder, seed=0), flags)

        def examples_of(tokens: int) -> list[Example]:
            examples: list[Example] = []
            total = 0
            while total < tokens:
                examples.append(Example([b._replace(ids=b.ids % 2048) for b in data[len(examples)].branches]))
                total += examples[-1].n_tokens
            return examples

        def update(examples: list[Example]) -> None:
            engine.micro_tokens = sum(example.n_tokens for example in examples)
            for batch in engine.accumulate(examples):
                engine.backward(-engine(batch, summed=True).score)
            engine.step(0)

        def build(examples: list[Example]) -> None:
            for indices in pack(examples, 1, cfg.micro_tokens)[0]:
                Batch([examples[n] for n in indices], indices, world.device).layout(tree=True)

        records += [
            compare("a micro-batch, tokens", cfg.micro_tokens, lambda n: partial(update, examples_of(n)), 3, False),
            compare("building trees, tokens", 10**4, lambda n: partial(build, examples_of(n)), 3, True),
        ]
    say(table(records))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
