"""Judging evaluations: the best so far, which follows from the log, and a goal that ends the run."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from onepan.errors import require

LINK = "best"
EVENTS = ("initial_eval", "eval", "final_eval")
_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|ppl|bits|nll|kl|entropy|error|cut_off|malformed|failed)(_|$)")
_HIGHER_IS_BETTER = re.compile(r"^(reward|margin)$|accuracy|(^|_)(avg|pass)@|exact|precision|recall|solve_rate")


def linked_step(out: Path) -> int | None:
    """Return the step of the checkpoint that `best` points at."""
    found = re.fullmatch(r"checkpoint-(\d+)", str((out / LINK).readlink())) if (out / LINK).is_symlink() else None
    return int(found[1]) if found else None


def comparable(lines: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Select a log's evaluations since the last change to what is held out, or to how it is scored."""
    changes = [n for n, line in enumerate(lines) if line["event"] == "change" and not line.get("keeps_best")]
    return [line for line in lines[max(changes, default=0) :] if line["event"] in EVENTS]


class Best:
    """The best step by a held-out `metric`, whose name follows `min:` or `max:` if it does not say which is better."""

    def __init__(self, metric: str) -> None:
        stated = re.fullmatch("(min|max):(.*)", metric)
        self.name = stated[2] if stated else metric
        self.is_lowest = stated[1] == "min" if stated else bool(_LOWER_IS_BETTER.search(metric.rpartition("/")[2]))
        self.has_direction = bool(stated or self.is_lowest or _HIGHER_IS_BETTER.search(metric.rpartition("/")[2]))
        self.step: int | None = None
        self.value = math.inf if self.is_lowest else -math.inf
        self.waited = 0  # evaluations since the best one

    def check(self, metrics: Mapping[str, Any]) -> None:
        require(metrics, "--keep-best and --patience need held-out data")
        require(self.name in metrics, f"--keep-best {self.name}: an evaluation has only {', '.join(metrics)}")

    def is_beaten_by(self, metrics: Mapping[str, Any]) -> bool:
        value = metrics.get(self.name)
        return isinstance(value, int | float) and (value < self.value if self.is_lowest else value > self.value)

    def note(self, step: int, metrics: Mapping[str, Any]) -> None:
        self.waited += 1
        if self.is_beaten_by(metrics):
            self.step, self.value, self.waited = step, metrics[self.name], 0

    def link(self, out: Path) -> None:
        """Point the link `best` at its checkpoint. A file or folder of that name is the user's, and stays."""
        path, scratch = out / LINK, out / f".{LINK}.partial"
        if self.step is not None and (path.is_symlink() or not path.exists()):
            with suppress(OSError):  # some cluster file systems have no links
                scratch.unlink(missing_ok=True)
                scratch.symlink_to(f"checkpoint-{self.step}")
                scratch.replace(path)

    def __str__(self) -> str:
        extreme = "lowest" if self.is_lowest else "highest"
        return f"checkpoint-{self.step} has the {extreme} {self.name}, {self.value:.4f}"


class Goal:
    """Thresholds that an evaluation must all reach, each given as METRIC=VALUE. A loss reaches one from above."""

    def __init__(self, rules: Sequence[str]) -> None:
        self._goals: list[Best] = []
        for rule in rules:
            name, _, value = rule.rpartition("=")
            goal = Best(name)
            with suppress(ValueError):
                goal.value = float(value)
            require(name and math.isfinite(goal.value), "--stop-at takes METRIC=VALUE, such as reward=0.9")
            self._goals.append(goal)

    def is_reached_by(self, metrics: Mapping[str, Any]) -> bool:
        require(
            all(goal.name in metrics for goal in self._goals), f"--stop-at: an evaluation has only {', '.join(metrics)}"
        )
        return bool(self._goals) and all(
            goal.is_beaten_by(metrics) or metrics[goal.name] == goal.value for goal in self._goals
        )
