"""The start-up check: with which of onepan's features does this model still give its own logits?"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from common.errors import first_line
from common.example import Example
from common.models.head import Head
from common.models.parts import blocks
from common.models.patches import Features
from common.tree.batch import Batch

TOLERANCE = 1e-3  # of the logits' spread; fp32 rounding stays about a hundred times below
CHECKED = ("tree", "head", "fused")

Logits = Callable[[Features, Batch], Tensor]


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


def _batch(vocab_size: int) -> Batch:
    """Branches that fork, nest and stand apart."""
    a, b, c = np.random.RandomState(0).randint(0, vocab_size, (3, 10))
    rows = [a, np.concatenate([a[:7], b[:3]]), np.concatenate([a[:2], b[2:]]), a[:5], c]
    return Batch([Example.of(*rows)], [0], torch.device("cpu"))


def _compare(names: list[str], batch: Batch, logits: Logits) -> dict[str, str]:
    """Try all features at once. If that fails, add one at a time, and keep those that do no harm."""
    try:
        stock = logits(Features(), batch).log_softmax(-1)
    except Exception as error:  # such as kernels that need a GPU
        return dict.fromkeys(names, first_line(error))

    def problem(on: list[str]) -> str | None:
        try:
            ours = logits(Features(**dict.fromkeys(on, True)), batch).log_softmax(-1)
        except Exception as error:  # unknown model code can fail in any way, and its own forward still works
            return first_line(error)
        gap = float(((ours - stock).std(-1) / stock.std(-1).clamp(min=1e-6)).max())
        return None if gap <= TOLERANCE else f"its logits would differ from its own by {gap:.1e}"

    found: dict[str, str] = {}
    working: list[str] = []
    for name in names if problem(names) else ():
        if reason := problem([*working, name]):
            found[name] = reason
        else:
            working.append(name)
    return found


@torch.no_grad()
def obstacles(lm: PreTrainedModel, logits: Logits) -> dict[str, str]:
    """The features that would not be exact, and why. The weights must be whole and on the CPU."""
    config = lm.config.get_text_config()
    found = {}
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if kinds:
        found["tree"] = f"it has {', '.join(sorted(kinds))} layers"
    if not isinstance(lm.get_output_embeddings(), Head):
        found["head"] = "its head is not a plain linear layer"
    with ExitStack() as stack:
        stack.enter_context(_in_fp32(lm))
        if torch.cuda.is_available():  # torchrun leaves a rank one thread, but the other ranks are only waiting
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(min(32, os.cpu_count() or 1))
        if getattr(config, "sliding_window", None):  # the probe is too short to reach a real window
            stack.enter_context(_setting(config, "sliding_window", 4))
        return found | _compare([name for name in CHECKED if name not in found], _batch(config.vocab_size), logits)
