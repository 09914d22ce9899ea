"""The start-up check: does the prefix tree give this model's own logits?"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from common import attention
from common.forward import TreeLM, blocks
from common.head import Head
from common.messages import first_line
from common.tree import Batch, Example, branch

TOLERANCE = 1e-3  # of the logits' spread; fp32 rounding stays about a hundred times below


@contextmanager
def _setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def _in_fp32(model: nn.Module) -> Iterator[None]:
    """Half precision would drown a small fault in noise. Widen the layers one at a time, to spare memory."""
    with ExitStack() as whole, ExitStack() as layer:

        def widen(parameters: Any, stack: ExitStack) -> None:
            for parameter in parameters:
                stack.enter_context(_setting(parameter, "data", parameter.data.float()))

        in_blocks = {parameter for block in blocks(model) for parameter in block.parameters()}
        widen(set(model.parameters()) - in_blocks, whole)
        for block in blocks(model):
            whole.enter_context(block.register_forward_pre_hook(lambda module, _: widen(module.parameters(), layer)))
            whole.enter_context(block.register_forward_hook(lambda *_: layer.close()))
        yield


def _gap(model: TreeLM) -> float:
    """The largest relative difference of the logits, on branches that fork, nest and stand apart."""
    a, b, c = np.random.RandomState(0).randint(0, model.config.vocab_size, (3, 10))
    rows = [a, np.concatenate([a[:7], b[:3]]), np.concatenate([a[:2], b[2:]]), a[:5], c]
    batch = Batch([Example([branch(row) for row in rows])], [0], torch.device("cpu"))
    logits = []
    for tree in (True, False):
        model.use_tree(tree)
        if tree and model.config._attn_implementation != attention.NAME:
            raise NotImplementedError("its attention cannot be replaced")
        logits.append(model.logits(batch)(slice(None)).log_softmax(-1))
    ours, stock = logits
    return float(((ours - stock).std(-1) / stock.std(-1).clamp(min=1e-6)).max())


@torch.no_grad()
def obstacle(model: TreeLM) -> str | None:
    """Why the tree would not be exact for this model, or None if it is. The weights must be whole and on the CPU."""
    if not isinstance(model.base.get_output_embeddings(), Head):
        return "its head is not a plain linear layer"
    kinds = set(getattr(model.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        return f"it has {', '.join(sorted(kinds))} layers"
    with ExitStack() as stack:
        stack.callback(model.train, model.training)
        stack.callback(model.use_tree, model.tree)
        stack.enter_context(_in_fp32(model.eval()))
        if torch.cuda.is_available():  # torchrun leaves a rank one thread, but the other ranks are only waiting
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(32, os.cpu_count() or 1))
        if getattr(model.config, "sliding_window", None):  # the probe is too short to reach a real window
            stack.enter_context(_setting(model.config, "sliding_window", 4))
        try:
            gap = _gap(model)
        except Exception as error:  # unknown model code can fail in any way, and stock rows still work
            return first_line(error)
    return None if gap <= TOLERANCE else f"its logits on a tree differ from its own by {gap:.1e}"
