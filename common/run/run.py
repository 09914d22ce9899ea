"""One run of a recipe: the steps that remain, the log, and saving, stopping and exporting when the recipe says so."""

import copy
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from common.checkpoint import contents, store
from common.checkpoint.export import Convert, check_exportable, export, is_bf16
from common.checkpoint.saving import Save
from common.console import progress, say
from common.credentials import hidden
from common.engine.engine import Engine
from common.fingerprint import digest
from common.flags import Flags, RunFlags, defaults_of
from common.models import kept_base
from common.run import best, curves, folder, record, stopping
from common.run.flag_check import check_flags
from common.run.log import RunLog, plain, read
from common.run.pace import Pace
from common.schedule import Plan, due
from common.stored_run import CONFIG, DONE, LOG, STATE
from common.world import join
from onepan import files, parts
from onepan.errors import ExternalFailure, Failure, require
from onepan.model import edits
from onepan.weights.loading import DTYPES
from onepan.weights.source import Source

T = TypeVar("T")


class _Agreed(NamedTuple):
    """What any rank knew by a step."""

    step: int = 0
    signal: int = 0
    is_time_to_save: bool = False


class Run:
    """Claims --out, or refuses it. `inputs` maps flags to fingerprints of what they name, for a resume to compare."""

    _open: "Run | None" = None

    def __init__(self, recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> None:
        if Run._open:  # an earlier run in this process failed, and still holds its lock and the signals
            with suppress(Failure):
                Run._open.close()
        self.cfg, self.world, self.plan, self.out = cfg, join(), plan, Path(cfg.out)
        self.step = 0
        self.tokens = 0
        self.state: dict[str, Any] = {}  # the recipe's own JSON values; they go into every checkpoint
        self.attached: dict[str, bytes] = {}  # and so do these small files, by name
        check_flags(self.cfg)
        require(not getattr(self.cfg, "gpus", 0), "--gpus goes with --dry-run; torchrun sets the number of ranks")
        self._best = best.Best(self.cfg.keep_best or "loss")
        self._goal, self._goal_counts_from = best.Goal([]), 0
        self._ended = False  # before the plan's last step
        self._is_to_stop = False
        self._requests = stopping.Requests()
        self._agreed = _Agreed()
        self._saving: Save | None = None
        self._saved_step = 0
        self._logged_step = 0  # the last one whose update is done
        self._start = self._saved_at = time.monotonic()
        self._lock = -1
        self._log: RunLog | None = None
        self._bar: tqdm | None = None
        self._pace: Pace | None = None
        self._engine: Engine | None = None
        Run._open = self
        described = self.world.on_main(lambda: self._lock_folder(recipe, inputs))
        self._claim = folder.claim(self.out, described, self._rules())
        self.code_fingerprint = digest([described["recipe_file"], described["modules"]])
        self.finished = self._claim.finished
        if self.finished:
            say(f"{self.out} is finished. A higher --max-steps or --epochs extends it, and --overwrite starts afresh.")
            self.close()
        else:
            self.world.on_main(self._start_log)

    @staticmethod
    def preview(
        cfg: Flags,
        plan: Plan,
        source: Source,
        lengths: ArrayLike,
        samples: int = 0,
        frozen: Sequence[Source] = (),
        longest: int = 0,
    ) -> None:
        """--dry-run, in place of a Run. preview.py explains the arguments."""
        from common.run.preview import preview

        preview(cfg, plan, source, lengths, samples, frozen, longest)

    @property
    def _keeps_best(self) -> bool:
        return bool(self.cfg.keep_best) or self.cfg.patience > 0

    def _rules(self) -> folder.Rules:
        rules = self.cfg.rules()
        may_change = {name for name, rule in rules.items() if rule.may_change}
        shape_export = {name for name, rule in rules.items() if rule.shapes_export}
        return folder.Rules(hidden(defaults_of(type(self.cfg))), may_change, shape_export, self.cfg.allow_change)

    def _lock_folder(self, recipe: str, inputs: Mapping[str, str]) -> folder.Record:
        self._lock = files.lock(self.out)
        return record.describe(recipe, self.cfg, self.plan, inputs)

    def _start_log(self) -> None:
        described, saved = self._claim.record, self._claim.saved
        if not (saved or self._claim.replaces_run):  # otherwise the folder stays as it is until the model has loaded
            files.write_json(self.out / CONFIG, described)
        self._log = RunLog(self.cfg, described["settings"], described["id"], resumed=bool(saved))

    def _open_records(self) -> None:
        assert self._log
        if self._keeps_best and self._claim.saved and not self._claim.changes:  # so that a wrong name costs no steps
            for line in best.comparable(read(self.out / LOG))[:1]:
                self._best.check(line)
        if self._claim.replaces_run:
            folder.clear(self.out)
        (self.out / DONE).unlink(missing_ok=True)
        files.write_json(self.out / CONFIG, self._claim.record)
        record.keep_source(self.cfg, self.out, self.step)
        self._log.rewind(self.step, self._is_over)
        if not self._is_over:
            folder.retire_merged(self.out, self.step)
        for change in self._claim.changes:
            say(f"note: since this run last started, {change.text}")
        if allowed := [change for change in self._claim.changes if change.name or not change.keeps_best]:
            keeps_best = all(change.keeps_best for change in allowed)
            self._log.write("change", self.step, {"allowed": [one.text for one in allowed], "keeps_best": keeps_best})

    def _keep_base(self, source: Source) -> None:
        """From here on, the adapter is for the run's own copy of a base that another run may change."""
        base, typed = Path(source.base), source.stands_for or getattr(self.cfg, "model", "")

        def keep() -> Path | None:
            if not base.is_dir():
                kept_base.remove(self.out)
                return None
            is_unsafe = kept_base.is_from_a_run(base)
            kept = kept_base.keep(base, self.out, typed if is_unsafe and Path(typed).resolve() == base else "")
            return kept if is_unsafe else None

        source.base = str(self.world.on_main(keep) or source.base)

    @property
    def _is_over(self) -> bool:
        return self._ended or self.step == self.plan.steps

    def resume(self, engine: Engine) -> bool:
        """Load the newest complete checkpoint, and say if there was one. From here on, a signal asks for a save."""
        require(not self.finished, f"{self.out} is finished; a recipe returns when `run.finished` is true")
        check_exportable(engine)
        if saved := self._claim.saved:
            from common.checkpoint.restore import restore

            self.step, self.tokens = saved["step"], saved["tokens"]
            self.state = contents.state_from_json(saved["recipe"])
            self._ended = saved["stopped"] and saved["planned"] >= self.plan.steps
            restore(self.out, saved, engine, weights_only=self._is_over)
            self._saved_step = self._logged_step = self.step
            say(f"resuming from {self.out / f'checkpoint-{self.step}'}")
        self.world.on_main(self._open_records)
        if engine.inner and engine.inner.source and parts.is_adapted(engine.inner.lm):
            self._keep_base(engine.inner.source)
        self._engine = engine
        if self._keeps_best:
            self._best = self.world.on_main(self._best_in_log)
        self._saved_at = time.monotonic()
        self._start = self._saved_at - (saved["elapsed_sec"] if saved else 0)
        self._pace = Pace(engine)
        self._requests.listen()
        return bool(saved)

    def _best_in_log(self) -> best.Best:
        """Among the steps that still have a checkpoint."""
        for line in best.comparable(read(self.out / LOG)):
            is_gone = not (self.out / f"checkpoint-{line['step']}" / STATE).exists()
            if not (is_gone and self._best.is_beaten_by(line)):
                self._best.note(line["step"], line)
        self._best.link(self.out)
        return self._best

    @property
    def elapsed(self) -> float:
        """Seconds of training, over all starts."""
        return time.monotonic() - self._start

    def remaining_steps(self) -> Iterator[int]:
        """The updates still to do, counted from 1. Each seeds torch anew, so no generator state needs saving."""
        self._bar = progress(total=self.plan.steps, initial=self.step, unit="step")
        with self._bar:
            while self.step < self.plan.steps and not self._ended:
                self.step += 1
                seeds = np.random.SeedSequence([self.plan.cfg.seed, self.step, self.world.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                if self._pace:
                    self._pace.start()
                yield self.step
                self._bar.update()

    def progress(self, items: Iterable[T], name: str) -> Iterable[T]:
        """The items under a progress bar, for long work besides the updates."""
        return progress(iterable=items, desc=name, delay=1, leave=False)

    def log(self, *, loss: float, grad_norm: float, tokens: int, **metrics: object) -> None:
        """Call at every step, with metrics that cover all ranks. Every --log-steps-th goes to the log."""
        self.tokens, self._logged_step = self.tokens + tokens, self.step
        pace = self._pace.metrics(tokens) if self._pace else {}
        if self._bar is not None and pace:
            self._bar.set_postfix_str(f"loss {loss:.4f}, {pace['tokens_per_sec']:,.0f} tokens/s", refresh=False)
        if self._log and due(self.step, self.cfg.log_steps):
            usual = {"loss": loss, "lr": self.plan.lr(self.step), "grad_norm": grad_norm, "tokens": self.tokens}
            self._log.write("train", self.step, {**usual, "elapsed_sec": round(self.elapsed, 3), **pace, **metrics})

    def log_eval(self, event: str, metrics: Mapping[str, float]) -> None:
        """Empty metrics, from a run with nothing held out, leave no line."""
        if self._log and metrics:
            self._log.write(event, self.step, dict(metrics))
            shown = ", ".join(
                f"{name} {value:.4f}" if isinstance(value, float) else f"{name} {value:,}"
                for name, value in plain(dict(metrics)).items()
                if isinstance(value, int | float)
            )
            say(f"{event} at step {self.step}: {shown}")
        if self._keeps_best:
            self._compare(event, self.world.on_main(lambda: plain(dict(metrics))))
        if self._goal.is_reached_by(metrics) and event == "eval" and self.step >= self._goal_counts_from:
            self._is_to_stop = True
            say(f"stopping at step {self.step}: --stop-at is reached")

    def stop_at(self, rules: Sequence[str], first_step: int = 0) -> None:
        """End the run, from that step on, once an evaluation reaches every FIGURE=VALUE."""
        self._goal, self._goal_counts_from = best.Goal(rules), first_step

    def _compare(self, event: str, metrics: Mapping[str, float]) -> None:
        self._best.check(metrics)
        if event in best.EVENTS:
            self._best.note(self.step, metrics)
        if self._engine and self._best.step == self.step == 0:  # the starting model may stay the best
            self.save(self._engine)
        if event == "eval" and 0 < self.cfg.patience <= self._best.waited:
            self._is_to_stop = True
            say(f"stopping at step {self.step}: no better {self._best.name} in {self._best.waited} evaluations")

    def log_samples(self, records: Sequence[dict[str, Any]], held_out: bool = False) -> None:
        if self._log:
            self._log.samples(self.step, records, held_out)

    def write(self, name: str, content: bytes) -> None:
        """A file of the recipe's own in --out. A kill leaves the old content or the new."""

        def write() -> bool:
            is_new = not (self.out / name).is_file() or (self.out / name).read_bytes() != content
            files.write_bytes(self.out / name, content)
            return is_new

        if self.world.on_main(write):
            stopping.tell_launcher("progress")

    def eval_due(self) -> bool:
        """The last step is left to the final evaluation."""
        return due(self.step, self.cfg.eval_steps) and self.step < self.plan.steps

    def _agree(self) -> _Agreed:
        """The ranks agree once a step, so a signal cannot fall between the save and the exit."""
        if self._agreed.step != self.step:
            is_time = 0 < 60 * self.cfg.save_minutes <= time.monotonic() - self._saved_at
            has_failed = self._saving is not None and self._saving.has_failed
            signals = [self._requests.signal == number for number in stopping.SIGNALS]
            times, failures, *counts = self.world.sum(is_time, has_failed, *signals)
            if failures:
                self.wait_for_save()
            signal = next((number for number, count in zip(stopping.SIGNALS, counts) if count), 0)
            self._agreed = _Agreed(self.step, signal, times > 0)
        return self._agreed

    def interrupted(self) -> bool:
        """Whether any rank has been asked to stop. All ranks must ask together, as for `save_due`."""
        return bool(self._agree().signal)

    def save_due(self) -> bool:
        """By --save-steps and --save-minutes, at the best step so far, at the last step, and after a signal."""
        is_regular = self._agree().is_time_to_save or due(self.step, self.cfg.save_steps)
        is_last = self.interrupted() or self._is_to_stop or self.step == self.plan.steps
        return is_regular or is_last or self._best.step == self.step

    def save(self, engine: Engine, last: bool = False) -> None:
        """Begin a checkpoint, which is written while training goes on. With `last`, a resume will not train on."""
        if self.step == self.plan.steps and not engine.updates:
            raise Failure("no update had a finite gradient, so nothing was trained")
        self.wait_for_save()
        self._require_healthy(engine)
        self._ended = last or self._is_to_stop
        if self._log and (self.out / LOG).exists():
            files.sync(self.out / LOG)
        best_so_far = copy.copy(self._best)

        def commit(state: dict[str, Any]) -> None:
            spared = best.linked_step(self.out) if best_so_far.step is None else best_so_far.step
            store.commit(self.out, state, None if state["skips"] else self.cfg.keep, spared)  # a NaN casts doubt on it
            best_so_far.link(self.out)

        state: dict[str, Any] = {"tokens": self.tokens, "elapsed_sec": self.elapsed, "planned": self.plan.steps}
        state |= {"stopped": self._ended, "recipe": self.state}
        self._saving = contents.save(self.out, self.step, engine, state, commit, self.attached)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def _require_healthy(self, engine: Engine) -> None:
        if engine.has_diverged():
            raise Failure(
                f"the weights have diverged by step {self.step}: the model's output is NaN, huge or constant. They "
                "are not saved, and earlier checkpoints stay. Try a lower --lr"
            )

    @contextmanager
    def saving_on_outage(self, engine: Engine) -> Iterator[None]:
        """If a server or the user's reward fails inside, the last update is saved before the error ends the run."""
        try:
            yield
        except ExternalFailure as outage:
            self.step = self._logged_step
            if self.step > self._saved_step:
                self.save(engine)
            self.wait_for_save()
            if self.step:
                outage.args = (f"{outage}. Step {self.step} is saved, and the same command resumes",)
            raise

    def wait_for_save(self) -> None:
        """Return once the last checkpoint is on the disk, or raise what has gone wrong with it."""
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()

    def exit(self) -> NoReturn:
        """End the process as the signal asked, with 128 + its number."""
        self.wait_for_save()
        saved = f" and saved step {self.step}" if self._saved_step == self.step else ""
        say(f"stopped by a signal{saved}; the same command resumes")
        self.close()
        stopping.tell_launcher("stopped")
        self.world.any(True)  # the first rank may still be closing its log
        sys.exit(stopping.exit_code(self._agree().signal))

    def export(self, engine: Engine, subfolder: str = "", merge: bool = False, convert: Convert | None = None) -> None:
        """Write the model or its adapter, and any extras. `merge` folds the adapter in.

        With --keep-best, the engine first goes back to the best step, if training is over and there is no `subfolder`.

        `convert(module, folder)` gets a merged copy of the engine's module, whose stock weights it must not use. It
        may write files of its own, and returns the stock model to write.
        """
        self.wait_for_save()
        if self._saved_step != self.step:
            self._require_healthy(engine)
        if self._is_over and not subfolder and self._best.step not in (None, self.step):
            self._go_back_to_best()
        if engine.inner and engine.inner.edits and not subfolder:
            say(f"note: an export holds weights and no edits, but here {edits.described(engine.inner.edits)}")
        dtype = DTYPES.get(self.cfg.export_dtype) or (torch.bfloat16 if is_bf16(engine) else torch.float32)
        export(engine, self.out / subfolder, dtype, merge, convert)
        if self.cfg.merge and not (subfolder or merge or convert):
            export(engine, self.out / folder.MERGED, dtype, merge=True)

    def _go_back_to_best(self) -> None:
        from common.checkpoint.restore import restore

        assert self._engine
        state = store.verified(self.out / f"checkpoint-{self._best.step}", self.world, model_only=True)
        restore(self.out, state, self._engine, weights_only=True)
        say(f"exporting step {self._best.step}, the best")

    def link(self, name: str, subfolder: str = "") -> None:
        """Offer an export under another name too, without a second copy of its files."""
        self.world.on_main(lambda: folder.link_export(self.out / subfolder, self.out / name))

    def finish(self) -> None:
        """Call after the export: DONE promises that everything else is there."""

        def write() -> None:
            self._best.link(self.out)
            curves.plot({"": read(self.out / LOG)}, self.out / "curves.png")
            files.write_text(self.out / DONE, f"{self.step}\n")

        self.wait_for_save()
        self.world.on_main(write)
        self.close()
        say(f"done: {self.out}" + (f"; {self._best}" if self._best.step is not None else ""))

    def close(self) -> None:
        """Let go of the folder and the signals, without finishing."""
        Run._open = self._engine = None
        try:
            self.wait_for_save()
        finally:
            self._requests.close()
            if self._log:
                self._log.close()
            if self._lock >= 0:
                os.close(self._lock)
                self._lock = -1
