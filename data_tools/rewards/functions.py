"""Reward functions, built in or the user's own, called as TRL calls them."""

import asyncio
import importlib.util
import inspect
import math
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase, TrainerState

from common.errors import Failure, UserError, first_line, require
from common.sampling.local import Sample
from common.world import join
from data_tools.reading import thoughts
from data_tools.reading.prompts import Problem, answers_of
from data_tools.rewards import checking

_FORMAT = re.compile(r"<think>(?:(?!</think>).)*</think>\s*<answer>(?:(?!</?answer>).)*</answer>", re.DOTALL)
BUILT_IN: dict[str, Callable[[str, Any], bool]] = {
    "math": checking.is_right,
    "exact": checking.is_exact,
    "format": lambda text, _: bool(_FORMAT.fullmatch(text.strip())),
}


NEED_ANSWERS = {"math", "exact"}


class Scores(NamedTuple):
    total: np.ndarray  # [samples]; NaN where no function applies
    records: list[dict[str, Any]]  # for the samples file
    metrics: dict[str, float]  # means, for the log


def passes(check: Callable[[str, Any], bool], text: str, problem: Problem) -> bool:
    """Whether the text passes the check against any of the problem's answers."""
    return any(check(text, answer) for answer in answers_of(problem))


def _raised(what: str, error: Exception) -> UserError:
    """The user's own code has failed. Its traceback travels with the message to the rank that prints."""
    failure = UserError(f"{what} raised {type(error).__name__}: {first_line(error)}")
    below_us = error.__traceback__ and error.__traceback__.tb_next
    failure.add_note("".join(traceback.format_exception(type(error), error, below_us)))
    return failure


def _load(spec: str) -> Callable[..., Any]:
    file, _, name = spec.rpartition(":")
    require(file.endswith(".py"), f"--reward {spec}: expected {', '.join(BUILT_IN)} or FILE.py:FUNCTION")
    require(Path(file).is_file(), f"--reward {spec}: there is no file {file}")
    found = importlib.util.spec_from_file_location(f"onepan_reward_{Path(file).stem}", file)
    assert found and found.loader
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    try:
        found.loader.exec_module(module)
    except Exception as error:
        raise _raised(f"--reward {spec}: the file", error) from None
    require(callable(getattr(module, name, None)), f"--reward {spec}: the file has no function {name}")
    return getattr(module, name)


class Rewards:
    """The weighted sum of the functions in `specs`. They get these `columns` of a row, and `steps` as the run's."""

    def __init__(
        self,
        specs: Sequence[str],
        weights: Sequence[float],
        columns: Sequence[str],
        tokenizer: PreTrainedTokenizerBase,
        steps: int = 0,
    ) -> None:
        self.tokenizer, self.steps = tokenizer, steps
        require(specs, "--reward names no function")
        require(len(weights) in (0, len(specs)), f"--reward-weights needs {len(specs)} numbers, one for each --reward")
        require(all(map(math.isfinite, weights)), "--reward-weights must be finite")
        self.specs, self.weights = list(specs), np.array(weights or [1.0] * len(specs))
        names = [spec.rpartition(":")[2] for spec in specs]
        self.names = [f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)]
        self.functions = {spec: _load(spec) for spec in specs if spec not in BUILT_IN}
        self.columns = list(dict.fromkeys(columns))
        self._loop: asyncio.Runner = asyncio.Runner()  # one loop for the run, since async clients bind to theirs

    @staticmethod
    def need_answers(specs: Sequence[str]) -> bool:
        return not NEED_ANSWERS.isdisjoint(specs)

    def _call(self, spec: str, arguments: dict[str, Any]) -> list[float]:
        function = self.functions[spec]
        try:
            wanted = inspect.signature(function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in wanted.values())
            values = function(**{name: value for name, value in arguments.items() if takes_all or name in wanted})
            values = self._loop.run(values) if inspect.iscoroutine(values) else values
            numbers = [None if value is None else float(value) for value in values]
        except Exception as error:
            raise _raised(f"the reward {spec}", error) from None
        count = len(arguments["completions"])
        require(len(numbers) == count, f"the reward {spec} returned {len(numbers)} values for {count} completions")
        require(all(n is None or math.isfinite(n) for n in numbers), f"the reward {spec} returned NaN or infinity")
        return [math.nan if n is None else n for n in numbers]

    def _share(self, problems: Sequence[Problem], samples: Sequence[Sample], state: TrainerState) -> Any:
        texts = [sample.text(self.tokenizer) for sample in samples]
        records: list[dict[str, Any]] = [{"prompt": p.prompt, "completion": text} for p, text in zip(problems, texts)]
        logged: list[tuple[str, float, int]] = []

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for record, value in zip(records, values):
                record[column] = value if isinstance(value, str | int | float | None) else str(value)

        arguments = {name: [p.columns.get(name) for p in problems] for name in self.columns if name != "prompt"}
        completions = [
            t if isinstance(p.prompt, str) else [{"role": "assistant", "content": t}] for p, t in zip(problems, texts)
        ]
        given: dict[str, Any] = arguments | {"prompts": [p.prompt for p in problems], "completions": completions}
        given |= {"completion_ids": [s.ids for s in samples], "trainer_state": state, "log_extra": log_extra}
        given["log_metric"] = lambda name, value: logged.append((str(name), float(value), len(samples)))
        texts = [thoughts.opening(self.tokenizer, p.ids) + text for p, text in zip(problems, texts)]
        parts = np.zeros((len(samples), len(self.specs)))
        for n, spec in enumerate(self.specs if samples else ()):
            if check := BUILT_IN.get(spec):
                parts[:, n] = [passes(check, text, problem) for text, problem in zip(texts, problems)]
            else:
                parts[:, n] = self._call(spec, given)
        if samples and "math" in self.specs:
            given["log_metric"]("parse_rate", np.mean([checking.is_parsable(text) for text in texts]))
        return parts, records, logged

    def __call__(self, problems: Sequence[Problem], samples: Sequence[Sample], step: int = 0) -> Scores:
        """Each rank scores its share, and all get all. `problems[n]` is the prompt of `samples[n]`."""
        world, state = join(), TrainerState(global_step=step, max_steps=self.steps)
        mine = world.share(len(samples))
        shares = world.each(lambda: self._share(problems[mine], samples[mine], state))
        parts = np.concatenate([share[0] for share in shares])
        applies = ~np.isnan(parts)
        if not applies.any():
            raise Failure(f"{' and '.join(self.specs)} returned None for every completion")
        total = np.where(applies.any(1), np.nansum(parts * self.weights, axis=1), np.nan)
        records = [record for share in shares for record in share[1]]
        for record, value, row in zip(records, total.tolist(), parts.tolist()):
            record |= {"reward": value, **{f"reward/{name}": part for name, part in zip(self.names, row)}}
        metrics = {"reward": float(np.nanmean(total))}
        metrics |= {
            f"reward/{name}": float(np.nanmean(p)) for name, p in zip(self.names, parts.T) if not np.isnan(p).all()
        }
        logged = defaultdict(list)
        for name, value, weight in (metric for share in shares for metric in share[2]):
            logged[name].append((value, weight))
        for name, pairs in logged.items():
            clashes = name in ("event", "step", "loss", "lr", "grad_norm", "tokens", "elapsed_sec", "reward")
            metrics["metric/" * clashes + name] = sum(v * w for v, w in pairs) / sum(w for _, w in pairs)
        return Scores(total, records, metrics)
