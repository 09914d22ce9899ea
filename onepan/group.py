"""The ranks that work together, and the few collectives that they need. One process alone needs no set-up."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import psutil
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from onepan.errors import Failure, keep_traceback

T = TypeVar("T")


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Copy an array or list to the device. Unlike a plain copy, this does not wait for a GPU's queued work."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if tensor.is_cpu and device.type == "cuda":
        tensor = tensor.contiguous().pin_memory()
    return tensor.to(device, non_blocking=True)


def free_bytes(device: torch.device) -> int:
    """Return the memory that this process could still take: the GPU's, or its share of the host's."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


@contextmanager
def all_cores() -> Iterator[None]:
    """Use this rank's share of the host's cores. torchrun gives it one thread, which suits only work on a GPU."""
    before = torch.get_num_threads()
    share = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(max(before, share))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _outcome(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Failure as failure:
        keep_traceback(failure)
        return failure


def _result(outcome: T | Failure) -> T:
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


@dataclass(frozen=True)
class Group:
    """A process group, with this rank's place in it and its device."""

    rank: int
    size: int
    device: torch.device
    process_group: dist.ProcessGroup | None = None  # None is torch's default one

    @staticmethod
    def of(process_group: dist.ProcessGroup | None, device: torch.device) -> "Group":
        return Group(dist.get_rank(process_group), dist.get_world_size(process_group), device, process_group)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def tensor(self, values: ArrayLike, dtype: torch.dtype | None = None) -> torch.Tensor:
        """Copy an array or list to this rank's device, without blocking."""
        return to_device(values, self.device, dtype)

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        """Sum each value over the ranks, in double precision."""
        total = torch.tensor([float(value) for value in values], dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(total, group=self.process_group)
        return total.tolist()

    def share(self, count: int) -> slice:
        """Return this rank's slice of a list of `count` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def any(self, flag: bool) -> bool:
        return self.sum(flag)[0] > 0

    def gather(self, value: T) -> list[T]:
        """Gather every rank's value on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.process_group)
        return values

    def broadcast(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """Send the first rank's tensor to every rank's device. The other ranks pass None."""
        shape, dtype = self.on_main(lambda: (tensor.shape, tensor.dtype))  # type: ignore[union-attr]
        shared = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor is not None:
            shared.copy_(tensor)
        if self.size > 1:
            dist.broadcast(shared, group=self.process_group, group_src=0)
        return shared

    def in_order(self, mine: dict[int, T]) -> list[T]:
        """Merge the ranks' {index: value} dicts into one list, sorted by index, on every rank."""
        numbered = {number: value for part in self.gather(mine) for number, value in part.items()}
        return [numbered[number] for number in sorted(numbered)]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. If it fails on one rank, it fails on all."""
        return [_result(outcome) for outcome in self.gather(_outcome(work))]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, which waits for no other. Every rank gets its result or its failure."""
        outcome: list[Any] = [_outcome(work) if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, group=self.process_group, group_src=0)
        return _result(outcome[0])


ALONE = Group(0, 1, torch.device("cpu"))
