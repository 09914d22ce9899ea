"""A GRPO update on episodes whose template drops old reasoning: as a tree, and as one row a turn.

Each turn's prompt has the first prompt, and the calls and results so far, but none of the earlier thoughts. The ids are
random. The rows run on the stock model, sorted by length, with logits only where a target can be.

    python benchmarks/turns.py
"""

import time
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from common import Engine, Example, Model, Source, cli
from common.flags import Flags
from common.world import join

Turn = tuple[list[int], list[int]]


@dataclass(kw_only=True)
class Config:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    episodes: int = 4
    """One group, which shares its first prompt."""
    turns: int = 8
    prompt: int = 200
    """Tokens; likewise the next three, which vary by half either way."""
    thought: int = 60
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
        turns.append((prompt, tokens(cfg.thought) + call))
        prompt = prompt + call + tokens(cfg.result)
    return turns


def main(cfg: Config) -> None:
    device, random = join().device, np.random.default_rng(0)
    first = random.integers(100, 1000, cfg.prompt).tolist()
    episodes = [episode(first, random, cfg) for _ in range(cfg.episodes)]
    rows = sorted((turn for turns in episodes for turn in turns), key=lambda turn: len(turn[0] + turn[1]))
    n_targets = sum(len(ids) for _, ids in rows)
    flags = Flags(model=cfg.model, data=["-"], out="-", dtype=cfg.dtype)
    engine = Engine(Model.load(Source(cfg.model), flags), flags, lambda p: torch.optim.AdamW(p.values(), 0, fused=True))
    stock = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(device)
    optimizer = torch.optim.AdamW(stock.parameters(), 0, fused=True)

    def tree(episodes: list[list[Turn]]) -> float:
        for batch in engine.accumulate([Example.of_turns(turns) for turns in episodes]):
            engine.backward(-engine(batch).logp.sum() / n_targets)
        return engine.step(0)

    def padded(rows: list[Turn], size: int) -> float:
        for start in range(0, len(rows), size):
            some = rows[start : start + size]
            ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p + a, device=device) for p, a in some], True)
            skipped = min(len(prompt) for prompt, _ in some) - 1
            labels = torch.full_like(ids, -100)
            for n, (prompt, answer) in enumerate(some):
                labels[n, len(prompt) - 1 :][: len(answer)] = torch.tensor(answer)
            with engine.autocast():
                logits = stock(ids, use_cache=False, logits_to_keep=ids.shape[1] - skipped).logits.float()
            loss = F.cross_entropy(logits.flatten(0, 1), labels[:, skipped:].flatten(), reduction="sum")
            (loss / n_targets).backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return float(norm)

    print(f"{len(rows)} turns, {n_targets:,} targets, {sum(len(p + a) for p, a in rows):,} tokens as rows")
    tree(episodes)  # to warm up, so that neither side has to wait for new memory
    padded(rows[-max(cfg.rows_at_once) :], max(cfg.rows_at_once))
    for _ in range(cfg.rounds):
        for size in (0, *cfg.rows_at_once):
            began = time.perf_counter()
            norm = padded(rows, size) if size else tree(episodes)
            name = f"rows, {size} at once" if size else "tree"
            print(f"{name}: {time.perf_counter() - began:.1f} s, gradient norm {norm:.4f}", flush=True)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
