"""The user's tools and environment, with TRL's signatures, and their use in one episode."""

import inspect
import json
import math
import threading
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

from transformers.utils.chat_template_utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from common.console import say
from data_tools.agent.calculator import calculator
from data_tools.agent.calls import Parser
from data_tools.agent.flags import AgentFlags
from data_tools.agent.guess import Guess
from data_tools.agent.worker import Host, Unstoppable, Worker, described
from data_tools.chat.encoder import Encoder
from data_tools.rewards import user_code
from data_tools.rewards.episode import Episode
from data_tools.rewards.user_code import TimeIsUp
from onepan.errors import UserCodeError, UserError, first_line, require
from onepan.sampling.options import Job

TOOLS = {"calculator": calculator}
ENVIRONMENTS = {"guess": Guess}


def _schema(function: Callable[..., Any]) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException) as error:
        raise UserError(f"a tool needs type hints and a Google docstring: {first_line(error)}") from None


def error_result(problem: str) -> str:
    return json.dumps({"error": problem}, ensure_ascii=False)


class Toolbox:
    """Loads --tools and --environment, and gives the encoder their schemas for the prompts that it reads."""

    def __init__(self, cfg: AgentFlags, encoder: Encoder) -> None:
        self.cfg, self.encoder = cfg, encoder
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
        self.specs = dict(zip(self.names, cfg.tools))
        self.has_failed: set[str] = set()
        self.has_tools = bool(cfg.tools or cfg.environment)
        self.gives_reward = hasattr(self.environment, "get_reward")
        self.parser = None
        if self.schemas:
            encoder.tools = self.schemas
            self.parser = Parser(encoder, self.schemas)
        self._shared, self._alone = (Host([s for s in cfg.tools if s not in TOOLS], cfg.tool_timeout) for _ in range(2))
        self._retrying = threading.Lock()

    def run(self, spec: str, arguments: dict[str, Any]) -> str:
        """Run a tool. One call can kill the shared process, so each call that was lost reruns alone in a second one."""
        if spec in TOOLS:
            return TOOLS[spec](**arguments)
        if not (outcome := self._shared.call(spec, arguments)):
            with self._retrying:
                outcome = self._alone.call(spec, arguments)
        result, problem = outcome or ("", f"no result in {self.cfg.tool_timeout:g} s, or the tool has crashed")
        if problem:
            raise RuntimeError(problem)
        return result


class Session:
    """One episode's environment and calls. Each method is a Job, so other episodes go on while it waits."""

    def __init__(self, toolbox: Toolbox, episode: Episode, where: str) -> None:
        self._toolbox, self._cfg, self._episode, self._where = toolbox, toolbox.cfg, episode, where
        self._worker = Worker()

    def _must(self, name: str, work: Callable[[], Any], seconds: float) -> Job[Any]:
        """Run a method of the environment that the model did not call, so a failure ends the run."""
        future = yield self._worker.submit(work, seconds)
        what = f"{name} of --environment {self._cfg.environment}"
        if isinstance(future.exception(), TimeIsUp):
            raise UserCodeError(f"{what} took longer than {seconds:g} s, on {self._where}")
        if error := future.exception():
            raise user_code.raised(what, error, f"The row: {self._where}\n")
        return future.result()

    def reset(self, row: dict[str, Any]) -> Job[str]:
        """Create and reset the environment, and return the text that it adds to the prompt."""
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
        """Count a failed call and return its error result. Print each tool's first failure, which may be a bug."""
        problem = described(error, self._cfg.tool_timeout)
        if "only works in main thread" in problem:
            raise UserCodeError(f"the tool {name} uses signals, but tools run in threads; use --tool-timeout instead")
        if isinstance(error, Unstoppable):
            raise UserCodeError(f"the tool {name} is still computing after --tool-timeout, and cannot be stopped")
        if name not in self._toolbox.has_failed:
            self._toolbox.has_failed.add(name)
            say(f"note: a call of {name} has failed, and the model is told so: {problem[:200]!r}")
        self._episode.failed_calls += 1
        return error_result(problem)

    def call(self, name: str, arguments: dict[str, Any]) -> Job[str]:
        """Run one tool call, and return the text that the model sees."""
        if name not in self._toolbox.names:
            self._episode.malformed_calls += 1
            return error_result(f"there is no such tool; there are {', '.join(self._toolbox.names)}")
        if spec := self._toolbox.specs.get(name):
            future = yield self._worker.submit(partial(self._toolbox.run, spec, arguments))
        else:
            work = partial(getattr(self._episode.environment, name), **deepcopy(arguments))
            future = yield self._worker.submit(work, self._cfg.tool_timeout, str)
        result = self._failed(name, future.exception()) if future.exception() else future.result()
        most = self._cfg.max_result_length
        if len(result) > most:
            result = f"{result[:most]}... ({len(result) - most} more characters)"
        return result.encode(errors="replace").decode()  # no tokenizer takes half of a surrogate pair

    def close(self) -> None:
        self._worker.close()
