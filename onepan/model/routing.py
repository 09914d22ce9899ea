"""Routing attention to the `onepan=` argument of a call. A call without one gets the plain Hugging Face model."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from onepan import internals
from onepan.group import to_device
from onepan.parts import blocks, chunk_of, window_of
from onepan.tree.sdpa import Rules

TREE_ATTENTION, VARLEN_ATTENTION = "onepan_tree", "onepan_varlen"

# The `onepan=` of the call that is under way, for the kernels to which a model hands no argument down.
current: ContextVar[Any] = ContextVar("onepan", default=None)


def is_tuned_by_position(module: Any) -> bool:
    return getattr(module, "attn_temperature_tuning", False) and not module.use_rope


def _tuned_by_position(module: Any, q: Tensor, positions: Tensor) -> Tensor:
    """Rescale Llama 4's queries by position. It scaled them by their index in the row, which differs on a tree."""

    def scale(at: Tensor) -> Tensor:
        return torch.log1p(torch.floor((at.float() + 1) / module.floor_scale)) * module.attn_scale + 1

    return q * (scale(positions) / scale(torch.arange(q.shape[2], device=q.device)))[:, None, :, None]


def attention_forward(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, *, onepan: Any = None, **given: Any
) -> tuple[Tensor, None]:
    """Attend through the `onepan=` object that the model was called with. transformers calls this in every layer."""
    if hasattr(module, "attend_in_graph") and torch.compiler.is_compiling() and not torch.is_grad_enabled():
        return module.attend_in_graph(q, k, v, given), None  # see compiling.py
    return _attend(module, q, k, v, mask, onepan, given), None


@torch.compiler.disable
def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, onepan: Any, given: dict[str, Any]) -> Tensor:
    if onepan is None:
        raise NotImplementedError("it does not hand its arguments down to attention")
    if any(x is not None for x in (mask, given.get("attention_mask"), given.get("position_bias"))):
        raise NotImplementedError("its attention has a bias or a mask of its own")
    if is_tuned_by_position(module):
        q = _tuned_by_position(module, q, to_device(onepan.depth, q.device).view(len(q), -1))
    window, chunk = given.get("sliding_window"), None
    if hasattr(module, "config") and module.layer_idx is not None:  # Zamba's layers share one attention
        window, chunk = window_of(module.config, module.layer_idx), chunk_of(module.config, module.layer_idx)
    scale, dropout, varlen = given.get("scaling"), given.get("dropout", 0.0), given.get("varlen", False)
    rules = Rules(scale, dropout, window, given.get("softcap"), varlen, chunk, given.get("s_aux"))
    return onepan(q.to(v.dtype), k.to(v.dtype), v, rules)


class AttentionSwitch:
    """Hooks that give a model the attention `name` for as long as a call with `onepan=` lasts."""

    def __init__(self, lm: PreTrainedModel) -> None:
        self.name = TREE_ATTENTION
        models = [module for module in lm.modules() if isinstance(module, PreTrainedModel)]
        self._configs = list({id(model.config): model.config for model in models}.values())
        self._calls: list[ExitStack] = []
        for model in models:
            model.register_forward_pre_hook(self._enter, with_kwargs=True)
            model.register_forward_hook(self._leave, always_call=True)

    @classmethod
    def of(cls, lm: PreTrainedModel) -> "AttentionSwitch":
        """Give the model's switch. It keeps the one that it has, since two would wrap each other without end."""
        AttentionInterface.register(TREE_ATTENTION, attention_forward)
        AttentionInterface.register(VARLEN_ATTENTION, partial(attention_forward, varlen=True))
        owners = (getattr(hook, "__self__", None) for hook in lm._forward_pre_hooks.values())
        switch = next((owner for owner in owners if isinstance(owner, cls)), None) or cls(lm)
        switch.name = TREE_ATTENTION
        return switch

    @contextmanager
    def using(self, onepan: Any) -> Iterator[None]:
        """Attend through this object, unless it is None, until the block ends."""
        with ExitStack() as undo:
            undo.callback(current.reset, current.set(onepan))
            for config in () if onepan is None else self._configs:
                undo.callback(internals.swap_attention, config, internals.swap_attention(config, self.name))
            yield

    def _enter(self, model: nn.Module, args: object, given: dict[str, Any]) -> None:
        self._calls.append(ExitStack())
        self._calls[-1].enter_context(self.using(given.get("onepan")))
        for module in [model, *blocks(model)] if "onepan" in given and torch.is_grad_enabled() else ():
            checkpoint = vars(module).get(internals.CHECKPOINT_FUNCTION)
            if checkpoint and getattr(checkpoint, "func", None) != self._checkpoint:
                setattr(module, internals.CHECKPOINT_FUNCTION, partial(self._checkpoint, checkpoint))

    def _leave(self, *hook_arguments: object) -> None:
        self._calls.pop().close()

    @torch.compiler.disable
    def _checkpoint(self, checkpoint: Callable[..., Any], forward: Callable[..., Any], *args: Any, **given: Any) -> Any:
        """Checkpoint a layer with this call's state, since recomputation skips hooks and may follow other batches."""
        as_in_this_call = self.using(current.get())
        return checkpoint(as_in_this_call(forward), *args, **given)
