"""The floating-point operations that training takes, without recomputation, and that a GPU can do."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from onepan import parts
from onepan.parts import attention_sizes, text_blocks, window_of

# Dense bf16 TFLOP/s, from the makers' data sheets. The first entry that occurs in a device's name counts.
PEAK_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "B200": 2250,
    "A100": 312,
    "L40S": 362,
    "MI300X": 1307,
}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((1e12 * tflops for part, tflops in PEAK_TFLOPS.items() if part in name), None)


def _per_row(module: nn.Module, top_k: int = 0) -> float:
    """Count the FLOPs per token: for each weight, 2 forward, 2 backward, and 2 more if it is trained."""
    flops = 0.0
    for name, weight in module.named_parameters():
        used = top_k / len(weight) if top_k and weight.ndim == 3 and "experts" in name else 1
        if name.endswith(".packed"):  # in NF4
            used = parts.NF4_BLOCK / parts.NF4_BLOCK_BYTES
        flops += (6 if weight.requires_grad else 4) * weight.numel() * used * (weight.ndim > 1)
    return flops


class Cost(NamedTuple):
    per_token: float
    per_target: float
    per_key: dict[int | None, int]  # for one token to attend to one other, over all layers that have this window

    @staticmethod
    def of(lm: PreTrainedModel) -> "Cost":
        config = lm.config.get_text_config()
        per_key: dict[int | None, int] = Counter()
        kinds = getattr(config, "layer_types", None) or itertools.repeat("full_attention")
        for layer, (kind, (heads, _, width)) in enumerate(zip(kinds, attention_sizes(config))):
            if kind in ("full_attention", "sliding_attention", "chunked_attention", "hybrid"):
                per_key[window_of(config, layer)] += 12 * heads * width
        in_layers = sum(_per_row(block, parts.top_k(config)) for block in text_blocks(lm))
        return Cost(in_layers, _per_row(lm.get_output_embeddings()), per_key)

    def flops(self, positions: np.ndarray, targets: int) -> float:
        """Count the FLOPs for tokens at these positions, each of which attends to itself and those before it."""
        attention = sum(n * np.minimum(positions + 1, window or np.inf).sum() for window, n in self.per_key.items())
        return float(self.per_token * positions.size + self.per_target * targets + attention)
