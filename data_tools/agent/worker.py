"""A thread for one episode's tools, so that a slow one holds up no other episode."""

import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from common.sampling import background
from data_tools.rewards.calling import TimeIsUp
from data_tools.rewards.user_code import LOOP

Task = tuple[Callable[[], Any], Future[Any]]


def _settle(future: Future[Any], value: Any = None, error: BaseException | None = None) -> None:
    with suppress(InvalidStateError):  # the first of the call and its time limit counts
        future.set_exception(error) if error else future.set_result(value)


def _serve(tasks: SimpleQueue[Task | None]) -> None:
    while task := tasks.get():
        work, future = task
        try:
            value = work()
            if inspect.iscoroutine(value):
                running = background.submit(value, LOOP)
                future.add_done_callback(lambda _, running=running: running.cancel())  # type: ignore[misc]
                value = running.result()
            _settle(future, value)
        except StopIteration:  # which an event loop cannot pass on
            _settle(future, error=RuntimeError("StopIteration"))
        except BaseException as error:
            _settle(future, error=error)


class Worker:
    """All calls share a thread, as a database connection needs. One that runs out of time keeps it for itself."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Task | None] | None = None

    def submit(self, work: Callable[[], Any], seconds: float = 0) -> Future[Any]:
        """A coroutine that `work` returns is awaited. After `seconds`, the future has a TimeIsUp."""
        if not self._tasks:
            self._tasks = SimpleQueue()
            threading.Thread(target=_serve, args=[self._tasks], daemon=True).start()
        future: Future[Any] = Future()
        self._tasks.put((work, future))

        def give_up() -> None:
            self.close()
            _settle(future, error=TimeIsUp())

        if seconds:
            timer = threading.Timer(seconds, give_up)
            timer.daemon = True
            timer.start()
            future.add_done_callback(lambda _: timer.cancel())
        return future

    def close(self) -> None:
        tasks, self._tasks = self._tasks, None
        if tasks:
            tasks.put(None)
