"""The user's rewards, tools and environments: loading FILE.py:NAME, calling it with a time limit, and its errors."""

import asyncio
import importlib.util
import inspect
import math
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from common.console import say
from onepan.errors import UserCodeError, first_line, require
from onepan.sampling import background

LOOP = "user code"  # async rewards and tools share one event loop, and so can share a client
_PLUMBING = (str(Path(__file__).parent.parent), str(Path(asyncio.__file__).parent), "<frozen importlib")

Outcome = list[float | None] | BaseException
PAUSE = 1.0  # seconds before the first retry; it doubles with each


def raised(what: str, error: BaseException, details: str = "") -> UserCodeError:
    """Wrap an error from user code. Its traceback and the details travel with it to the rank that prints."""
    problem = f"raised {type(error).__name__}: {first_line(error)}"
    if isinstance(error, SystemExit):
        problem = f"called exit({'' if error.code is None else repr(error.code)})"
    failure = UserCodeError(f"{what} {problem}")
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(_PLUMBING):
        frames = frames.tb_next
    failure.add_note("".join(traceback.format_exception(type(error), error, frames)) + details)
    return failure


def _module(file: Path) -> ModuleType:
    """Import the file as `import` would from its folder: only once, and able to import its neighbours."""
    for module in list(sys.modules.values()):
        if isinstance(module, ModuleType) and vars(module).get("__file__") == str(file):
            return module
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # at the end, so that a neighbour hides nothing that is installed
    importlib.invalidate_caches()
    name = file.stem
    if "." in name or name in sys.modules or getattr(importlib.util.find_spec(name), "origin", None) != str(file):
        name = f"onepan_user_{len(sys.modules)}"  # its own name is taken
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def load(spec: str, flag: str, expected: str, kind: str = "function") -> Any:
    """Load the object that FILE.py:NAME names. `expected` lists what the flag takes."""
    file, _, name = spec.rpartition(":")
    require(file.endswith(".py"), f"{flag} {spec}: expected {expected}")
    require(Path(file).is_file(), f"{flag} {spec}: there is no file {file}")
    try:
        module = _module(Path(file).resolve())
    except (Exception, SystemExit) as error:
        raise raised(f"{flag} {spec}: the file", error) from None
    require(callable(getattr(module, name, None)), f"{flag} {spec}: the file has no {kind} {name}")
    return getattr(module, name)


class TimeIsUp(BaseException):
    """A call has timed out. This is not an Exception, so the user's own `except Exception` lets it pass."""


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise TimeIsUp after `seconds`, leaving the main thread and SIGALRM to checkers such as math-verify."""
    if not seconds:
        yield
        return
    is_over = threading.Event()

    def interrupt(*_: object) -> None:
        if not is_over.is_set():
            raise TimeIsUp

    def watch() -> None:
        wait = seconds
        while not is_over.wait(wait):
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGVTALRM)
            wait = 1.0  # and again, if a bare `except` has swallowed it

    signal.signal(signal.SIGVTALRM, interrupt)
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def _numbers(values: Any) -> list[float | None]:
    if isinstance(values, Mapping | Set | str | bytes):  # whose keys or characters would pass for rewards
        raise TypeError(f"it must return a list with a number for each completion, not a {type(values).__name__}")
    return [None if value is None else float(value) for value in values]


def checked(spec: str, numbers: list[float | None], count: int) -> list[float]:
    """Check a reward function's values. None, for a sample that the function does not apply to, becomes NaN."""
    if len(numbers) != count:
        raise UserCodeError(f"the reward {spec} returned {len(numbers)} values for {count} completions")
    if not all(n is None or math.isfinite(n) for n in numbers):
        raise UserCodeError(f"the reward {spec} returned NaN or infinity")
    return [math.nan if n is None else n for n in numbers]


@dataclass
class Caller:
    timeout: float = 0.0  # seconds for one call; 0 is no limit
    retries: int = 0

    def _begin(self, function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
        """Call the function, and return its values, its error, or a coroutine that has yet to run."""
        try:
            wanted = inspect.signature(function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
            with _time_limit(self.timeout):
                values = function(**{name: value for name, value in arguments.items() if takes_all or name in wanted})
                return values if inspect.iscoroutine(values) else _numbers(values)
        except (Exception, SystemExit, TimeIsUp) as error:
            return error

    async def _end(self, begun: Any) -> Outcome:
        if not inspect.iscoroutine(begun):
            return begun
        limit = asyncio.timeout(self.timeout or None)
        try:
            async with limit:
                return _numbers(await begun)
        except (Exception, SystemExit) as error:
            return TimeIsUp() if limit.expired() else error

    def once(self, functions: Mapping[str, Callable[..., Any]], arguments: Mapping[str, Any]) -> dict[str, Outcome]:
        outcomes = [self._begin(function, arguments) for function in functions.values()]

        async def together(begun: list[Any]) -> list[Outcome]:
            return await asyncio.gather(*map(self._end, begun))

        if any(map(inspect.iscoroutine, outcomes)):
            outcomes = background.run(together(outcomes), LOOP)
        return dict(zip(functions, outcomes))

    def call(self, functions: Mapping[str, Callable[..., Any]], arguments: Mapping[str, Any]) -> dict[str, Outcome]:
        """Return each function's values, or what its last try raised. A function that calls exit() is not retried."""
        outcomes = self.once(functions, arguments)
        for retry in range(self.retries):
            failed = {spec: error for spec, error in outcomes.items() if isinstance(error, Exception | TimeIsUp)}
            if not failed:
                break
            for spec, error in failed.items():
                say(f"trying the reward {spec} again: {first_line(error)}")
            time.sleep(PAUSE * 2**retry)
            outcomes |= self.once({spec: functions[spec] for spec in failed}, arguments)
        return outcomes
