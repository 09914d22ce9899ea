"""Peak memory and speed of a forward and backward pass: onepan's path beside the stock `labels=` path.

python benchmarks/head.py
"""

import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from common import Model, cli
from onepan.model.patches import Features
from onepan.tree.batch import Batch
from onepan.tree.example import Example, branch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M"
    rows: int = 2
    seq_len: int = 512
    rounds: int = 5


def update(lm: Any, path: str, rows: int, seq_len: int) -> Callable[[], float]:
    """A function that runs one pass and returns its seconds."""
    ids = np.random.RandomState(0).randint(0, lm.config.vocab_size, (rows, seq_len))
    lm.to(DEVICE).train()
    if path == "onepan":
        model = Model(lm)
        model.use(Features.without(()))

    def run() -> float:
        start = time.perf_counter()
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda"):
            if path == "onepan":
                batch = Batch([Example([branch(row)]) for row in ids], range(rows), DEVICE)
                loss = -model(batch, summed=True).score / len(batch.targets)
            else:
                tensor = torch.as_tensor(ids, device=DEVICE)
                loss = lm(tensor, labels=tensor, use_cache=False).loss
        loss.backward()
        loss.item()
        lm.zero_grad()
        return time.perf_counter() - start

    return run


def peak_megabytes(path: str) -> float:
    """Of the whole process, libraries and weights included; on a GPU, of its memory."""
    body = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
    update(AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=150_000, **body)), path, 4, 1024)()
    if DEVICE.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main(cfg: Config) -> None:
    paths = ("onepan", "stock")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        ours, stock = pool.map(peak_megabytes, paths, chunksize=1)
    print(
        f"peak memory, 150k vocabulary, 4096 tokens: onepan {ours:,.0f} MB, stock {stock:,.0f} MB: {ours / stock:.2f}"
    )
    lms = [AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32) for _ in paths]
    runs = [update(lm, path, cfg.rows, cfg.seq_len) for lm, path in zip(lms, paths)]
    seconds = [[run() for run in runs] for _ in range(cfg.rounds + 1)][1:]
    ours, stock = (cfg.rows * cfg.seq_len / statistics.median(column) for column in zip(*seconds))
    ratios = ", ".join(f"{theirs / mine:.2f}" for mine, theirs in seconds)
    print(f"tokens/s on {cfg.model}: onepan {ours:,.0f}, stock {stock:,.0f}; ratio in each round: {ratios}")


if __name__ == "__main__":
    main(cli.parse(Config))
