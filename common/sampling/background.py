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


@cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    return asyncio.new_event_loop()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        with suppress(SystemExit):  # of a task; whoever awaits that task gets it too
            loop.run_forever()


def submit(coroutine: Coroutine[Any, Any, T], loop: str) -> Future[T]:
    """Run it in the loop's own thread, which never keeps the program from ending."""
    with _starting:
        if loop not in _threads:
            _threads[loop] = threading.Thread(target=_serve, args=[_loop(loop)], name=loop, daemon=True)
            _threads[loop].start()
    return asyncio.run_coroutine_threadsafe(coroutine, _loop(loop))


def run(coroutine: Coroutine[Any, Any, T], loop: str) -> T:
    """Wait for it. Unless the loop has a thread by now, it runs in this one, where it can use signals."""
    if loop in _threads:
        return submit(coroutine, loop).result()
    task = _loop(loop).create_task(coroutine)
    while not task.done():
        with suppress(SystemExit):
            _loop(loop).run_until_complete(task)
    return task.result()
