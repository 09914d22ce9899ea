"""A model under an engine as the recipes set it up, for the benchmarks that run no recipe."""

import torch
from torch import Tensor

from common import Engine, Flags, Model, Source, decay_groups


def start(source: Source, cfg: Flags) -> Engine:
    def make_optimizer(parameters: dict[str, Tensor]) -> torch.optim.Optimizer:
        return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, fused=True)

    return Engine(Model.load(source, cfg), cfg, make_optimizer)
