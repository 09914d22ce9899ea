"""Noticing a rank that has fallen silent. A node that dies closes no connection, so the others would only wait.

A limit on collectives cannot tell it from a rank that is still downloading or sampling. A pulse can.
"""

import os
import sys
import threading
from contextlib import suppress

import torch.distributed as dist

TICKS = 20  # silent ones that make the timeout. They are counted, so a job that was suspended does not time out.
_LEFT = 2**40  # added to the pulse of a rank that has finished


class Heartbeat:
    """The first rank watches all others, and they watch the first."""

    def __init__(self, store: dist.Store, rank: int, size: int, minutes: float) -> None:
        self._rank = rank
        self._store = store.clone()  # type: ignore[attr-defined]  # a connection on which nothing else waits
        self._pulses = dict.fromkeys([0] if rank else range(1, size), 0)
        self._minutes, self._tick = minutes, 60 * minutes / TICKS
        self._ended = threading.Event()
        self._beating = threading.Thread(target=self._beat, daemon=True)
        self._beating.start()
        threading.Thread(target=self._watch, daemon=True).start()  # apart, since a dead store blocks the other

    def _beat(self) -> None:
        with suppress(RuntimeError):  # the store has gone, and so all will seem silent
            while True:
                self._store.add(f"onepan/pulse/{self._rank}", 1)
                self._pulses = {rank: self._store.add(f"onepan/pulse/{rank}", 0) for rank in self._pulses}
                if self._ended.wait(self._tick):
                    self._store.add(f"onepan/pulse/{self._rank}", _LEFT)
                    return

    def _watch(self) -> None:
        last, silent = dict(self._pulses), dict.fromkeys(self._pulses, 0)
        while not self._ended.wait(self._tick):
            for rank, pulse in self._pulses.items():
                silent[rank] = silent[rank] + 1 if last[rank] == pulse < _LEFT else 0
                last[rank] = pulse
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
