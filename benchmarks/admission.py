"""Counts the tokens that the sampler computes twice, in a long rollout whose rows do not all fit its cache.

    python -m benchmarks.admission

A tiny model runs under the real scheduler, and each sample ends at a log-normal length that the scheduler does not
know. All lengths are a quarter of a GPU's, as a CPU's pages are. The budget is thus like 16 GiB for Qwen3-4B.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import onepan
from benchmarks.harness import Record, show
from benchmarks.recipe_flags import GROUP
from common import launch
from onepan.sampling.options import Options, Request, Sample
from onepan.sampling.scheduler import Draw, Scheduler

BYTES_A_TOKEN = 2 * 8 * 4  # a key and a value, of one head in fp32


@dataclass(kw_only=True)
class Config:
    rows: int = 256
    prompt: int = 64
    limit: int = 2048
    """The most new tokens."""
    medians: tuple[int, ...] = (250, 1000, 4000)
    """Of the lengths, before the limit cuts them."""
    budget: int = 29_000
    """Tokens in the cache."""


@torch.no_grad()
def rollout(cfg: Config, median: int) -> Record:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=64, max_position_embeddings=cfg.prompt + cfg.limit, **sizes)
    model, random = onepan.wrap(AutoModelForCausalLM.from_config(config).eval()), np.random.default_rng(0)
    lengths = random.lognormal(np.log(median), 0.7, cfg.rows).clip(1, cfg.limit).astype(int)
    computed: list[int] = []  # by each pass

    class WithLengths(Scheduler):
        def _ending(self, draw: Draw) -> Sample | None:
            length = len(draw.ids)
            return Sample(draw.ids, draw.logp, length < cfg.limit) if length == lengths[draw.job] else None

    def forward(layout: Any, **options: Any) -> Any:
        computed.append(layout.ids.size)
        return model(layout, **options)

    options = Options(stop=(), max_new_tokens=cfg.limit, cache_gib=cfg.budget * BYTES_A_TOKEN / 2**30)
    scheduler = WithLengths(model, options, forward, torch.device("cpu"))
    prompts = random.integers(64, size=(cfg.rows // GROUP, cfg.prompt))
    prompts[:, 0] = np.arange(len(prompts)) % 64  # so that two prompts share no prefix
    for job in range(cfg.rows):
        scheduler.submit(job, Request(prompts[job // GROUP].tolist(), (job,)))
    scheduler.allocate()
    while scheduler.running or scheduler.waiting:
        for job in scheduler.step():
            scheduler.forget(job)
    again = sum(computed) - lengths.sum() - prompts[:, 1:].size
    return {"median": median, "drawn": int(lengths.sum()), "steps": len(computed), "recomputed": again / lengths.sum()}


def main(cfg: Config) -> None:
    records = [rollout(cfg, median) for median in cfg.medians]
    show([record | {"recomputed": f"{record['recomputed']:.1%}"} for record in records])


if __name__ == "__main__":
    launch(main, Config)
