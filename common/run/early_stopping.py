"""Ending a run by --patience or at a goal, and knowing its best step."""

from collections.abc import Mapping
from pathlib import Path

from common.console import say
from common.flags import RunFlags
from common.run import best, log
from common.stored_run import LOG, STATE
from common.world import join


class EarlyStopping:
    """Follows a run's evaluations for --keep-best, --patience and a goal."""

    def __init__(self, cfg: RunFlags) -> None:
        self._out, self._patience = Path(cfg.out), cfg.patience
        self._keeps_best = bool(cfg.keep_best) or cfg.patience > 0
        self.best = best.Best(cfg.keep_best or "loss")
        self.goal, self.goal_counts_from = best.Goal([]), 0
        self.is_to_stop = False

    def check_log(self) -> None:
        """Refuse a metric that the run's evaluations lack, so that a wrong name costs no steps."""
        for line in best.comparable(log.read(self._out / LOG))[:1] if self._keeps_best else ():
            self.best.check(line)

    def read_log(self) -> None:
        """Find the best so far, among the steps that still have a checkpoint. All ranks call this."""

        def find() -> best.Best:
            for line in best.comparable(log.read(self._out / LOG)):
                is_gone = not (self._out / f"checkpoint-{line['step']}" / STATE).exists()
                if not (is_gone and self.best.is_beaten_by(line)):
                    self.best.note(line["step"], line)
            self.best.link(self._out)
            return self.best

        if self._keeps_best:
            self.best = join().on_main(find)

    def note(self, event: str, step: int, metrics: Mapping[str, float]) -> None:
        """Take in an evaluation. All ranks call this."""
        if self._keeps_best:
            agreed = join().on_main(lambda: log.plain(dict(metrics)))
            self.best.check(agreed)
            if event in best.EVENTS:
                self.best.note(step, agreed)
            if event == "eval" and 0 < self._patience <= self.best.waited:
                self.is_to_stop = True
                say(f"stopping at step {step}: no better {self.best.name} in {self.best.waited} evaluations")
        if self.goal.is_reached_by(metrics) and event == "eval" and step >= self.goal_counts_from:
            self.is_to_stop = True
            say(f"stopping at step {step}: --stop-at is reached")
