"""Weights that take no memory until their values are used, so that a rank can read its shard and nothing else."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from onepan.parts import kept_in_fp32
from onepan.weights.rounding import rounded
from onepan.weights.tensor_files import like

Read = Callable[[slice], Tensor]  # the elements of a span, flat

ALL = slice(None)
_WITHOUT_VALUES = {"__get__", "__set__", "__len__", "__hash__", "size", "dim", "numel", "element_size"}
_WITHOUT_VALUES |= {"is_floating_point", "is_complex", "requires_grad_"}
_VIEWS = [getattr(Tensor, name).__get__ for name in ("T", "mT", "H", "mH", "real")]  # attributes that have values


class LazyParameter(nn.Parameter):
    """A parameter with only a shape and a dtype. Any other use reads it whole, and makes it an ordinary parameter.

    On the meta device, a recipe's change to a weight would silently be lost. `read` is None on a rank that cannot see
    the files; the engine gives that rank the first one's values.
    """

    read: Read | None
    stays_lazy = False  # inside `only_looking`

    def __new__(cls, other: Tensor, read: Read | None, requires_grad: bool = False) -> Self:
        nothing = torch.zeros((), dtype=other.dtype).expand(other.shape)
        self = Tensor._make_subclass(cls, nothing, requires_grad)
        self.read = read
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "LazyParameter":
        other = LazyParameter(self, self.read, self.requires_grad)
        other.stays_lazy = self.stays_lazy
        return other

    @property
    def data(self) -> Tensor:
        if self.stays_lazy:
            return whole(self)
        self.data = whole(self)
        return self.data

    @data.setter
    def data(self, values: Tensor) -> None:
        self.__class__ = nn.Parameter  # type: ignore[assignment]
        del self.read
        vars(self).pop("stays_lazy", None)
        self.data = values.data

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _WITHOUT_VALUES or func in _VIEWS:

            def values(tensor: LazyParameter) -> Tensor:
                if tensor.stays_lazy and func is not Tensor.copy_:
                    return whole(tensor)
                tensor.data = whole(tensor)
                return tensor

            args, kwargs = pytree.tree_map_only(LazyParameter, values, (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@contextmanager
def only_looking(module: nn.Module) -> Iterator[None]:
    """Let each use read a copy, so the module never piles up in memory. Only `copy_` and `.data =` change a weight."""

    def mark(stays_lazy: bool) -> None:
        for parameter in module.parameters():
            if isinstance(parameter, LazyParameter):
                parameter.stays_lazy = stays_lazy

    mark(True)
    try:
        yield
    finally:
        mark(False)


def part(tensor: Tensor, span: slice) -> Tensor:
    """Return a span of any tensor's elements, flat. A lazy parameter stays lazy."""
    if not isinstance(tensor, LazyParameter):
        return tensor.detach().flatten()[span]
    if tensor.read is None:
        return torch.empty(len(range(tensor.numel())[span]), dtype=tensor.dtype)
    return tensor.read(span).to(tensor.dtype)


def whole(tensor: Tensor) -> Tensor:
    return part(tensor, ALL).view(tensor.shape) if isinstance(tensor, LazyParameter) else tensor.detach()


def replace(module: nn.Module, new: Callable[[str, nn.Parameter], nn.Parameter]) -> None:
    """Put `new(name, parameter)` in each parameter's place. Those that are tied stay tied."""
    made = {parameter: new(name, parameter) for name, parameter in module.named_parameters()}
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, made[parameter])


def _read_rounded(read: Read, weight: Tensor, name: str, span: slice) -> Tensor:
    values = read(span)
    if values.dtype == weight.dtype:
        return values
    return rounded(values.float(), weight.dtype, name, span.indices(weight.numel())[0])


def cast(module: nn.Module, dtype: torch.dtype, keep: Collection[nn.Parameter] = ()) -> None:
    """Round the parameters, except those in `keep`, to this dtype without bias. A lazy parameter stays lazy."""
    kept = {*keep, *kept_in_fp32(module, dtype)}

    def new(name: str, old: nn.Parameter) -> nn.Parameter:
        if old in kept or old.dtype == dtype or not old.is_floating_point():
            return old
        if isinstance(old, LazyParameter):
            weight = like(old.shape, dtype)
            return LazyParameter(weight, old.read and partial(_read_rounded, old.read, weight, name), old.requires_grad)
        old.data = rounded(old.data, dtype, name)
        return old

    replace(module, new)
