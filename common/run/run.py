"""One run of a recipe: the steps that remain, the log, and saving, stopping and exporting when the recipe says so."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from tqdm import tqdm

from common import files
from common.console import progress, say
from common.engine.engine import Engine
from common.errors import Failure, require
from common.flags import RunFlags
from common.models.loading import DTYPES
from common.run import checkpoint, curves, folder, record
from common.run.export import Convert, check_exportable, export
from common.run.log import LOG, RunLog, plain, read
from common.schedule import Plan, due
from common.world import join

T = TypeVar("T")
SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Run:
    """Claims --out, or refuses it. `inputs` maps flags to fingerprints of what they name, for a resume to compare."""

    _open: "Run | None" = None

    def __init__(self, recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> None:
        if Run._open:  # an earlier run in this process failed, and still holds its lock and the signals
            Run._open.close()
        Run._open = self
        self.cfg, self.world, self.plan, self.out = cfg, join(), plan, Path(cfg.out)
        self.step = 0
        self.tokens = 0
        self.state: dict[str, Any] = {}  # the recipe's own JSON values; they go into every checkpoint
        self._ended = False  # before the plan's last step
        self._received = 0  # the signal that this rank has got
        self._agreed = (0, 0)  # a step, and the signal that any rank had got by then
        self._saved_step = 0
        self._start = time.monotonic()
        self._lock = -1
        self._log: RunLog | None = None
        self._bar: tqdm | None = None
        self._handlers: dict[signal.Signals, Any] = {}
        self._claim = self.world.on_main(lambda: self._take_folder(record.describe(recipe, cfg, plan, inputs)))
        self.finished = self._claim.finished
        if self.finished:
            say(f"{self.out} is finished. A higher --max-steps or --epochs extends it.")
            self.close()

    def _rules(self) -> folder.Rules:
        rules = self.cfg.rules()
        may_change = {name for name, rule in rules.items() if rule.may_change}
        shape_export = {name for name, rule in rules.items() if rule.shapes_export}
        return folder.Rules(record.defaults(self.cfg), may_change, shape_export, self.cfg.allow_change)

    def _take_folder(self, described: folder.Record) -> folder.Claim:
        self._lock = files.lock(self.out)
        claim = folder.claim(self.out, described, self._rules())
        if not claim.finished:
            if not claim.saved:  # otherwise the folder stays as it is until the checkpoint has loaded
                files.write_json(self.out / folder.CONFIG, claim.record)
            self._log = RunLog(self.cfg, described["settings"], claim.record["id"], resumed=bool(claim.saved))
        return claim

    def _open_records(self) -> None:
        assert self._log
        (self.out / folder.DONE).unlink(missing_ok=True)
        files.write_json(self.out / folder.CONFIG, self._claim.record)
        is_last = self._ended or self.step == self.plan.steps
        self._log.rewind(self.step, is_last)
        if not is_last:
            folder.retire_merged(self.out, self.step)
        for change in self._claim.changes:
            say(f"note: since this run last started, {change.text}")
        if allowed := [change.text for change in self._claim.changes if change.name]:
            self._log.write("change", self.step, {"allowed": allowed})

    def resume(self, engine: Engine) -> bool:
        """Load the newest complete checkpoint, and say if there was one. From here on, a signal asks for a save."""
        require(not self.finished, f"{self.out} is finished; a recipe returns when `run.finished` is true")
        check_exportable(engine)
        if saved := self._claim.saved:
            checkpoint.load(self.out, saved, engine)
            self.step, self.tokens, self.state = saved["step"], saved["tokens"], saved["recipe"]
            self._ended = saved["stopped"] and saved["planned"] >= self.plan.steps
            say(f"resuming from {self.out / f'checkpoint-{self.step}'}")
        self.world.on_main(self._open_records)
        self._start = time.monotonic() - (saved["elapsed_sec"] if saved else 0)
        self._handlers = {number: signal.signal(number, self._on_signal) for number in SIGNALS}
        return bool(saved)

    def _on_signal(self, number: int, _: object) -> None:
        self._received = number

    @property
    def elapsed(self) -> float:
        """Seconds of training, over all starts."""
        return time.monotonic() - self._start

    def remaining_steps(self) -> Iterator[int]:
        """The updates still to do, counted from 1. Each seeds torch anew, so no generator state needs saving."""
        self._bar = progress(total=self.plan.steps, initial=self.step, unit="step")
        self._pace = time.monotonic(), self.tokens
        with self._bar:
            while self.step < self.plan.steps and not self._ended:
                self.step += 1
                seeds = np.random.SeedSequence([self.plan.cfg.seed, self.step, self.world.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                yield self.step
                self._bar.update()

    def progress(self, items: Iterable[T], name: str) -> Iterable[T]:
        """The items under a progress bar, for long work besides the updates."""
        return progress(iterable=items, desc=name, delay=1, leave=False)

    def log(self, *, loss: float, grad_norm: float, tokens: int, **metrics: object) -> None:
        """Call at every step, with metrics that cover all ranks. Every --log-steps-th goes to the log."""
        self.tokens += tokens
        if self._bar is not None:
            speed = (self.tokens - self._pace[1]) / (time.monotonic() - self._pace[0])
            self._bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
        if self._log and due(self.step, self.cfg.log_steps):
            usual = {"loss": loss, "lr": self.plan.lr(self.step), "grad_norm": grad_norm, "tokens": self.tokens}
            self._log.write("train", self.step, {**usual, "elapsed_sec": round(self.elapsed, 3), **metrics})

    def log_eval(self, event: str, metrics: Mapping[str, float]) -> None:
        """Empty metrics, from a run with nothing held out, leave no line."""
        if self._log and metrics:
            self._log.write(event, self.step, dict(metrics))
            shown = ", ".join(
                f"{name} {value:.4f}" for name, value in plain(dict(metrics)).items() if isinstance(value, float)
            )
            say(f"{event} at step {self.step}: {shown}")

    def log_samples(self, records: Sequence[dict[str, Any]]) -> None:
        if self._log:
            self._log.samples(self.step, records)

    def write(self, name: str, content: bytes) -> None:
        """A file of the recipe's own in --out. A kill leaves the old content or the new."""
        self.world.on_main(lambda: files.write_bytes(self.out / name, content))

    def eval_due(self) -> bool:
        """The last step is left to the final evaluation."""
        return due(self.step, self.cfg.eval_steps) and self.step < self.plan.steps

    def _signal(self) -> int:
        """The ranks agree once a step, so a signal cannot fall between the save and the exit."""
        if self._agreed[0] != self.step:
            counts = self.world.sum(*(self._received == number for number in SIGNALS))
            self._agreed = self.step, next((number for number, count in zip(SIGNALS, counts) if count), 0)
        return self._agreed[1]

    def interrupted(self) -> bool:
        """Whether any rank has got SIGTERM or SIGUSR1. All ranks must ask together, as for `save_due`."""
        return bool(self._signal())

    def save_due(self) -> bool:
        """Every --save-steps, at the last step, and after a signal."""
        return self.interrupted() or due(self.step, self.cfg.save_steps) or self.step == self.plan.steps

    def save(self, engine: Engine, last: bool = False) -> None:
        """Write a checkpoint. With `last` the recipe is about to end early, and a resume will not train on."""
        if self.step == self.plan.steps and not engine.updates:
            raise Failure("no update had a finite gradient, so nothing was trained")
        self._ended = last
        if self._log and (self.out / LOG).exists():
            files.sync(self.out / LOG)
        state = {"tokens": self.tokens, "elapsed_sec": self.elapsed, "planned": self.plan.steps, "stopped": last}
        checkpoint.save(self.out, self.step, engine, {**state, "recipe": self.state}, self.cfg.keep)
        self._saved_step = self.step

    def exit(self) -> NoReturn:
        """End the process as the signal asked, with 128 + its number."""
        saved = f" and saved step {self.step}" if self._saved_step == self.step else ""
        say(f"stopped by a signal{saved}; the same command resumes")
        self.close()
        self.world.any(True)  # the first rank may still be closing its log
        sys.exit(128 + self._signal())

    def export(self, engine: Engine, subfolder: str = "", merge: bool = False, convert: Convert | None = None) -> None:
        """Write the model or its adapter, and any extras. `merge` folds the adapter in.

        `convert(module, folder)` gets a whole copy of the engine's module on the first rank. It may write files of
        its own, and returns the stock model to write.
        """
        export(engine, self.out / subfolder, DTYPES[self.cfg.export_dtype], merge, convert)

    def finish(self) -> None:
        """Call after the export: DONE promises that everything else is there."""

        def write() -> None:
            curves.plot({"": read(self.out / LOG)}, self.out / "curves.png")
            files.write_text(self.out / folder.DONE, f"{self.step}\n")

        self.world.on_main(write)
        self.close()
        say(f"done: {self.out}")

    def close(self) -> None:
        """Let go of the folder and the signals, without finishing."""
        Run._open = None
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._log:
            self._log.close()
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
