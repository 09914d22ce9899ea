"""Any torch optimizers as one: their groups, learning rates and state, and whether they can update shards.

A trial on random weights shows how much of them an optimizer of any class must see at once.
"""

import copy
import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from onepan.errors import log, require

State = dict[str, Any]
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


def decay_groups(
    parameters: Mapping[str, Tensor], weight_decay: float, lrs: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Group parameters so that matrices decay, but no vector, norm or bias. `lrs` maps name prefixes to peak rates."""
    lrs = lrs or {}
    for prefix in lrs:
        matches = any(name.startswith(prefix) for name in parameters)
        require(matches, f"no trained parameter starts with {prefix!r}; they have names like {list(parameters)[:2]}")
    groups = defaultdict(list)
    for name, parameter in parameters.items():
        is_exempt = parameter.ndim < 2 or name.endswith("bias") or "norm" in name.lower()
        lr = next((lr for prefix, lr in lrs.items() if name.startswith(prefix)), None)
        groups[0.0 if is_exempt else weight_decay, lr].append(parameter)
    return [
        {"params": members, "weight_decay": decay, **({} if lr is None else {"lr": lr})}
        for (decay, lr), members in groups.items()
    ]


class Optimizers:
    """The optimizers that `make_optimizer` returned. A group's own `lr` is its peak, which the schedule scales."""

    def __init__(self, made: Optimizer | Sequence[Optimizer], trained: Mapping[str, Tensor], peak_lr: float) -> None:
        self.all = [made] if isinstance(made, Optimizer) else list(made)
        for optimizer in self.all:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            can_step, name = not closure or closure.default is not closure.empty, kind(optimizer)
            require(can_step, f"{name} needs a closure that computes the loss again, which no engine offers")
            if not all(group["params"] for group in optimizer.param_groups):
                log.warning(f"warning: a group of {name} has no parameter; they have names like {list(trained)[:2]}")
                optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        self.all = [optimizer for optimizer in self.all if optimizer.param_groups]
        self._check(trained, peak_lr)
        self.needs = {optimizer: needs_of(optimizer) for optimizer in self.all}
        self._peak_lr = peak_lr
        self._index()

    def _check(self, trained: Mapping[str, Tensor], peak_lr: float) -> None:
        groups = [group for optimizer in self.all for group in optimizer.param_groups]
        held = [parameter for group in groups for parameter in group["params"]]
        distinct = set(held)
        require(len(distinct) == len(held), "a parameter is in two of the optimizer's groups")
        require(
            distinct <= set(trained.values()),
            "the optimizer holds a tensor that make_optimizer was not given; pass your own to the Engine as extras=",
        )
        left_out = [name for name, parameter in trained.items() if parameter not in distinct]
        require(
            not left_out,
            f"no optimizer holds {len(left_out)} of the trained parameters, such as {left_out[:2]}; "
            "to freeze them, call requires_grad_(False) before the Engine is made",
        )
        require(peak_lr or not any(group.get("lr") for group in groups), "a group's own lr needs a `lr` above 0")

    def _index(self) -> None:
        """Record each parameter's optimizer and group now, since an engine may later change a group's parameters."""
        groups = [(optimizer, group) for optimizer in self.all for group in optimizer.param_groups]
        self.param_groups = {weight: (optimizer, group) for optimizer, group in groups for weight in group["params"]}
        self._initial = [(group, dict(group)) for _, group in groups]
        self._initial_scalars = {optimizer: scalars(optimizer) for optimizer in self.all}

    def set_lr(self, lr: float) -> None:
        for group, initial in self._initial:
            if initial.get("lr") is not None:
                group["lr"] = lr * (initial["lr"] / self._peak_lr if self._peak_lr else 1)

    def group_state(self, parameter: Tensor) -> State:
        """Return what has changed, or may have, in the parameter's group, where some optimizers keep counters."""
        group = self.param_groups[parameter][1]
        initial = next(initial for same, initial in self._initial if same is group)
        return {key: value for key, value in _changed(group, initial).items() if key not in ("params", "lr")}

    def attribute_state(self, optimizer: Optimizer) -> State:
        """Return what has changed, or may have, in the optimizer's attributes, where some keep counters."""
        return _changed(scalars(optimizer), self._initial_scalars[optimizer])

    def needs_beside(self, parameters: Collection[Tensor]) -> dict[Optimizer, Needs]:
        """Return the needs of the optimizers that hold any parameter other than these."""
        return {one: need for one, need in self.needs.items() if _filtered(one, set(parameters), inside=False)}

    def split_off(self, parameters: Collection[Tensor]) -> list[Optimizer]:
        """Give these parameters optimizers of their own, of the same classes and settings, and return those."""
        apart, separate = set(parameters), []
        for optimizer in list(self.all):
            theirs, rest = (_filtered(optimizer, apart, keep) for keep in (True, False))
            if theirs and rest:
                optimizer.param_groups = rest
                separate.append(rebuilt(optimizer, theirs))
                self.all.append(separate[-1])
            elif theirs:
                separate.append(optimizer)
        self._index()
        return separate


def _changed(now: State, initial: State) -> State:
    return {k: v for k, v in now.items() if k not in initial or v is not initial[k] or isinstance(v, Tensor)}


def _filtered(optimizer: Optimizer, parameters: set[Tensor], inside: bool) -> list[ParamGroup]:
    groups = [{**g, "params": [p for p in g["params"] if (p in parameters) == inside]} for g in optimizer.param_groups]
    return [group for group in groups if group["params"]]
