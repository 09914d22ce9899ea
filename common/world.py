"""Joining the ranks that a launcher has started, and noticing when one of them is gone."""

import atexit
import os
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from onepan.errors import Failure, first_line, require
from onepan.group import Group

PATIENCE = timedelta(hours=2)  # how long to wait for a rank that is alive, but still downloading, encoding or sampling

TICKS = 20  # silent checks that make a timeout. They are counted, so a job that was suspended does not time out.
_LEFT = 2**40  # added to the heartbeat of a rank that has finished


@dataclass(frozen=True, kw_only=True)
class World(Group):
    """All ranks of the job, and the key-value store through which they met."""

    store: dist.Store

    def is_first_to_fail(self) -> bool:
        """Say whether this rank is the first to fail, without a collective, which the others might never reach."""
        try:
            return self.store.add("onepan/failed", 1) == 1
        except RuntimeError:  # the store has gone down with its node
            return os.environ.get("LOCAL_RANK", "0") == "0"

    def wait_to_leave(self, seconds: float = 10.0) -> None:
        """Give the other ranks time to get here too, without a collective, since they may never come."""
        deadline = time.monotonic() + seconds
        with suppress(RuntimeError):
            self.store.add("onepan/leaving", 1)
            while self.store.add("onepan/leaving", 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.01)

    def close(self) -> None:
        dist.destroy_process_group()


def _fresh_store(rank: int, size: int) -> dist.Store:
    """Connect to the job's store under a new prefix, on which the ranks agree.

    torchrun keeps its store across restarts, so the ranks would otherwise wait for ever at dead ranks' addresses.
    The restart count cannot serve as the prefix, because nodes count differently.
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
    else:
        device, backend = torch.device("cpu"), "gloo"
    store = _fresh_store(rank, size) if size > 1 else dist.HashStore()
    _connect(backend, store, rank, size)
    # Gloo's threads need the GIL to free the last collective's tensors. If they still wait for it when Python shuts
    # down, a finished run aborts. They cannot be joined while a model holds the group, so give them their turn.
    atexit.register(time.sleep, 0.1)
    return World(rank, size, device, store=store)


def join() -> World:
    """Return the ranks that torchrun or accelerate started, connected at the first call. Plain `python` is one rank."""
    world = _start()
    if world.device.type == "cuda":  # torch.cuda.set_device may have chosen another GPU since
        return replace(world, device=torch.device("cuda", torch.cuda.current_device()))
    return world


@cache
def cpu_group() -> Group:
    """Return a CPU group of all ranks, for a thread whose collectives must not mix with those of training."""
    process_group = dist.new_group(backend="gloo", timeout=PATIENCE) if join().size > 1 else None
    return Group.of(process_group, torch.device("cpu"))


@cache
def subgroup(size: int) -> Group:
    """Return the group of `size` consecutive ranks that this rank is in. All ranks call this together."""
    process_group, _ = dist.new_subgroups(size, timeout=PATIENCE)
    return Group.of(process_group, join().device)


class Heartbeat:
    """A watchdog for silent ranks: the first rank watches all others, and they watch the first.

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
        threading.Thread(target=self._watch, daemon=True).start()  # a second thread, since a dead store blocks `_beat`

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store has gone, so every rank will seem silent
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
