"""Times the sampler beside `generate`, and an entropy-minimisation update beside the published way of doing one.

Nothing stops early on either side, so both produce the same number of tokens.

    python benchmarks/sampling.py --data pool.parquet
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM

from benchmarks import hf_side
from benchmarks.harness import Record, interleave, median_seconds, show, speed_up
from benchmarks.training import engine_for, read_prompts, update
from common import Example, Sampler, Source, join, launch
from onepan.model.head import entropy

LR, TEMPERATURE = 2e-5, 0.5


@dataclass(kw_only=True)
class Config:
    data: list[str]
    """The first prompt is used."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    samples: int = 8
    new_tokens: int = 32
    rounds: int = 3
    update_rounds: int = 2
    dtype: Literal["auto", "fp32", "bf16"] = "auto"


def compare(work: str, ours: Callable[[], Any], baseline: Callable[[], Any], rounds: int, warm_up: int) -> Record:
    turns = interleave({"onepan": ours, "hf": baseline}, rounds, warm_up)
    seconds = {f"{side}, s": median_seconds(turns[side]) for side in turns}
    return {"work": work, **seconds, "times as fast": speed_up(*turns.values())}


def main(cfg: Config) -> None:
    (prompt,) = read_prompts(cfg.model, cfg.data, 1)
    options: Record = {"temperature": TEMPERATURE, "top_p": 0.95, "repetition_penalty": 1.15}
    options["max_new_tokens"] = cfg.new_tokens
    engine = engine_for(cfg.model, dtype=cfg.dtype)
    sampler = Sampler(engine, suppress=[Source(cfg.model).tokenizer.eos_token_id], **options)
    hf = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(join().device)
    optimizer = torch.optim.AdamW(hf.parameters(), LR)

    def sample() -> list[list[int]]:
        return [prompt + one.ids for one in sampler.sample([prompt] * cfg.samples)]

    def generate(count: int = cfg.samples, cache: bool = True) -> torch.Tensor:
        ids = torch.tensor([prompt] * count, device=hf.device)
        with engine.autocast():
            return hf.generate(ids, do_sample=True, top_k=0, use_cache=cache, min_new_tokens=cfg.new_tokens, **options)

    def our_update() -> None:
        examples = [Example.of(ids, first_target=len(prompt)) for ids in sample()]
        update(engine, examples, LR, score=lambda logits, _: -entropy(logits / TEMPERATURE))

    def published_update() -> None:
        for _ in range(cfg.samples // 2):
            ids = generate(2, cache=False)
            with engine.autocast():
                logp = (hf(ids, use_cache=False).logits.float() / TEMPERATURE).log_softmax(-1)
            (-(logp.exp() * logp).sum(-1)[:, len(prompt) - 1 : -1].mean() / (cfg.samples // 2)).backward()
        hf_side.step(hf, optimizer)

    records = [compare("sampling", sample, generate, cfg.rounds, warm_up=1)]
    records.append(compare("entropy update", our_update, published_update, cfg.update_rounds, warm_up=0))
    show(records, f"A prompt of {len(prompt)} tokens, and {cfg.samples} samples of {cfg.new_tokens}:")


if __name__ == "__main__":
    launch(main, Config)
