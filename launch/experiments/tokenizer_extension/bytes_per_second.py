"""Compares models with different tokenizers: the tokens that a text takes, and the bytes a second that each writes.

python launch/experiments/tokenizer_extension/bytes_per_second.py --models original swapped --data held_out.jsonl
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from benchmarks.harness import Timed, interleave, show
from common import launch
from data_tools.rows import documents
from data_tools.shared.flags import SamplingFlags
from data_tools.shared.inference import Responder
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


def side_of(responder: Responder, prompts: list[str]) -> Callable[[], Any]:
    """Return a function that continues the prompts, with other randomness at each call."""
    ids, keys = [responder.tokenizer.encode(prompt) for prompt in prompts], itertools.count()
    return lambda: responder.sample(ids, key=next(keys))


def bytes_per_second(responder: Responder, turns: Sequence[Timed]) -> np.ndarray:
    token_bytes = vocab.token_bytes(responder.tokenizer)
    written = [sum(len(token_bytes[token]) for sample in turn.value for token in sample.ids) for turn in turns]
    return np.divide(written, [turn.seconds for turn in turns])


def main(cfg: Config) -> None:
    texts = [document.text for document in documents.read(cfg.data, None)]
    prompts = [" ".join(text.split()[:PROMPT_WORDS]) for text in texts[: cfg.limit]]
    flags = SamplingFlags(temperature=1.0, max_new_tokens=cfg.max_new_tokens, dtype=cfg.dtype)
    responders = [Responder(model, flags) for model in cfg.models]
    counts = [sum(len(responder.tokenizer.encode(text, verbose=False)) for text in texts) for responder in responders]
    turns = interleave(
        {n: side_of(responder, prompts) for n, responder in enumerate(responders)}, cfg.rounds, warm_up=1
    )
    speeds = [bytes_per_second(responder, turns[n]) for n, responder in enumerate(responders)]
    records = [
        {
            "model": model,
            "tokens": counts[n],
            "times fewer": counts[0] / counts[n],
            "bytes/s": round(np.median(speeds[n])),
            "times as fast": np.median(speeds[n] / speeds[0]),
        }
        for n, model in enumerate(cfg.models)
    ]
    show(records)


if __name__ == "__main__":
    launch(main, Config)
