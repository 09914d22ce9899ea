"""Judging evaluations: the best so far, which follows from the log, and ending a run by --patience or at a goal."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.console import say
from common.flags import RunFlags
from common.run import log
from common.stored_run import LOG, STATE
from onepan.errors import require

LINK = "best"
EVENTS = ("initial_eval", "eval", "final_eval")
_LOWER_IS_BETTER = re.compile(r"(^|_)(loss|ppl|bits|nll|kl|entropy|error|cut_off|malformed|failed)(_|$)")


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
        self.step: int | None = None
        self.value = math.inf if self.is_lowest else -math.inf
        self.waited = 0  # evaluations since the best one

    def check(self, metrics: Mapping[str, Any]) -> None:
        require(metrics, "--keep-best and --patience need held-out data: --eval-data, or 40 distinct rows of --data")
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


class EarlyStopping:
    """Follows a run's evaluations for --keep-best, --patience and a goal."""

    def __init__(self, cfg: RunFlags, on_main: Callable[[Callable[[], Any]], Any]) -> None:
        self._out, self._patience, self._on_main = Path(cfg.out), cfg.patience, on_main
        self._keeps_best = bool(cfg.keep_best) or cfg.patience > 0
        self.best = Best(cfg.keep_best or "loss")
        self._goals: list[Best] = []
        self._goals_count_from = 0
        self.is_to_stop = False

    def set_goals(self, rules: Sequence[str], first_step: int) -> None:
        """Take the thresholds that an evaluation must all reach, as METRIC=VALUE. A loss reaches one from above."""
        self._goals, self._goals_count_from = [Best(rule.rpartition("=")[0]) for rule in rules], first_step
        for goal, rule in zip(self._goals, rules):
            with suppress(ValueError):
                goal.value = float(rule.rpartition("=")[2])
            require(goal.name and math.isfinite(goal.value), "--stop-at takes METRIC=VALUE, such as reward=0.9")

    def check_log(self) -> None:
        """Refuse a metric that the run's evaluations lack, so that a wrong name costs no steps."""
        for line in comparable(log.read(self._out / LOG))[:1] if self._keeps_best else ():
            self.best.check(line)

    def read_log(self) -> None:
        """Find the best so far, among the steps that still have a checkpoint. All ranks call this."""

        def find() -> Best:
            for line in comparable(log.read(self._out / LOG)):
                is_gone = not (self._out / f"checkpoint-{line['step']}" / STATE).exists()
                if not (is_gone and self.best.is_beaten_by(line)):
                    self.best.note(line["step"], line)
            self.best.link(self._out)
            return self.best

        if self._keeps_best:
            self.best = self._on_main(find)

    def note(self, event: str, step: int, metrics: Mapping[str, float]) -> None:
        """Take in an evaluation. All ranks call this."""
        if self._keeps_best:
            agreed = self._on_main(lambda: log.plain(dict(metrics)))
            self.best.check(agreed)
            if event in EVENTS:
                self.best.note(step, agreed)
            if event == "eval" and 0 < self._patience <= self.best.waited:
                self.is_to_stop = True
                say(f"stopping at step {step}: no better {self.best.name} in {self.best.waited} evaluations")
        lacking = [goal.name for goal in self._goals if goal.name not in metrics]
        require(not lacking, f"--stop-at: an evaluation has only {', '.join(metrics)}")
        reached = [goal.is_beaten_by(metrics) or metrics[goal.name] == goal.value for goal in self._goals]
        if reached and all(reached) and event == "eval" and step >= self._goals_count_from:
            self.is_to_stop = True
            say(f"stopping at step {step}: --stop-at is reached")
