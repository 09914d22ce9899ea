"""Compares --dry-run's formula for a rank's memory with small measured runs, and applies it to large models.

torchrun --nproc-per-node 2 -m benchmarks.memory
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from benchmarks.harness import added_peak, reset_peak, show
from benchmarks.shapes import END, save_with_tokenizer
from benchmarks.training import engine_for, update
from common import Example, Sampler, join, launch
from onepan.model import head
from onepan.model.memory import Setup, Sizes, need
from onepan.weights.loading import DTYPES

ENGINES = ("ddp", "fsdp", "zero1", "zero2", "zero3")
PROMPT, NEW_TOKENS = 8, 248  # of a sample


class Shape(NamedTuple):
    """A Llama with an untied head. `kv` is the width of its keys."""

    layers: int
    width: int
    mlp: int
    kv: int
    vocab: int

    def config(self) -> LlamaConfig:
        sizes = {"num_hidden_layers": self.layers, "hidden_size": self.width, "intermediate_size": self.mlp}
        heads = {"num_attention_heads": self.width // 64, "num_key_value_heads": self.kv // 64}
        return LlamaConfig(vocab_size=self.vocab, **sizes, **heads)

    def sizes(self) -> Sizes:
        with torch.device("meta"):
            return Sizes.of(AutoModelForCausalLM.from_config(self.config()))


SMALL, WORDY = Shape(16, 512, 2048, 128, 4096), Shape(2, 512, 2048, 128, 65536)
LARGE = {
    "1B": (Shape(16, 2048, 5632, 512, 64000), 8),
    "8B": (Shape(32, 4096, 14336, 1024, 128256), 8),
    "70B": (Shape(80, 8192, 28672, 1024, 128256), 64),
}


@dataclass
class Config:
    tokens: int = 1024
    """In a micro-batch of the runs that check the activations."""
    measure: bool = True


def measured(shape: Shape, tokens: int, samples: int = 0, **flags: Any) -> float:
    """Measure the last rank's peak MB in a second update of two micro-batches, and in drawing `samples` after it."""
    world = join()
    rows = np.random.RandomState(0).randint(0, shape.vocab, (2 * world.size * max(1, tokens // 256), min(256, tokens)))
    with tempfile.TemporaryDirectory() as folder:
        save_with_tokenizer(shape.config(), Path(folder))
        peak = added_peak()
        engine = engine_for(folder, seed=0, micro_tokens=tokens, **flags)
        sampler = Sampler(engine, max_new_tokens=NEW_TOKENS, temperature=1.0, suppress=[END])
    for examples in ([Example.of(rows[0, :2])], [Example.of(row) for row in rows]):  # the first makes Adam's moments
        reset_peak()
        update(engine, examples, lr=1e-5)
    if samples:
        sampler.sample([[1] * PROMPT] * samples)
    return world.gather(peak())[-1]


def check(cfg: Config) -> None:
    world, records = join(), []
    chunk = head.GPU_CHUNK if torch.cuda.is_available() else head.CPU_CHUNK
    for engine in ("zero3", "fsdp"):  # so that the libraries' own memory is there before anything is measured
        measured(Shape(1, 64, 64, 64, 64), 8, engine=engine, dtype="bf16")
    runs = [(SMALL, engine, dtype, 4, False, 0) for dtype in ("fp32", "bf16") for engine in ENGINES]
    runs += [(SMALL, "fsdp", "fp32", cfg.tokens, on, 0) for on in (False, True)]
    runs += [(WORDY, "fsdp", dtype, cfg.tokens, False, 0) for dtype in ("fp32", "bf16")]
    runs += [(SMALL, "fsdp", "fp32", 4, False, 64 * world.size)]
    for shape, engine, dtype, tokens, checkpointing, samples in runs:
        found = measured(shape, tokens, samples, engine=engine, dtype=dtype, gradient_checkpointing=checkpointing)
        setup = Setup(engine, world.size, DTYPES[dtype].itemsize, tokens, checkpointing, chunk=chunk)
        setup = setup._replace(samples=samples, sample_length=PROMPT + NEW_TOKENS)
        expected = sum(need(shape.sizes(), setup).values()) / 2**20
        run = {"engine": engine, "dtype": dtype, "vocabulary": shape.vocab, "tokens": tokens}
        run |= {"checkpointing": checkpointing, "samples": samples}
        records.append(run | {"measured MB": round(found), "formula MB": round(expected)})
        records[-1]["ratio"] = f"{found / expected:.2f}"
    show(records)


def main(cfg: Config) -> None:
    def gibibytes(shape: Shape, engine: str, ranks: int, checkpointing: bool = True) -> float:
        return sum(need(shape.sizes(), Setup(engine, ranks, 2, 4096, checkpointing)).values()) / 2**30

    if cfg.measure:
        check(cfg)
    records = []
    for name, (shape, ranks) in LARGE.items():
        sizes = {engine: round(gibibytes(shape, engine, ranks)) for engine in ENGINES}
        kept = gibibytes(shape, "fsdp", ranks, checkpointing=False) - gibibytes(shape, "fsdp", ranks)
        records.append({"model": name, "GPUs": ranks, **sizes, "without checkpointing": f"+{kept:.0f}"})
    show(records, "GiB per GPU, in bf16, with 4096 tokens a micro-batch and gradient checkpointing:")


if __name__ == "__main__":
    launch(main, Config)
