"""A recipe's own state as JSON, such that a resume gets back exactly what was saved."""

from typing import Any

from common.errors import require

_TUPLE = "onepan:tuple"


def encoded(value: object, name: str) -> Any:
    """Refuses what JSON would change or cannot hold. `name` says where the value stands."""
    if isinstance(value, dict):
        for key in value:
            require(isinstance(key, str), f"cannot save {name}: a resume would turn its key {key!r} into a string")
        return {key: encoded(inner, f"{name}[{key!r}]") for key, inner in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) in (int, float) else encoded(item, name) for item in value]
        return items if isinstance(value, list) else {_TUPLE: items}
    is_plain = isinstance(value, str | int | float | None)
    require(is_plain, f"cannot save {name}: it holds a {type(value).__name__}, which is no JSON value")
    return value


def decoded(value: Any) -> Any:
    if isinstance(value, dict):
        return tuple(decoded(value[_TUPLE])) if _TUPLE in value else {key: decoded(x) for key, x in value.items()}
    return list(map(decoded, value)) if isinstance(value, list) else value
