"""The user's tools and environment, with TRL's signatures, and their use in one episode."""

import inspect
import json
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from copy import deepcopy
from functools import partial
from queue import SimpleQueue
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from common.console import say
from common.errors import UserCodeError, UserError, first_line, require
from common.sampling import background
from common.sampling.options import Job
from data_tools.agent.calculator import calculator
from data_tools.agent.flags import AgentFlags
from data_tools.agent.guess import Guess
from data_tools.rewards import user_code
from data_tools.rewards.episode import Episode
from data_tools.rewards.user_code import LOOP, TimeIsUp

Task = tuple[Callable[[], Any], Future[Any]]

TOOLS = {"calculator": calculator}
ENVIRONMENTS = {"guess": Guess}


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


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(f"a tool needs type hints and a Google docstring: {first_line(error)}") from None


def error_result(problem: str) -> str:
    return json.dumps({"error": problem}, ensure_ascii=False)


class Toolbox:
    def __init__(self, cfg: AgentFlags) -> None:
        self.cfg = cfg
        expected = f"{', '.join(TOOLS)} or FILE.py:FUNCTION"
        functions = [TOOLS.get(spec) or user_code.load(spec, "--tools", expected) for spec in cfg.tools]
        self.environment: Any = None
        methods = []
        if spec := cfg.environment:
            expected = f"{', '.join(ENVIRONMENTS)} or FILE.py:CLASS"
            self.environment = ENVIRONMENTS.get(spec) or user_code.load(spec, "--environment", expected, "class")
            is_class = inspect.isclass(self.environment) and hasattr(self.environment, "reset")
            require(is_class, f"--environment {spec} must be a class with a method reset")
            members = inspect.getmembers(self.environment, inspect.isfunction)
            methods = [method for name, method in members if name[0] != "_" and name not in ("reset", "get_reward")]
        self.schemas = list(map(_schema, functions + methods))
        self.names = [schema["function"]["name"] for schema in self.schemas]
        for name in self.names:
            require(self.names.count(name) == 1, f"two tools have the name {name}")
        self.functions = dict(zip(self.names, functions))
        self.has_failed: set[str] = set()


class Session:
    """One episode's environment and calls. Each method is a Job, so other episodes go on while it waits."""

    def __init__(self, toolbox: Toolbox, episode: Episode, where: str) -> None:
        self._toolbox, self._cfg, self._episode, self._where = toolbox, toolbox.cfg, episode, where
        self._worker = Worker()

    def _must(self, name: str, work: Callable[[], Any], seconds: float) -> Job[Any]:
        """The model has no part in this, so a failure ends the run."""
        future = yield self._worker.submit(work, seconds)
        what = f"{name} of --environment {self._cfg.environment}"
        if isinstance(future.exception(), TimeIsUp):
            raise UserCodeError(f"{what} took longer than {seconds:g} s, on {self._where}")
        if error := future.exception():
            raise user_code.raised(what, error, f"The row: {self._where}\n")
        return future.result()

    def reset(self, row: dict[str, Any]) -> Job[str]:
        """Make the environment. Gives the text that it adds to the prompt."""
        seconds = self._cfg.tool_timeout
        environment = self._episode.environment = yield from self._must("__init__", self._toolbox.environment, seconds)
        text = yield from self._must("reset", partial(environment.reset, **deepcopy(row)), seconds)
        if not isinstance(text, str | None):
            raise UserCodeError(f"reset of --environment {self._cfg.environment} must return text or None")
        return text or ""

    def reward(self) -> Job[float | None]:
        reward = yield from self._must("get_reward", self._episode.environment.get_reward, self._cfg.reward_timeout)
        if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
            raise UserCodeError(f"get_reward of --environment {self._cfg.environment} returned {reward!r}")
        return reward if reward is None else float(reward)

    def _failed(self, name: str, error: BaseException) -> str:
        """Each tool's first failure is shown, since it may be a bug and no mistake of the model's."""
        if isinstance(error, ValueError) and "only works in main thread" in str(error):
            raise UserCodeError(f"the tool {name} uses signals, but tools run in threads; use --tool-timeout instead")
        problem = str(error) or type(error).__name__
        if isinstance(error, TimeIsUp):
            problem = f"no result in {self._cfg.tool_timeout:g} s"
        elif isinstance(error, SystemExit):
            problem = "the tool has exited"
        if name not in self._toolbox.has_failed:
            self._toolbox.has_failed.add(name)
            say(f"note: a call of {name} has failed, and the model is told so: {problem[:200]!r}")
        self._episode.failed_calls += 1
        return error_result(problem)

    def call(self, name: str, arguments: dict[str, Any]) -> Job[str]:
        """What the model gets to see."""
        if name not in self._toolbox.names:
            self._episode.malformed_calls += 1
            return error_result(f"there is no such tool; there are {', '.join(self._toolbox.names)}")
        function = self._toolbox.functions.get(name) or getattr(self._episode.environment, name)
        future = yield self._worker.submit(partial(function, **deepcopy(arguments)), self._cfg.tool_timeout)
        result = self._failed(name, future.exception()) if future.exception() else str(future.result())
        most = self._cfg.max_result_length
        if len(result) > most:
            result = f"{result[:most]}... ({len(result) - most} more characters)"
        return result.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair

    def close(self) -> None:
        self._worker.close()
