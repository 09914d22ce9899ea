"""The `onepan=` argument of the layer that is running, for code that the model does not hand it down to."""

from typing import Any

import torch
from torch import nn


class _Layer:
    onepan: Any = None
    has_convolved = False  # for mixers.py


layer = _Layer()


@torch.compiler.disable
def _enter(block: nn.Module, args: object, given: dict[str, Any]) -> None:
    layer.onepan = given.get("onepan")


@torch.compiler.disable
def _leave(*hook_arguments: object) -> None:
    layer.onepan = None  # it may hold a sampler's cache


def follow(block: nn.Module) -> None:
    if _enter not in block._forward_pre_hooks.values():
        block.register_forward_pre_hook(_enter, with_kwargs=True)
        block.register_forward_hook(_leave, always_call=True)
