"""Memory per rank: a formula, how it compares with small measured runs, and what it gives for large models.

torchrun --nproc-per-node 2 -m benchmarks.memory
"""

import tempfile
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import LlamaConfig

from benchmarks.peak import Peak
from benchmarks.training import start
from common import Example, Source, cli
from common.console import say
from common.example import branch
from common.flags import Flags
from common.models import head
from common.models.loading import DTYPES
from common.world import join
from data_tools.shared.table import table

ENGINES = ("ddp", "fsdp", "zero1", "zero2", "zero3")


class Shape(NamedTuple):
    """A Llama with an untied head. `kv` is the width of its keys."""

    layers: int
    width: int
    mlp: int
    kv: int
    vocab: int


SMALL = Shape(16, 512, 2048, 128, 4096)
LARGE = {
    "1B": (Shape(16, 2048, 5632, 512, 64000), 8),
    "7B": (Shape(32, 4096, 11008, 4096, 32000), 8),
    "70B": (Shape(80, 8192, 28672, 1024, 128256), 64),
}


@dataclass
class Config:
    tokens: int = 1024
    """In a micro-batch of the runs that check the activations."""
    measure: bool = True


def formula(engine: str, shape: Shape, ranks: int, b: int, tokens: int, checkpointing: bool, chunk: int) -> float:
    """Bytes, when all weights are trained. `b`: bytes of a number in the compute dtype. `chunk`: logits at a time."""
    layers, d, mlp, kv, vocab = shape
    layer, ends = d * (2 * d + 2 * kv + 3 * mlp), 2 * d * vocab
    p = layers * layer + ends
    bucket = min(2e8, 4 * d * max(vocab, mlp))
    states = {
        "ddp": (16 + 2 * (b == 2)) * p,
        "fsdp": 16 * p / ranks + (2 * b + 4) * (ends + layer),
        "zero1": 2 * b * p + 16 * p / ranks + 4 * bucket,
        "zero2": b * p + 20 * p / ranks + 4 * bucket,
        "zero3": (b + 24) * p / ranks + 4 * bucket + b * (ends + layer),
    }[engine]
    per_layer = b * (7 * d + 2 * kv + 3 * mlp)
    activations = tokens * (layers * b * d + 2 * per_layer if checkpointing else layers * per_layer)
    return states + activations + 8 * min(chunk, tokens * vocab)


def measured(shape: Shape, tokens: int, **flags: Any) -> float:
    """The last rank's peak in a second update of two micro-batches, in MB."""
    world = join()
    rows = np.random.RandomState(0).randint(0, shape.vocab, (2 * world.size * max(1, tokens // 256), min(256, tokens)))
    examples = [Example([branch(row)]) for row in rows]
    sizes = {"num_hidden_layers": shape.layers, "hidden_size": shape.width, "intermediate_size": shape.mlp}
    heads = {"num_attention_heads": shape.width // 64, "num_key_value_heads": shape.kv // 64}
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(vocab_size=shape.vocab, **sizes, **heads).save_pretrained(folder)
        cfg, peak = Flags(model=folder, data=["-"], out="-", micro_tokens=tokens, **flags), Peak()
        engine = start(Source(folder, seed=0), cfg)
    for update in ([Example([branch(rows[0, :2])])], examples):  # the first makes Adam's moments
        peak.forget()
        for batch in engine.accumulate(update):
            engine.backward(-engine(batch, summed=True).score / rows.size)
        engine.step(1e-5)
    return world.gather(peak.megabytes())[-1]


def check(cfg: Config) -> None:
    world, records = join(), []
    chunk = head.GPU_CHUNK if torch.cuda.is_available() else head.CPU_CHUNK
    for engine in ("zero3", "fsdp"):  # so that the libraries' own memory is there before anything is measured
        measured(Shape(1, 64, 64, 64, 64), 8, engine=engine, dtype="bf16")
    runs = [(engine, dtype, 4, False) for dtype in ("fp32", "bf16") for engine in ENGINES]
    for engine, dtype, tokens, checkpointing in [*runs, *(("fsdp", "fp32", cfg.tokens, on) for on in (False, True))]:
        found = measured(SMALL, tokens, engine=engine, dtype=dtype, gradient_checkpointing=checkpointing)
        expected = formula(engine, SMALL, world.size, DTYPES[dtype].itemsize, tokens, checkpointing, chunk)
        run = {"engine": engine, "dtype": dtype, "tokens": tokens, "checkpointing": checkpointing}
        records.append(run | {"measured MB": round(found), "formula MB": round(expected / 2**20)})
        records[-1]["ratio"] = f"{found * 2**20 / expected:.2f}"
    say(table(records) + "\n")


def main(cfg: Config) -> None:
    if cfg.measure:
        check(cfg)
    records = []
    for name, (shape, ranks) in LARGE.items():
        sizes = {e: round(formula(e, shape, ranks, 2, 4096, True, head.GPU_CHUNK) / 2**30) for e in ENGINES}
        kept = formula("fsdp", shape, ranks, 2, 4096, False, 0) - formula("fsdp", shape, ranks, 2, 4096, True, 0)
        records.append({"model": name, "GPUs": ranks, **sizes, "without checkpointing": f"+{kept / 2**30:.0f}"})
    say("GiB per GPU, in bf16, with 4096 tokens a micro-batch and gradient checkpointing:\n" + table(records))


if __name__ == "__main__":
    cli.launch(main, Config)
