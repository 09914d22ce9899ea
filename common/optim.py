"""The usual parameter groups, for a recipe to hand to the optimizer of its choice."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from common.errors import require


def decay_groups(
    parameters: Mapping[str, Tensor], weight_decay: float, lrs: Mapping[str, float] | None = None
) -> list[dict[str, Any]]:
    """Matrices decay; vectors, norms and biases do not. `lrs` gives a peak rate to the names that start with a key."""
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
