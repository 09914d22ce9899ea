"""The sequence-level balance loss of a mixture of experts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device
from onepan.tree.batch import Batch
from onepan.tree.layout import Layout


def balance(routers: Sequence[Tensor], k: int, batch: Batch, layout: Layout) -> tuple[Tensor, Tensor]:
    """Return the loss summed over layers and examples, and each expert's token count, [layers, experts].

    For one layer and one example of L tokens, it is the sum over the E experts of
    (picks x E / (L k)) x mean router probability, which is 1 when the load is even. Hugging Face's classes pool the
    tokens of a batch instead, which would make the result depend on how the examples are partitioned.
    """
    device = batch.targets.device
    if not routers:
        return torch.zeros((), device=device), torch.zeros(0, 0, device=device)
    logits = torch.stack([layer.flatten(0, -2) for layer in routers], dim=1).float()  # [tokens, layers, experts]
    picks = torch.zeros_like(logits).scatter_(-1, logits.topk(k).indices, 1.0)
    sizes = np.array([example.n_tokens for example in batch.examples], np.int64)
    lengths, owner = to_device(sizes, device), to_device(np.arange(len(sizes)).repeat(sizes), device)
    indices = to_device(np.concatenate(layout.paths)[: len(owner)], device)

    def per_example(x: Tensor) -> Tensor:
        return x.new_zeros(len(lengths), *x.shape[1:]).index_add(0, owner, x.index_select(0, indices))

    counts, probability = per_example(picks), per_example(logits.softmax(-1))
    losses = (counts * probability).sum((1, 2)) * logits.shape[-1] / (k * lengths**2)
    return losses.sum(), counts.sum(0)
