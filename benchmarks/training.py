"""The steps of a recipe, for the benchmarks that run none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from common import Engine, Example, Flags, Model, Source, decay_groups
from data_tools import Encoder, PromptData, PromptFlags


def engine_for(model: str, seed: int | None = None, **flags: Any) -> Engine:
    """Put a model under an engine, with AdamW. With a `seed`, a folder that has only a config gets random weights."""
    cfg = Flags(model=model, data=["-"], out="-", **flags)

    def make_optimizer(parameters: dict[str, Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, fused=True)

    return Engine(Model.load(Source(model, seed=seed), cfg), cfg, make_optimizer)


def update(engine: Engine, examples: Sequence[Example], lr: float = 0.0, score: Any = None) -> float:
    """Take one step that raises the targets' mean score, by default their log-probability. Return the gradient norm."""
    n_targets = sum(example.n_targets for example in examples)
    for batch in engine.accumulate(examples):
        engine.backward(-engine(batch, score=score, summed=True).score / n_targets)
    return engine.step(lr)


def read_prompts(model: str, data: list[str], count: int) -> list[list[int]]:
    """Encode the first prompts of the files, with the model's chat template."""
    cfg = PromptFlags(model=model, data=data, out="-", eval_rows=0)
    problems = PromptData(cfg, Encoder.of(cfg)).train
    return [problems[n].ids.tolist() for n in range(min(count, len(problems)))]
