"""The start-up check of varlen attention: on this device, does it give what SDPA gives, forward and backward?"""

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from common.errors import first_line, is_out_of_memory
from common.example import branch
from common.models.parts import attention_sizes
from common.models.patches import window_of
from common.tree.layout import as_tree
from common.tree.sdpa import Rules

TOLERANCE = 0.03  # of a result's norm; bf16's rounding stays some five times below
WINDOW = 3  # so short that a key more or less shows


def _results(sizes: tuple[int, int, int], device: torch.device, dtype: torch.dtype, rules: Rules) -> list[Tensor]:
    """The output, and the gradients of q, k and v, for branches that fork, nest, stand apart and span several tiles."""
    heads, key_heads, width = sizes
    a, b, c = np.random.RandomState(0).randint(0, 1000, (3, 300))
    rows = [a, np.concatenate([a[:170], b[:3]]), np.concatenate([a[:2], b[2:20]]), a[:5], c[:9], b[:1]]
    layout = as_tree([branch(row) for row in rows])
    assert layout.attention
    random = torch.Generator().manual_seed(0)
    drawn = [torch.randn(1, n, layout.ids.size, width, generator=random) for n in (heads, key_heads, key_heads, heads)]
    *inputs, upstream = (x.to(device, dtype).requires_grad_() for x in drawn)
    output = layout.attention(inputs[0], inputs[1], inputs[2], rules)
    return [x.float() for x in (output.detach(), *torch.autograd.grad(output, inputs, upstream.transpose(1, 2)))]


@torch.enable_grad()
def obstacle(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why a model with these heads cannot have it."""
    cases = {(sizes, window_of(config, n) and WINDOW) for n, sizes in enumerate(attention_sizes(config)) if sizes[0]}
    for sizes, window in cases:
        expected = _results(sizes, device, torch.float32, Rules(0, None, 0.0, window, None))
        try:
            found = _results(sizes, device, dtype, Rules(0, None, 0.0, window, None, varlen=True))
        except Exception as error:  # an old GPU, or a torch without the kernel
            if is_out_of_memory(error):
                raise
            return first_line(error)
        gaps = torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in zip(found, expected)])
        if not (gap := float(gaps.max())) <= TOLERANCE:
            return f"it would differ from SDPA by {gap:.1e}"
    return None
