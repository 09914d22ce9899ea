"""Calling the user's tools, and stopping those that run out of time.

A Worker calls them in a thread. A Host runs Workers in a subprocess, which can be killed in any computation.
"""

import asyncio
import ctypes
import faulthandler
import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any

import psutil

from data_tools.rewards import user_code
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


class Host:
    """Runs tools in a subprocess, which starts at the first call and again after it dies. Any thread may call."""

    def __init__(self, specs: list[str], seconds: float) -> None:
        self._command = [sys.executable, "-m", __name__, str(seconds), *specs]
        self._link: Connection | None = None
        self._waiting: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()

    def _start(self) -> Connection:
        link, theirs = Pipe()
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        process = subprocess.Popen(self._command, stdin=theirs.fileno(), env=environment, start_new_session=True)
        theirs.close()
        threading.Thread(target=self._listen, args=[link, process], daemon=True).start()
        return link

    def _listen(self, link: Connection, process: subprocess.Popen) -> None:
        with suppress(EOFError, OSError):
            while True:
                call, *outcome = json.loads(link.recv_bytes())
                self._waiting.pop(call).set_result(outcome)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever its tools have started
        process.wait()
        with self._lock:
            self._link = None
            while self._waiting:
                self._waiting.popitem()[1].set_result(None)

    def call(self, spec: str, arguments: dict[str, Any]) -> list[str] | None:
        """Run a tool and return [result, error], one of which is empty, or None if the process died meanwhile."""
        call, future = uuid.uuid4().hex, Future[Any]()
        with self._lock:
            self._link = self._link or self._start()
            self._waiting[call] = future
            with suppress(OSError):
                self._link.send_bytes(json.dumps([call, spec, arguments]).encode())
        return future.result()


def _serve_tools(seconds: float, specs: list[str]) -> None:
    link, sending = Connection(os.dup(0)), threading.Lock()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    functions = {spec: user_code.load(spec, "--tools", "") for spec in specs}

    def answer(call: str, future: Future[str]) -> None:
        error = future.exception()
        outcome = ["", described(error, seconds)] if error else [future.result(), ""]
        with sending:
            link.send_bytes(json.dumps([call, *outcome]).encode())
        if isinstance(error, Unstoppable):
            os._exit(1)

    with suppress(EOFError, OSError):
        while True:
            call, spec, arguments = json.loads(link.recv_bytes())
            worker = Worker()
            worker.submit(partial(functions[spec], **arguments), seconds, str).add_done_callback(partial(answer, call))
            worker.close()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve_tools(float(sys.argv[1]), sys.argv[2:])
