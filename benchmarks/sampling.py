"""The sampler beside `generate`, and an entropy-minimisation update beside the published way of doing one.

Nothing stops early on either side, so both produce the same number of tokens.

    python benchmarks/sampling.py --data pool.parquet
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM

from common import Engine, Example, Model, Source, cli
from common.flags import Flags
from common.sampling.sampler import work_on_ranks
from common.world import join
from data_tools.chat.encoder import Encoder
from data_tools.sets import prompts
from onepan.model import head
from onepan.sampling.options import Options, Sample
from onepan.sampling.scheduler import jobs_of
from onepan.tree.example import branch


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


def compare(name: str, ours: Callable[[], Any], theirs: Callable[[], Any], rounds: int) -> None:
    def seconds(work: Callable[[], Any]) -> float:
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        return time.perf_counter() - began

    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds)]
    mine, stock = map(statistics.median, zip(*times))
    print(f"{name}: onepan {mine:.1f} s, stock {stock:.1f} s; ratios {', '.join(f'{b / a:.2f}' for a, b in times)}")


def main(cfg: Config) -> None:
    world, source = join(), Source(cfg.model)
    flags = Flags(model=cfg.model, data=cfg.data, out="-", dtype=cfg.dtype)
    prompt = prompts.read(cfg.data, Encoder(source.tokenizer), None, limit=1)[0].ids.tolist()
    engine = Engine(Model.load(source, flags), flags, lambda named: torch.optim.AdamW(named.values(), 2e-5, fused=True))
    stock = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(world.device)
    optimizer = torch.optim.AdamW(stock.parameters(), 2e-5)
    shared: dict[str, Any] = {
        "temperature": 0.5,
        "top_p": 0.95,
        "repetition_penalty": 1.15,
        "max_new_tokens": cfg.new_tokens,
    }
    print(f"a prompt of {len(prompt)} tokens, {cfg.samples} samples of {cfg.new_tokens}")

    def sample() -> list[Sample]:
        return work_on_ranks(engine, jobs_of([prompt] * cfg.samples), Options(stop=(), **shared))

    def generate(count: int = cfg.samples, cache: bool = True) -> torch.Tensor:
        ids = torch.tensor([prompt] * count, device=world.device)
        with engine.autocast():
            return stock.generate(
                ids, do_sample=True, top_k=0, use_cache=cache, min_new_tokens=cfg.new_tokens, **shared
            )

    def update() -> None:
        examples = [Example([branch(prompt + one.ids, len(prompt))]) for one in sample()]
        for batch in engine.accumulate(examples):
            total = engine(batch, score=lambda logits, _: head.entropy(logits / 0.5), summed=True).score
            engine.backward(total / (cfg.samples * cfg.new_tokens))
        engine.step(2e-5)

    def published_update() -> None:
        for _ in range(cfg.samples // 2):
            ids = generate(2, cache=False)
            with engine.autocast():
                logp = (stock(ids, use_cache=False).logits.float() / 0.5).log_softmax(-1)
            (-(logp.exp() * logp).sum(-1)[:, len(prompt) - 1 : -1].mean() / (cfg.samples // 2)).backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    sample()  # to warm up
    generate()
    compare("sampling", sample, generate, cfg.rounds)
    compare("entropy update", update, published_update, cfg.update_rounds)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
