"""Compiling a model: one compiled layer serves all layers of its kind, and all shapes of tree.

Attention stays outside the compiler, since its calls follow the tree. In training it therefore cuts a layer's graph.
Without gradients it is an opaque operator, so a layer is one graph, and a sampler's pass can be one too.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from onepan import parts
from onepan.model import routing
from onepan.tree.sdpa import Rules

# Training, checkpointing, evaluation, prefill and decoding each need graphs, and a first layer its own. At torch's
# limit of 8, later ones would run uncompiled.
MOST_GRAPHS = 64
NO_GRAPH = TorchDynamoException, FailOnRecompileLimitHit


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask_key: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float | None,
    varlen: bool,
) -> Tensor:
    window, chunk = (size or None for size in mask_key.tolist())
    rules = Rules(scale, 0.0, window, softcap, varlen, chunk, sinks)
    return routing.current.get()(q, k, v, rules).contiguous()  # an operator takes only tensors and numbers


def _empty_result(q: Tensor, k: Tensor, v: Tensor, *others: object) -> Tensor:
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3])


torch.library.define("onepan::attention", torch.library.infer_schema(_attention, mutates_args=()))
torch.library.impl("onepan::attention", "default", _attention)
torch.library.register_fake("onepan::attention", _empty_result)


def _attend_in_graph(mask_key: Tensor, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> Tensor:
    """Call the attention operator. `mask_key` holds the window and chunk, which as ints would be compiled in."""
    options = given.get("s_aux"), given.get("scaling"), given.get("softcap"), given.get("varlen", False)
    return torch.ops.onepan.attention(q.to(v.dtype), k.to(v.dtype), v, mask_key, *options)


@torch.compile(dynamic=True, fullgraph=True)
def forward_whole(body: nn.Module, **inputs: Any) -> Any:
    """Run all layers as one graph. If that cannot be done, raise one of NO_GRAPH before any layer runs."""
    return body.forward(**inputs)


def compile_blocks(model: nn.Module) -> None:
    torch._dynamo.config.recompile_limit = max(MOST_GRAPHS, torch._dynamo.config.recompile_limit)
    torch._dynamo.config.skip_nnmodule_hook_guards = False  # or a layer with a hook could get another's graph
    for block in parts.blocks(model):
        layers: list[Any] = [one for one in block.modules() if hasattr(one, "is_causal") and hasattr(one, "config")]
        for layer in layers:
            n = getattr(layer, "layer_idx", None)
            if n is not None and not routing.is_tuned_by_position(layer):  # its config then fully describes it
                mask_key = torch.tensor([parts.window_of(layer.config, n) or 0, parts.chunk_of(layer.config, n) or 0])
                layer.attend_in_graph = partial(_attend_in_graph, mask_key)
        block.compile(dynamic=True)
