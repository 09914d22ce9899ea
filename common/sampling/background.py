"""An event loop in a thread of its own, which never keeps the program from ending."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


@cache
def _loop(name: str) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=name, daemon=True).start()
    return loop


def submit(coroutine: Coroutine[Any, Any, T], loop: str) -> Future[T]:
    """Run it on the loop of that name. There is one for the whole program, since async clients bind to theirs."""
    return asyncio.run_coroutine_threadsafe(coroutine, _loop(loop))
