"""A recipe's optimizers: their learning rates, and what each must see of the weights, which limits the engines."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.console import say
from common.errors import require

Group = dict[str, Any]
State = dict[str, Any]
Needs = Literal["elements", "tensors", "everything"]

PIECES = 3  # that the trial cuts a tensor into


class Optimizers:
    """What `make_optimizer` returned. A group's own `lr` is its peak, and follows the schedule of --lr from there."""

    def __init__(self, made: Optimizer | Sequence[Optimizer], trained: Mapping[str, Tensor], peak_lr: float) -> None:
        self.all = [made] if isinstance(made, Optimizer) else list(made)
        for optimizer in self.all:
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            require(
                not closure or closure.default is not closure.empty,
                f"{kind(optimizer)} needs a closure that computes the loss again, which no engine offers",
            )
            if not all(group["params"] for group in optimizer.param_groups):
                say(f"warning: a group of {kind(optimizer)} has no parameter; they have names like {list(trained)[:2]}")
                optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        self.all = [optimizer for optimizer in self.all if optimizer.param_groups]
        self._check(trained, peak_lr)
        self.needs = {optimizer: _needs(optimizer) for optimizer in self.all}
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
        require(peak_lr or not any(group.get("lr") for group in groups), "a group's own lr needs an --lr above 0")

    def _index(self) -> None:
        """Engines may go on to change a group's parameters, so remember now whose group it is."""
        groups = [(optimizer, group) for optimizer in self.all for group in optimizer.param_groups]
        self.homes = {parameter: (optimizer, group) for optimizer, group in groups for parameter in group["params"]}
        self._initial = [(group, dict(group)) for _, group in groups]

    def set_lr(self, lr: float) -> None:
        for group, initial in self._initial:
            if initial.get("lr") is not None:
                group["lr"] = lr * (initial["lr"] / self._peak_lr if self._peak_lr else 1)

    def group_state(self, parameter: Tensor) -> State:
        """Some optimizers keep counters in their groups: whatever has changed there, or may have."""
        group = self.homes[parameter][1]
        initial = next(initial for same, initial in self._initial if same is group)
        changed = {k: v for k, v in group.items() if k not in initial or v is not initial[k] or isinstance(v, Tensor)}
        return {key: value for key, value in changed.items() if key not in ("params", "lr")}

    def needs_beside(self, parameters: Collection[Tensor]) -> dict[Optimizer, Needs]:
        """The needs of the optimizers that hold anything but these parameters."""
        return {one: need for one, need in self.needs.items() if _filtered(one, set(parameters), inside=False)}

    def split_off(self, parameters: Collection[Tensor]) -> list[Optimizer]:
        """Give these parameters optimizers of their own, of the same classes and settings, and return those."""
        apart, twins = set(parameters), []
        for optimizer in list(self.all):
            theirs, rest = (_filtered(optimizer, apart, keep) for keep in (True, False))
            if theirs and rest:
                optimizer.param_groups = rest
                twins.append(_rebuilt(optimizer, theirs))
                self.all.append(twins[-1])
            elif theirs:
                twins.append(optimizer)
        self._index()
        return twins


def kind(optimizer: Optimizer) -> str:
    return type(optimizer).__name__


def _filtered(optimizer: Optimizer, parameters: set[Tensor], inside: bool) -> list[Group]:
    groups = [{**g, "params": [p for p in g["params"] if (p in parameters) == inside]} for g in optimizer.param_groups]
    return [group for group in groups if group["params"]]


def _rebuilt(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    arguments = inspect.signature(type(optimizer)).parameters
    return type(optimizer)(groups, **{key: value for key, value in optimizer.defaults.items() if key in arguments})


def step_alone(optimizer: Optimizer, group: Group, parameter: Tensor) -> None:
    """Update one parameter with a group's settings."""
    groups, optimizer.param_groups = optimizer.param_groups, [{**group, "params": [parameter]}]
    optimizer.step()
    optimizer.param_groups = groups


def _trial(optimizer: Optimizer, way: Needs, piece: int = 0) -> list[Tensor]:
    """Three updates of made-up weights by a twin that sees them all, one tensor at a time, or a flat piece of each."""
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
    twin = _rebuilt(optimizer, groups)
    for step in range(3):
        for parameter, _, gradients in tensors:
            parameter.grad = gradients[step].clone()
        if way == "tensors":
            for group, parameter in [(g, p) for g in twin.param_groups for p in g["params"]]:
                step_alone(twin, group, parameter)
        else:
            twin.step()
    for state in twin.state.values():
        unstorable = _unstorable(state)
        require(not unstorable, f"{kind(optimizer)} keeps a {unstorable} in its state, which no checkpoint can hold")
    return [(parameter.detach() - start).flatten() for parameter, start, _ in tensors]


def _trial_update(optimizer: Optimizer, way: Needs) -> Tensor:
    """Each piece has a twin of its own, as it would have a rank of its own."""
    by_piece = [_trial(optimizer, way, piece) for piece in range(PIECES if way == "elements" else 1)]
    return torch.cat([torch.cat(pieces) for pieces in zip(*by_piece)])


def _unstorable(value: object) -> str:
    """The name of a type in it that is no tensor and has no place in JSON."""
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next(filter(None, map(_unstorable, value)), "")
    return "" if isinstance(value, Tensor | str | int | float | None) else type(value).__name__


def _needs(optimizer: Optimizer) -> Needs:
    """The least that it must see at once to give its usual update. A trial decides, since any class may come."""
    usual = None
    ways: tuple[Needs, ...] = ("everything", "elements", "tensors")
    for way in ways:
        try:
            update = _trial_update(optimizer, way)
        except (ValueError, RuntimeError, TypeError, KeyError, IndexError, AttributeError, AssertionError):
            continue  # Muon, for one, refuses flat weights
        if way == "everything":
            usual = update
        elif usual is not None and (update - usual).norm() <= 1e-4 * usual.norm():
            return way
    return "everything"
