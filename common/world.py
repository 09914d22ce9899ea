"""The process group: who we are, and the few collectives that recipes need."""

import atexit
import ctypes
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from numpy.typing import ArrayLike

from onepan.errors import Failure, first_line, keep_traceback, require

T = TypeVar("T")

PATIENCE = timedelta(hours=2)  # with a rank that is alive, but still downloading, encoding or sampling

TICKS = 20  # silent ones that make the timeout. They are counted, so a job that was suspended does not time out.
_LEFT = 2**40  # added to the heartbeat of a rank that has finished


def to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """An array or list as a tensor. A plain copy to a GPU would make the host wait for all the work queued there."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor if device.type == "cpu" else tensor.contiguous().pin_memory().to(device, non_blocking=True)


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
class World:
    rank: int
    size: int
    device: torch.device
    store: dist.Store
    group: dist.ProcessGroup | None = None  # None is that of training

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def tensor(self, values: ArrayLike, dtype: torch.dtype | None = None) -> torch.Tensor:
        """An array or list on this rank's device, without waiting for it."""
        return to_device(values, self.device, dtype)

    def sum(self, *values: float | torch.Tensor) -> list[float]:
        """Each value summed over the ranks, in double precision."""
        total = torch.tensor([float(value) for value in values], dtype=torch.float64, device=self.device)
        if self.size > 1:
            dist.all_reduce(total, group=self.group)
        return total.tolist()

    def share(self, count: int) -> slice:
        """This rank's part of a list."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def any(self, flag: bool) -> bool:
        return self.sum(flag)[0] > 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The first rank's tensor, on every rank's device. The others pass None."""
        shape, dtype = self.on_main(lambda: (tensor.shape, tensor.dtype))  # type: ignore[union-attr]
        shared = torch.empty(shape, dtype=dtype, device=self.device)
        if tensor is not None:
            shared.copy_(tensor)
        if self.size > 1:
            dist.broadcast(shared, 0, self.group)
        return shared

    def in_order(self, mine: dict[int, T]) -> list[T]:
        """Values that the ranks hold under their numbers, as one list on every rank."""
        numbered = {number: value for part in self.gather(mine) for number, value in part.items()}
        return [numbered[number] for number in sorted(numbered)]

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. If it fails on one rank, it fails on all."""
        return [_result(outcome) for outcome in self.gather(_outcome(work))]

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank alone. Every rank gets its result, or its failure. The first waits for none."""
        outcome: list[Any] = [_outcome(work) if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0, self.group)
        return _result(outcome[0])

    def cpu_group(self) -> "World":
        """The same ranks on the host, for a thread whose collectives must not mix with those of training."""
        group = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None
        return replace(self, device=torch.device("cpu"), group=group)

    def is_first_to_fail(self) -> bool:
        """Needs no collective, which the other ranks might never reach."""
        try:
            return self.store.add("onepan/failed", 1) == 1
        except RuntimeError:  # the store has gone down with its node
            return os.environ.get("LOCAL_RANK", "0") == "0"

    def wait_to_leave(self, seconds: float = 10.0) -> None:
        """Give the other ranks time to get here too. No collective either, since they may never come."""
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):
            self.store.add("onepan/leaving", 1)
            while self.store.add("onepan/leaving", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.01)

    def close(self) -> None:
        dist.destroy_process_group()


ALONE = World(0, 1, torch.device("cpu"), dist.HashStore())  # for work that one process does by itself


def keep_freed_memory(up_to: int = 2**28) -> None:
    """glibc returns large blocks to the system, and every update then pays again to fault them in."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, -1)
        mallopt(mmap_threshold, up_to)


@contextmanager
def all_cores() -> Iterator[None]:
    """This rank's share of the host's cores. torchrun leaves it one thread, which suits only work on a GPU."""
    before = torch.get_num_threads()
    share = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(max(before, share))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _fresh_store(rank: int, size: int) -> dist.Store:
    """torchrun keeps its store across restarts, and the ranks would wait for ever at their dead forerunners' addresses.

    So they agree on a new prefix. The restart count cannot serve as one, because nodes count differently.
    """
    store, name = next(dist.rendezvous("env://", timeout=PATIENCE))[0], uuid.uuid4().hex
    if rank:
        store.set(f"onepan/asks/{rank}", name)
        name = store.get(f"onepan/answers/{name}").decode()
        store.add(f"{name}/joined", 1)
    while not rank and store.add(f"{name}/joined", 0) < size - 1:  # an ask may be stale, so keep answering
        for other in range(1, size):
            store.set(f"onepan/answers/{store.get(f'onepan/asks/{other}').decode()}", name)
        time.sleep(0.01)
    return dist.PrefixStore(name, store)


def _connect(backend: str, store: dist.Store, rank: int, size: int) -> None:
    try:
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=PATIENCE)
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise Failure(
            "the ranks cannot connect to each other. Set GLOO_SOCKET_IFNAME, and NCCL_SOCKET_IFNAME on GPUs, to the "
            f"network interface that joins the nodes; `ip -brief address` lists them. ({first_line(error)})"
        ) from None


@cache
def _start() -> World:
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if torch.cuda.is_available():
        index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
        require(index < count, f"--nproc-per-node is more than the {count} GPU(s) of this machine")
        device, backend = torch.device("cuda", index), "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(device)
        # SDPA would prefer cuDNN on an H100, which plans anew for every shape, and trees seldom repeat one.
        torch.backends.cuda.enable_cudnn_sdp(False)
    else:
        device, backend = torch.device("cpu"), "gloo"
        keep_freed_memory()
        # Threaded scatter-adds would otherwise sum in any order, and a resumed run would drift.
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    store = _fresh_store(rank, size) if size > 1 else dist.HashStore()
    _connect(backend, store, rank, size)
    # Gloo's threads need the GIL to free the last collective's tensors. If they still wait for it when Python shuts
    # down, a finished run aborts. They cannot be joined while a model holds the group, so give them their turn.
    atexit.register(time.sleep, 0.1)
    return World(rank, size, device, store)


def join() -> World:
    """The ranks that torchrun or accelerate started, joined at the first call. Plain `python` is a world of one."""
    world = _start()
    if world.device.type == "cuda":  # torch.cuda.set_device may have chosen another GPU since
        return replace(world, device=torch.device("cuda", torch.cuda.current_device()))
    return world


class Heartbeat:
    """Notices a silent rank: the first watches all others, and they watch the first.

    A node that dies closes no connection, and a limit on collectives cannot tell it from one that is still downloading.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, minutes: float) -> None:
        self._rank = rank
        self._store = store.clone()  # type: ignore[attr-defined]  # a connection on which nothing else waits
        self._heartbeats = dict.fromkeys([0] if rank else range(1, size), 0)
        self._minutes, self._tick = minutes, 60 * minutes / TICKS
        self._ended = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch, daemon=True).start()  # apart, since a dead store blocks the other

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store has gone, and so all will seem silent
            while True:
                self._store.add(f"onepan/heartbeat/{self._rank}", 1)
                self._heartbeats = {rank: self._store.add(f"onepan/heartbeat/{rank}", 0) for rank in self._heartbeats}
                if self._ended.wait(self._tick):
                    self._store.add(f"onepan/heartbeat/{self._rank}", _LEFT)
                    return

    def _watch(self) -> None:
        last, silent = dict(self._heartbeats), dict.fromkeys(self._heartbeats, 0)
        while not self._ended.wait(self._tick):
            for rank, heartbeat in self._heartbeats.items():
                silent[rank] = silent[rank] + 1 if last[rank] == heartbeat < _LEFT else 0
                last[rank] = heartbeat
                if silent[rank] >= TICKS:
                    self._give_up(rank)

    def _give_up(self, rank: int) -> None:
        cause = f"rank {rank} has been silent for {self._minutes:g} minutes (--rank-timeout)"
        print(
            f"\nonepan: error: {cause}; its node may be down. The same command resumes\n", file=sys.stderr, flush=True
        )
        os._exit(1)  # the main thread may be deep in a collective

    def end(self) -> None:
        self._ended.set()
        self._beating.join(5)
