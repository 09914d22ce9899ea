"""The floating-point operations that training takes, for the log's MFU. Recomputation does not count."""

from typing import NamedTuple

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from common.models import experts
from common.models.parts import blocks
from common.models.patches import window_of


def _per_row(module: nn.Module, top_k: int = 0) -> float:
    """A weight takes 2 in the forward pass, 2 in the backward pass, and 2 more if it is trained."""
    flops = 0.0
    for name, weight in module.named_parameters():
        used = top_k / len(weight) if top_k and weight.ndim == 3 and "experts" in name else 1
        flops += (6 if weight.requires_grad else 4) * weight.numel() * used * (weight.ndim > 1)
    return flops


class Cost(NamedTuple):
    per_token: float
    per_target: float
    per_key: float  # for one token to attend to one other in one layer
    windows: list[int | None]  # of the layers that attend

    @staticmethod
    def of(lm: PreTrainedModel) -> "Cost":
        config = lm.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 0)
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // max(1, heads))
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(blocks(lm))
        attending = [n for n, kind in enumerate(kinds) if kind in ("full_attention", "sliding_attention")]
        in_layers = sum(_per_row(block, experts.top_k(config)) for block in blocks(lm))
        return Cost(
            in_layers, _per_row(lm.get_output_embeddings()), 12 * width, [window_of(config, n) for n in attending]
        )

    def flops(self, positions: np.ndarray, targets: int) -> float:
        """For tokens at these positions, each of which attends to itself and those before it."""
        seen = {window: np.minimum(positions + 1, window or np.inf).sum() for window in set(self.windows)}
        keys = sum(seen[window] for window in self.windows)
        return float(self.per_token * positions.size + self.per_target * targets + self.per_key * keys)
