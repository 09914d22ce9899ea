"""Models with different tokenizers on one text: the tokens that it takes, and the bytes a second that each writes.

python benchmarks/bytes_per_second.py --models runs/original runs/swapped --data held_out.jsonl
"""

import statistics
import time
from dataclasses import dataclass
from typing import Literal

from common import cli
from common.console import say
from data_tools.rows import documents
from data_tools.shared.inference import Sampler, SamplingFlags
from data_tools.shared.table import table
from onepan.weights import vocab

PROMPT_WORDS = 12


@dataclass(kw_only=True)
class Config:
    models: list[str]
    """The ratios are to the first."""
    data: list[str]
    limit: int = 8
    """The first words of this many documents are continued, together and at temperature 1."""
    max_new_tokens: int = 64
    rounds: int = 3
    dtype: Literal["auto", "fp32", "bf16"] = "auto"


def bytes_per_second(sampler: Sampler, prompts: list[str], key: int) -> float:
    ids = [sampler.tokenizer.encode(prompt) for prompt in prompts]
    start = time.perf_counter()
    samples = sampler.sample(ids, key=key)
    seconds = time.perf_counter() - start
    token_bytes = vocab.token_bytes(sampler.tokenizer)
    return sum(len(token_bytes[token]) for sample in samples for token in sample.ids) / seconds


def main(cfg: Config) -> None:
    texts = [piece.text for piece in documents.read(cfg.data, None)]
    prompts = [" ".join(text.split()[:PROMPT_WORDS]) for text in texts[: cfg.limit]]
    flags = SamplingFlags(temperature=1.0, max_new_tokens=cfg.max_new_tokens, dtype=cfg.dtype)
    samplers = [Sampler(model, flags) for model in cfg.models]
    counts = [sum(len(sampler.tokenizer.encode(text, verbose=False)) for text in texts) for sampler in samplers]
    rounds = [[bytes_per_second(sampler, prompts, key) for sampler in samplers] for key in range(cfg.rounds + 1)]
    del rounds[0]  # which loaded the weights
    records = [
        {
            "model": model,
            "tokens": counts[n],
            "times fewer": counts[0] / counts[n],
            "bytes/s": round(statistics.median(speeds[n] for speeds in rounds)),
            "times as fast": statistics.median(speeds[n] / speeds[0] for speeds in rounds),
        }
        for n, model in enumerate(cfg.models)
    ]
    say(table(records))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
