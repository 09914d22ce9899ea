"""A trial on random weights that shows how much of them an optimizer of any class must see at once."""

import copy
import inspect
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onepan.errors import require

ParamGroup = dict[str, Any]
Needs = Literal["elements", "tensors", "everything"]

PIECES = 3  # the number of shards that the trial cuts a tensor into


def kind(optimizer: Optimizer) -> str:
    return type(optimizer).__name__


def scalars(optimizer: Optimizer) -> dict[str, Any]:
    """Return the settings and counters that the optimizer keeps as attributes."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if isinstance(value, str | int | float | None) or (isinstance(value, Tensor) and not value.ndim)
    }


def rebuilt(optimizer: Optimizer, groups: list[ParamGroup]) -> Optimizer:
    """Build an optimizer of the same class and settings, for other parameters."""
    known = vars(optimizer) | optimizer.defaults
    arguments = list(inspect.signature(type(optimizer)).parameters)[1:]
    optimizer_copy = type(optimizer)(groups, **{name: known[name] for name in arguments if name in known})
    vars(optimizer_copy).update(copy.deepcopy(scalars(optimizer)))
    return optimizer_copy


def step_alone(optimizer: Optimizer, group: ParamGroup, parameter: Tensor) -> None:
    """Update one parameter with a group's settings."""
    groups, optimizer.param_groups = optimizer.param_groups, [{**group, "params": [parameter]}]
    optimizer.step()
    optimizer.param_groups = groups


def _trial(optimizer: Optimizer, way: Needs, piece: int = 0) -> list[Tensor]:
    """Step a copy of the optimizer three times on random weights: all at once, tensor by tensor, or one flat shard."""
    random = torch.Generator().manual_seed(0)
    device = optimizer.param_groups[0]["params"][0].device
    groups, tensors = [], []
    for group in optimizer.param_groups:
        members = []
        for size, original in ((1.0, group["params"][0]), (3.0, group["params"][-1])):
            shape = (160, 130, 2, 2, 2)[: original.ndim] or (PIECES,)  # some optimizers treat small tensors apart
            values = (0.01 * size * torch.randn(4, *shape, generator=random)).to(device)
            start, *gradients = values.flatten(1).chunk(PIECES, dim=1)[piece] if way == "elements" else values
            members.append((nn.Parameter(start.clone()), start, gradients))
        settings = {"lr": 0.01} if group.get("lr") is not None else {}
        groups.append({**group, **settings, "params": [parameter for parameter, _, _ in members]})
        tensors += members
    optimizer_copy = rebuilt(optimizer, groups)
    before = _other_attributes(optimizer_copy)
    for step in range(3):
        for parameter, _, gradients in tensors:
            parameter.grad = gradients[step].clone()
        if way == "tensors":
            for group, parameter in [(g, p) for g in optimizer_copy.param_groups for p in g["params"]]:
                step_alone(optimizer_copy, group, parameter)
        else:
            optimizer_copy.step()
    for name, value in _other_attributes(optimizer_copy).items():
        is_same = value == before.get(name)
        require(is_same, f"{kind(optimizer)} keeps state in self.{name}, which no checkpoint can hold")
    for state in optimizer_copy.state.values():
        unstorable = _unstorable(state)
        require(not unstorable, f"{kind(optimizer)} keeps a {unstorable} in its state, which no checkpoint can hold")
    return [(parameter.detach() - start).flatten() for parameter, start, _ in tensors]


def _trial_update(optimizer: Optimizer, way: Needs) -> Tensor:
    """Return the trial's update as one vector. Each shard gets its own copy of the optimizer, as each rank would."""
    by_shard = [_trial(optimizer, way, piece) for piece in range(PIECES if way == "elements" else 1)]
    return torch.cat([torch.cat(shards) for shards in zip(*by_shard)])


def _other_attributes(optimizer: Optimizer) -> dict[str, str]:
    """Return the attributes that a checkpoint does not hold, as text in which a change shows."""
    others = {}
    for name, value in vars(optimizer).items():
        if isinstance(value, Optimizer):  # one that it wraps
            others[name] = "" if value.state is optimizer.state else repr(value.state)
        elif isinstance(value, Tensor | list | dict) and name not in ("state", "param_groups", *scalars(optimizer)):
            others[name] = repr(value)
    return others


def _unstorable(value: object) -> str:
    """Name a type in the value that is neither a tensor nor storable in JSON, or return ""."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next(filter(None, map(_unstorable, value)), "")
    return "" if isinstance(value, Tensor | str | int | float | None) else type(value).__name__


def needs_of(optimizer: Optimizer) -> Needs:
    """Find the least that the optimizer must see at once to give its usual update. ZeRO-3 also steps part by part."""
    needs: Needs = "everything"
    lesser: tuple[Needs, ...] = ("tensors", "elements")
    with suppress(ValueError, RuntimeError, TypeError, KeyError, IndexError, AttributeError, AssertionError):
        usual = _trial_update(optimizer, "everything")
        for way in lesser:  # Muon, for one, raises on flat weights
            if not (_trial_update(optimizer, way) - usual).norm() <= 1e-4 * usual.norm():
                break
            needs = way
    return needs
