"""Event loops by name. There is one of each for the whole program, since async clients bind to theirs."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

_threads: dict[str, threading.Thread] = {}
_starting = threading.Lock()
_driving: dict[str, threading.Lock] = {}  # held by whichever thread runs the loop


@cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    _driving[name] = threading.Lock()
    return asyncio.new_event_loop()


def _serve(name: str) -> None:
    with _driving[name]:
        while True:
            with suppress(SystemExit):  # of a task; whoever awaits that task gets it too
                _loop(name).run_forever()


def submit(coroutine: Coroutine[Any, Any, T], loop: str) -> Future[T]:
    """Start the coroutine in the loop's own thread, which never keeps the program from ending."""
    with _starting:
        events = _loop(loop)
        if loop not in _threads:
            _threads[loop] = threading.Thread(target=_serve, args=[loop], name=loop, daemon=True)
            _threads[loop].start()
    return asyncio.run_coroutine_threadsafe(coroutine, events)


def run(coroutine: Coroutine[Any, Any, T], loop: str) -> T:
    """Run the coroutine to its end. Unless the loop has its own thread, it runs in this one, where signals work."""
    with _starting:
        events = _loop(loop)
        is_ours = loop not in _threads and _driving[loop].acquire()
    if not is_ours:
        return submit(coroutine, loop).result()
    try:
        task = events.create_task(coroutine)
        while not task.done():
            with suppress(SystemExit):
                events.run_until_complete(task)
        return task.result()
    finally:
        _driving[loop].release()
