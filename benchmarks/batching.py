"""Times the sampler on groups of uneven length, beside `generate` and `generate_batch`.

Every side samples until the model ends its answer, and is credited with the tokens of those answers.

    python benchmarks/batching.py --data gsm8k.jsonl
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from benchmarks.harness import interleave, show
from benchmarks.training import read_prompts
from common import Flags, Model, Source, join, launch
from data_tools import Encoder
from onepan.sampling.options import Options
from onepan.sampling.scheduler import jobs_of, work

Side = Callable[[], list[int]]  # samples, and gives the lengths


@dataclass(kw_only=True)
class Config:
    data: list[str]
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts: int = 16
    group_size: int = 8
    max_new_tokens: int = 256
    temperature: float = 0.7
    rows_in_generate_batch: int = 16
    """Without flash attention it attends over all rows' keys at once, so it is faster on fewer."""
    rounds: int = 2
    sides: tuple[Literal["onepan", "generate", "generate_batch"], ...] = ("onepan", "generate", "generate_batch")
    dtype: Literal["fp32", "bf16"] = "fp32"


def hf_sides(rows: list[list[int]], options: Options, like: torch.Tensor, cfg: Config) -> dict[str, Side]:
    hf: Any = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=like.dtype).to(like.device)
    (stop,) = options.stop
    settings = GenerationConfig(
        do_sample=True,
        temperature=cfg.temperature,
        top_k=0,
        max_new_tokens=cfg.max_new_tokens,
        eos_token_id=stop,
        pad_token_id=stop,
    )
    width = max(map(len, rows))

    def generate() -> list[int]:
        ids = torch.tensor([[stop] * (width - len(row)) + row for row in rows], device=like.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows], device=like.device)
        written = hf.generate(ids, attention_mask=mask, generation_config=settings)[:, width:].tolist()
        return [row.index(stop) + 1 if stop in row else len(row) for row in written]

    def generate_batch() -> list[int]:
        pages = len(rows) * (2 + (width + cfg.max_new_tokens) // 32)
        batching = ContinuousBatchingConfig(
            page_size=32, num_blocks=pages, max_batch_tokens=256, max_requests_per_batch=cfg.rows_in_generate_batch
        )
        outputs = hf.generate_batch(rows, generation_config=settings, continuous_batching_config=batching)
        return [len(output.generated_tokens) for output in outputs.values()]

    return {"generate": generate, "generate_batch": generate_batch}


def main(cfg: Config) -> None:
    source = Source(cfg.model)
    encoder = Encoder(source.tokenizer)
    model = Model.frozen(source, Flags(model=cfg.model, data=cfg.data, out="-", dtype=cfg.dtype)).to(join().device)
    like = next(model.parameters())
    rows = [ids for ids in read_prompts(cfg.model, cfg.data, cfg.prompts) for _ in range(cfg.group_size)]
    options = Options(stop=[encoder.end_of_turn], max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature)
    sides = {"onepan": lambda: [len(one.ids) for one in work(model, jobs_of(rows), options)]}
    sides |= hf_sides(rows, options, like, cfg)

    records = []
    for name, turns in interleave({name: sides[name] for name in cfg.sides}, cfg.rounds).items():
        for seconds, lengths in turns:
            spread = {f"length, {share}th percentile": round(np.percentile(lengths, share)) for share in (10, 50, 90)}
            records.append({"side": name, "tokens/s": round(sum(lengths) / seconds), **spread})
    show(records)


if __name__ == "__main__":
    launch(main, Config)
