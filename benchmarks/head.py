"""Measures the peak memory and speed of a forward and backward pass, beside Hugging Face's `labels=` path.

python benchmarks/head.py
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import in_new_process, interleave, median_seconds, peak_megabytes, show, speed_up
from common import Batch, Example, Model, launch
from onepan.model.patches import Features

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIDES = ("onepan", "hf")


@dataclass
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    rows: int = 2
    seq_len: int = 512
    rounds: int = 5
    vocab_size: int = 150_000
    """Of the small model whose peak memory is measured, on 4,096 tokens."""


def pass_of(lm: Any, side: str, rows: int, seq_len: int) -> Callable[[], None]:
    """Return a function that runs one forward and backward pass."""
    ids = np.random.RandomState(0).randint(0, lm.config.vocab_size, (rows, seq_len))
    lm.to(DEVICE).train()
    if side == "onepan":
        model = Model(lm)
        model.use(Features.without(()))

    def run() -> None:
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            if side == "onepan":
                batch = Batch([Example.of(row) for row in ids], range(rows), DEVICE)
                loss = -model(batch, summed=True).score / len(batch.targets)
            else:
                tensor = torch.as_tensor(ids, device=DEVICE)
                loss = lm(tensor, labels=tensor, use_cache=False).loss
        loss.backward()
        lm.zero_grad()

    return run


def peak_of(side: str, vocab_size: int) -> float:
    body = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    pass_of(AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=vocab_size, **body)), side, 4, 1024)()
    return peak_megabytes()


def main(cfg: Config) -> None:
    peaks = [{"side": side, "peak MB": round(in_new_process(peak_of, side, cfg.vocab_size))} for side in SIDES]
    show(peaks, f"A small model with a vocabulary of {cfg.vocab_size:,}, on 4,096 tokens:")
    lms = {side: AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32) for side in SIDES}
    turns = interleave({side: pass_of(lms[side], side, cfg.rows, cfg.seq_len) for side in SIDES}, cfg.rounds, warm_up=1)
    rates = {f"{side}, tokens/s": round(cfg.rows * cfg.seq_len / median_seconds(turns[side])) for side in SIDES}
    show([{"model": cfg.model, **rates, "times as fast": speed_up(*turns.values())}])


if __name__ == "__main__":
    launch(main, Config)
