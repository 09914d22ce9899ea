"""Requests to save and stop: a signal, or a file from the script that launched the ranks.

torchrun gives signalled ranks little time, and takes any exit code but 0 for a crash. So the scripts in launch/ name a
folder in ONEPAN_LAUNCHER, and the two sides leave empty files for each other there.
"""

import os
import signal
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
LAUNCHER = "ONEPAN_LAUNCHER"


def tell_launcher(news: Literal["training", "progress", "stopped"]) -> None:
    if folder := os.environ.get(LAUNCHER):
        with suppress(FileNotFoundError):  # it is on another node
            Path(folder, news).touch()


def exit_code(number: int) -> int:
    return 0 if os.environ.get(LAUNCHER) else 128 + number


class Requests:
    def __init__(self) -> None:
        self._received = 0
        self._handlers: dict[signal.Signals, Any] = {}

    def listen(self) -> None:
        for number in SIGNALS:
            before = signal.signal(number, self)
            is_stale = isinstance(before, Requests)  # the handler of a run that has failed in this process
            self._handlers[number] = before._handlers[number] if is_stale else before  # type: ignore[union-attr]
        tell_launcher("training")

    def __call__(self, number: int, _: object) -> None:
        self._received = number

    @property
    def signal(self) -> int:
        """The signal that this rank has received, or 0. The launcher's `stop` file counts as SIGUSR1."""
        folder = os.environ.get(LAUNCHER)
        return self._received or (signal.SIGUSR1 if folder and Path(folder, "stop").exists() else 0)

    def close(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
