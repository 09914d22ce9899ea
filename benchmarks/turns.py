"""Times a GRPO update on episodes whose template drops old reasoning: as a tree, and as one row a turn.

Each turn's prompt has the first prompt, and the calls and results so far, but no earlier reasoning. The ids are
random. The rows run on Hugging Face's model, sorted by length, with logits only where a target can be.

    python benchmarks/turns.py
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks import hf_side
from benchmarks.harness import interleave, show
from benchmarks.training import engine_for
from common import Example, join, launch

Turn = tuple[list[int], list[int]]


@dataclass(kw_only=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    episodes: int = 4
    """One group, which shares its first prompt."""
    turns: int = 8
    prompt: int = 200
    """Tokens; likewise the next three, which vary by half either way."""
    reasoning: int = 60
    call: int = 20
    result: int = 30
    rows_at_once: tuple[int, ...] = (1, 4)
    rounds: int = 2
    dtype: Literal["fp32", "bf16"] = "fp32"


def episode(prompt: list[int], random: np.random.Generator, cfg: Config) -> list[Turn]:
    def tokens(usual: int) -> list[int]:
        return random.integers(100, 1000, round(usual * random.uniform(0.5, 1.5))).tolist()

    turns = []
    for _ in range(cfg.turns):
        call = tokens(cfg.call)
        turns.append((prompt, tokens(cfg.reasoning) + call))
        prompt = prompt + call + tokens(cfg.result)
    return turns


def main(cfg: Config) -> None:
    device, random = join().device, np.random.default_rng(0)
    prompt = random.integers(100, 1000, cfg.prompt).tolist()
    episodes = [episode(prompt, random, cfg) for _ in range(cfg.episodes)]
    rows = sorted((turn for turns in episodes for turn in turns), key=lambda turn: len(turn[0] + turn[1]))
    n_targets = sum(len(ids) for _, ids in rows)
    engine = engine_for(cfg.model, dtype=cfg.dtype)
    hf = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(hf.parameters(), 0, fused=True)

    def tree() -> float:
        for batch in engine.accumulate([Example.of_turns(turns) for turns in episodes]):
            engine.backward(-engine(batch).logp.sum() / n_targets)
        return engine.step(0)

    def padded(rows: list[Turn], size: int) -> float:
        for first in range(0, len(rows), size):
            some = rows[first : first + size]
            ids = hf_side.padded([prompt + answer for prompt, answer in some], device)
            skipped = min(len(prompt) for prompt, _ in some) - 1
            labels = torch.full_like(ids, -100)
            for n, (prompt, answer) in enumerate(some):
                labels[n, len(prompt) - 1 :][: len(answer)] = torch.tensor(answer)
            with engine.autocast():
                logits = hf(ids, use_cache=False, logits_to_keep=ids.shape[1] - skipped).logits.float()
            loss = F.cross_entropy(logits.flatten(0, 1), labels[:, skipped:].flatten(), reduction="sum")
            (loss / n_targets).backward()
        return float(hf_side.step(hf, optimizer))

    tree()  # to warm up, so that neither side has to wait for new memory
    padded(rows[-max(cfg.rows_at_once) :], max(cfg.rows_at_once))
    sides = {"tree": tree} | {f"rows, {size} at once": partial(padded, rows, size) for size in cfg.rows_at_once}
    turns = interleave(sides, cfg.rounds)
    records = [{"side": side, "seconds": s, "gradient norm": norm} for side in sides for s, norm in turns[side]]
    show(records, f"{len(rows)} turns, {n_targets:,} targets, {sum(len(p + a) for p, a in rows):,} tokens as rows:")


if __name__ == "__main__":
    launch(main, Config)
