"""Several optimizers as one: their parameter groups, their learning rates and their state."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from onepan.errors import log, require
from onepan.optimizers.trial import Needs, ParamGroup, kind, needs_of, rebuilt, scalars

State = dict[str, Any]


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
            require(
                not closure or closure.default is not closure.empty,
                f"{kind(optimizer)} needs a closure that computes the loss again, which no engine offers",
            )
            if not all(group["params"] for group in optimizer.param_groups):
                log.warning(
                    f"warning: a group of {kind(optimizer)} has no parameter; they have names like {list(trained)[:2]}"
                )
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
        self.param_groups = {
            parameter: (optimizer, group) for optimizer, group in groups for parameter in group["params"]
        }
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
