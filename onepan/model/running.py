"""Following a call's `onepan=` argument through a model. A call without one gets the plain Hugging Face model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from onepan import internals
from onepan.parts import blocks


@dataclass
class LayerCall:
    """One call of a model or a recurrent layer, for the kernels inside it, to which it hands no argument down."""

    onepan: Any
    has_convolved: bool = False  # for mixers.py


current: ContextVar[LayerCall | None] = ContextVar("onepan_layer_call", default=None)


@torch.compiler.disable
def _enter(block: nn.Module, args: object, given: dict[str, Any]) -> None:
    current.set(None if given.get("onepan") is None else LayerCall(given["onepan"]))


def follow(block: nn.Module) -> None:
    """Give each call of the block a `LayerCall` of its own."""
    if _enter not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(_enter, with_kwargs=True)


@contextmanager
def _within(call: LayerCall | None, configs: Sequence[PreTrainedConfig], names: Sequence[str]) -> Iterator[None]:
    """Make the call the current one, and give each config the attention of that name."""
    before, outer_call = [internals.attention_of(config) for config in configs], current.set(call)
    try:
        for config, name in zip(configs, names):
            internals.set_attention(config, name)
        yield
    finally:
        current.reset(outer_call)
        for config, name in zip(configs, before):
            internals.set_attention(config, name)


class AttentionSwitch:
    """Hooks that give a model the attention `name` for as long as a call with `onepan=` lasts."""

    def __init__(self, lm: PreTrainedModel, name: str) -> None:
        self.name = name
        models = [module for module in lm.modules() if isinstance(module, PreTrainedModel)]
        self._configs = list({id(model.config): model.config for model in models}.values())
        self._calls: list[ExitStack] = []
        for model in models:
            model.register_forward_pre_hook(self._enter, with_kwargs=True)
            model.register_forward_hook(self._leave, always_call=True)

    @classmethod
    def of(cls, lm: PreTrainedModel, name: str) -> "AttentionSwitch":
        """Give the model's switch. It keeps the one that it has, since two would wrap each other without end."""
        owners = (getattr(hook, "__self__", None) for hook in lm._forward_pre_hooks.values())
        switch = next((owner for owner in owners if isinstance(owner, cls)), None) or cls(lm, name)
        switch.name = name
        return switch

    def using(self, onepan: Any) -> AbstractContextManager[None]:
        """Attend through this object until the block ends."""
        return _within(LayerCall(onepan), self._configs, [self.name] * len(self._configs))

    def _enter(self, model: nn.Module, args: object, given: dict[str, Any]) -> None:
        self._calls.append(ExitStack())
        if given.get("onepan") is None:
            self._calls[-1].enter_context(_within(None, [], []))
            return
        self._calls[-1].enter_context(self.using(given["onepan"]))
        for module in [model, *blocks(model)] if torch.is_grad_enabled() else ():
            checkpoint = internals.checkpoint_function(module)
            if checkpoint and getattr(checkpoint, "func", None) != self._checkpoint:
                internals.set_checkpoint_function(module, partial(self._checkpoint, checkpoint))

    def _leave(self, *hook_arguments: object) -> None:
        self._calls.pop().close()

    @torch.compiler.disable
    def _checkpoint(self, checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **given: Any) -> Any:
        """Checkpoint a layer with this call's state, since recomputation skips hooks and may follow other batches."""
        call, names = current.get(), [internals.attention_of(config) for config in self._configs]

        def as_in_this_call(*args: Any) -> Any:
            with _within(call, self._configs, names):
                return forward(*args)

        return checkpoint(as_in_this_call, *args, **given)
