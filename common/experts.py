"""The sequence-level balance loss of a mixture of experts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.tree import Batch, Layout
from common.world import World, to_device


def top_k(config: Any) -> int:
    """Experts per token; 0 for a dense model."""
    return getattr(config, "num_experts_per_tok", None) or getattr(config, "moe_k", None) or 0


def balance(routers: Sequence[Tensor], k: int, batch: Batch, layout: Layout) -> tuple[Tensor, Tensor]:
    """The loss summed over layers and examples, and the tokens that each expert got, [layers, experts].

    For one layer and one example of L tokens, it is the sum over the E experts of
    (picks x E / (L k)) x mean router probability, which is 1 when the load is even. The stock classes pool the
    tokens of a batch instead, which would make the result depend on how the examples are dealt out.
    """
    device = batch.targets.device
    if not routers:
        return torch.zeros((), device=device), torch.zeros(0, 0, device=device)
    logits = torch.stack([layer.flatten(0, -2) for layer in routers], dim=1).float()  # [places, layers, experts]
    picks = torch.zeros_like(logits).scatter_(-1, logits.topk(k).indices, 1.0)
    sizes = np.array([example.n_tokens for example in batch.examples], np.int64)
    lengths, owner = to_device(sizes, device), to_device(np.arange(len(sizes)).repeat(sizes), device)
    places = to_device(np.concatenate(layout.paths)[: len(owner)], device)

    def per_example(x: Tensor) -> Tensor:
        return x.new_zeros(len(lengths), *x.shape[1:]).index_add(0, owner, x.index_select(0, places))

    counts, probability = per_example(picks), per_example(logits.softmax(-1))
    losses = (counts * probability).sum((1, 2)) * logits.shape[-1] / (k * lengths**2)
    return losses.sum(), counts.sum(0)


class Tally:
    """The balance term of one update, and its figures for the log. A dense model adds 0 and logs nothing."""

    def __init__(self, coefficient: float, n_examples: int) -> None:
        self.coefficient, self.n_examples = coefficient, max(1, n_examples)
        self.balance: Any = 0.0
        self.load: Any = 0.0

    def loss(self, output: Any) -> Tensor:
        self.balance += output.balance.detach() / self.n_examples
        self.load = self.load + output.load
        return self.coefficient * output.balance / self.n_examples

    def figures(self, world: World) -> dict[str, Any]:
        """A load of 1 is an even share. `expert_load` is [layers][experts]."""
        if not isinstance(self.load, Tensor) or not self.load.numel():
            return {}
        balance, *counts = world.sum(self.balance, *self.load.flatten().tolist())
        load = np.reshape(counts, self.load.shape)
        load /= np.maximum(load.mean(1, keepdims=True), 1e-9)
        extremes = {"expert_load_min": float(load.min()), "expert_load_max": float(load.max())}
        return {"balance_loss": balance, **extremes, "expert_load": load.round(3).tolist()}
