"""Measures a micro-batch, and the building of trees, at a usual number of tokens and at ten times that.

python -m benchmarks.scaling --data train.jsonl
"""

import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import LlamaConfig

from benchmarks.harness import Record, added_peak, interleave, show, timed
from benchmarks.training import engine_for, update
from common import Batch, Example, join, launch
from data_tools import ChatData, ChatFlags, Encoder
from onepan.tree.batch import pack

VOCAB = 2048


@dataclass(kw_only=True)
class Config:
    data: str
    """A file that sft.py can read."""
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    micro_tokens: int = 4096
    rounds: int = 3


def examples_of(data: ChatData, tokens: int) -> list[Example]:
    examples: list[Example] = []
    while tokens > 0:
        branches = data[len(examples) % len(data)].branches
        examples.append(Example([b._replace(ids=b.ids % VOCAB) for b in branches]))
        tokens -= examples[-1].n_tokens
    return examples


def measure(name: str, work: Callable[[list[Example]], Any], data: ChatData, tokens: int, rounds: int) -> list[Record]:
    def seconds_and_megabytes(examples: list[Example]) -> tuple[float, float]:
        peak = added_peak()
        return timed(work, examples).seconds, peak()

    sides = {size: partial(seconds_and_megabytes, examples_of(data, size)) for size in (tokens, 10 * tokens)}
    sides[tokens]()  # to warm up
    records = []
    for size, turns in interleave(sides, rounds).items():
        seconds, megabytes = map(statistics.median, zip(*(turn.value for turn in turns)))
        records.append({"work": name, "tokens": size, "seconds": seconds, "MB": round(megabytes)})
    return records


def main(cfg: Config) -> None:
    flags = ChatFlags(model=cfg.tokenizer, data=[cfg.data], out="-", eval_rows=0)
    data = ChatData(flags, Encoder.of(flags))
    with tempfile.TemporaryDirectory() as folder:  # a small model, so that any cost beyond the linear would stand out
        body = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
        LlamaConfig(vocab_size=VOCAB, **body).save_pretrained(folder)
        engine = engine_for(folder, seed=0, micro_tokens=100 * cfg.micro_tokens)  # an update is one micro-batch

    def build_trees(examples: list[Example]) -> None:
        for indices in pack(examples, 1, cfg.micro_tokens)[0]:
            Batch([examples[n] for n in indices], indices, join().device).layout(tree=True)

    records = measure("a micro-batch", partial(update, engine), data, cfg.micro_tokens, cfg.rounds)
    show(records + measure("building trees", build_trees, data, 10**4, cfg.rounds))


if __name__ == "__main__":
    launch(main, Config)
