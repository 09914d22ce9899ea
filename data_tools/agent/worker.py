"""Calling the user's tools in a thread, and stopping those that run out of time."""

import asyncio
import ctypes
import faulthandler
import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import psutil

from data_tools.rewards.user_code import LOOP, TimeIsUp
from onepan.sampling import background

GRACE = 5.0  # seconds past its limit for which a call may hold the interpreter, before the process is ended
_deadlines: dict[Future[Any], float] = {}
_setting_deadline = threading.Lock()


class Unstoppable(TimeIsUp):
    """The call has run out of time, and is still computing."""


def _set_deadline(call: Future[Any], seconds: float | None = None) -> None:
    """Set or clear a call's deadline. 9**9**9 holds the GIL, but faulthandler can still name it and exit."""
    with _setting_deadline:
        _deadlines[call] = time.monotonic() + (seconds or 0) + GRACE
        if seconds is None:
            del _deadlines[call]
        faulthandler.cancel_dump_traceback_later()
        if _deadlines:
            faulthandler.dump_traceback_later(max(1, max(_deadlines.values()) - time.monotonic()), file=2, exit=True)


def _still_computes(thread: threading.Thread) -> bool:
    """Raise TimeIsUp in the thread, and return whether it or the event loop still computes. Waiting is harmless."""

    def seconds_spent() -> float:
        return sum(one.user_time for one in psutil.Process().threads() if one.id == thread.native_id)

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeIsUp))
    thread.join(0.2)
    before = seconds_spent()
    thread.join(0.5)
    return seconds_spent() > before + 0.015 or not wait([background.submit(asyncio.sleep(0), LOOP)], 2).done


def _result(work: Callable[[], Any], future: Future[Any]) -> Any:
    value = work()
    if not inspect.iscoroutine(value):
        return value
    running = background.submit(value, LOOP)
    future.add_done_callback(lambda _: running.cancel())
    return running.result()


def _serve(tasks: SimpleQueue[Callable[[], None] | None]) -> None:
    with suppress(TimeIsUp):
        for task in iter(tasks.get, None):
            task()


class Worker:
    """Runs all calls in one thread, as a database connection needs. After a timeout, it starts a new thread."""

    def __init__(self) -> None:
        self._tasks: SimpleQueue[Any] | None = None

    def submit(self, work: Callable[[], Any], seconds: float = 0, convert: Callable = lambda x: x) -> Future[Any]:
        """Queue `work`, and await its result if that is a coroutine. After `seconds`, the future gets TimeIsUp."""
        if not self._tasks:
            self._tasks = SimpleQueue()
            self._thread = threading.Thread(target=_serve, args=[self._tasks], daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        tasks, thread = self._tasks, self._thread
        outcome = threading.Lock()  # taken by the call or by its time limit, whichever ends first

        def call() -> None:
            try:
                settle = partial(future.set_result, convert(_result(work, future)))
            except StopIteration:  # which an event loop cannot pass on
                settle = partial(future.set_exception, RuntimeError("StopIteration"))
            except BaseException as error:
                settle = partial(future.set_exception, error)
            if outcome.acquire(blocking=False):
                settle()

        def give_up() -> None:
            if outcome.acquire(blocking=False):
                self.close()
                future.set_exception(Unstoppable() if _still_computes(thread) else TimeIsUp())

        if seconds:
            timer = threading.Timer(seconds, give_up)
            timer.daemon = True
            _set_deadline(future, seconds)
            future.add_done_callback(_set_deadline)
            future.add_done_callback(lambda _: timer.cancel())
            timer.start()
        tasks.put(call)
        return future

    def close(self) -> None:
        tasks, self._tasks = self._tasks, None
        if tasks:
            tasks.put(None)


def described(error: BaseException, seconds: float) -> str:
    """Describe a failed call to the model."""
    if isinstance(error, TimeIsUp):
        return f"no result in {seconds:g} s"
    with suppress(Exception):  # an error that holds 7**6000 has no text
        return "the tool has exited" if isinstance(error, SystemExit) else str(error) or type(error).__name__
    return type(error).__name__
