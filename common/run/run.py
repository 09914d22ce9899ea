"""One run of a recipe: the calls that its loop makes. The modules beside this one do the work."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn, Protocol, Self, TypeVar, runtime_checkable

import numpy as np
import torch
from numpy.typing import ArrayLike
from tqdm import tqdm

from common import signals
from common.checkpoint import contents, store
from common.checkpoint.export import Convert, check_exportable, export, is_bf16
from common.checkpoint.restore import restore
from common.console import progress, say
from common.engine.engine import Engine
from common.flags import Flags
from common.metrics import pace
from common.models.model import check_flags
from common.models.source import Source
from common.run.best import EarlyStopping
from common.run.checkpointer import Checkpointer, require_healthy
from common.run.claim import MERGED
from common.run.folder import Folder, link_export
from common.run.log import RunLog
from common.schedule import Plan, due
from common.world import join
from onepan import parts
from onepan.errors import ExternalFailure, Failure, require
from onepan.model import edits
from onepan.weights.loading import DTYPES

T = TypeVar("T")


class Data(Protocol):
    """What `Run.open` needs of a recipe's data."""

    @property
    def sizes(self) -> Sequence[int]: ...  # the rows of each source

    @property
    def lengths(self) -> ArrayLike: ...  # the tokens of each row

    @property
    def fingerprints(self) -> Mapping[str, str]: ...


@runtime_checkable
class Traceable(Protocol):
    """Data that can say where each row stands, for `report.py --step`."""

    sources: dict[str, str]  # a digest of each

    def where(self, row: int) -> str: ...  # such as "chats.jsonl, line 17"


class Run:
    """Claims --out, or refuses it. `inputs` maps flags to fingerprints of what they name, for a resume to compare."""

    def __init__(self, recipe: str, cfg: Flags, plan: Plan, inputs: Mapping[str, str], data: object = None) -> None:
        check_flags(cfg)
        require(not cfg.dry_run, "this recipe has no --dry-run: it needs Run.open, or Run.preview")
        require(not cfg.gpus, "--gpus goes with --dry-run; torchrun sets the number of ranks")
        store.wait_for_all()
        self.cfg, self.world, self.plan, self.out = cfg, join(), plan, Path(cfg.out)
        self._data = data if isinstance(data, Traceable) else None
        self.step = 0
        self.tokens = 0
        self.state: dict[str, Any] = {}  # the recipe's own JSON values; they go into every checkpoint
        self.attached: dict[str, bytes] = {}  # and so do these small files, by name
        self._ended = False  # before the plan's last step
        self._logged_step = 0  # the last one whose update is done
        self._start = time.monotonic()
        self._log: RunLog | None = None  # on the first rank
        self._bar: tqdm | None = None
        self._engine: Engine | None = None
        self._step_began = self._meters()
        self._stopping = EarlyStopping(cfg, self.world.on_main)
        self._checkpoints = Checkpointer(cfg)
        self._folder = Folder(recipe, cfg, plan, inputs)
        self.code_fingerprint, self.finished = self._folder.code_fingerprint, self._folder.claim.finished
        if self.finished:
            say(f"{self.out} is finished. A higher --max-steps or --epochs extends it, and --overwrite starts afresh.")
            self.close()
        else:
            self.world.on_main(self._start_log)

    @classmethod
    def open(
        cls,
        recipe: str,
        cfg: Flags,
        source: Source,
        data: Data,
        plan: Plan | None = None,
        inputs: Mapping[str, str] | None = None,
        **for_preview: Any,
    ) -> Self:
        """Plan a run on this model and data, and claim --out. A dry run, or a finished one, ends the program here."""
        plan = plan or Plan(cfg, join().size, data.sizes, cfg.source_weights())
        if cfg.dry_run:
            cls.preview(cfg, plan, source, data.lengths, **for_preview)
            sys.exit(0)
        run = cls(recipe, cfg, plan, {"model": source.fingerprint(), **(inputs or {}), **data.fingerprints}, data)
        if run.finished:
            sys.exit(0)
        return run

    @staticmethod
    def preview(*arguments: Any, **options: Any) -> None:
        """Do --dry-run in place of a run, with the arguments of preview.py's `preview`."""
        from common.run.preview import preview

        preview(*arguments, **options)

    def _start_log(self) -> None:
        self._log = RunLog(self.cfg, self._folder.claim.record, resumed=bool(self._folder.claim.saved))

    def _rewind_log(self) -> None:
        assert self._log
        self._log.rewind(self.step, self._is_over)
        for change in self._folder.claim.changes:
            say(f"note: since this run last started, {change.text}")
        if allowed := [change for change in self._folder.claim.changes if change.name or not change.keeps_best]:
            texts, keeps_best = [change.text for change in allowed], all(change.keeps_best for change in allowed)
            self._log.write("change", self.step, {"allowed": texts, "keeps_best": keeps_best})

    def _meters(self) -> tuple[float, float]:
        """Read the model's count of operations, and the clock."""
        return self._engine.inner.flops if self._engine and self._engine.inner else 0.0, time.perf_counter()

    @property
    def _is_over(self) -> bool:
        return self._ended or self.step == self.plan.steps

    @property
    def elapsed(self) -> float:
        """Seconds of training, over all starts."""
        return time.monotonic() - self._start

    def resume(self, engine: Engine) -> bool:
        """Load the newest complete checkpoint, and say if there was one. From here on, a signal asks for a save."""
        require(not self.finished, f"{self.out} is finished; a recipe returns when `run.finished` is true")
        check_exportable(engine)
        if saved := self._folder.claim.saved:
            self.step = self._logged_step = saved["step"]
            self.tokens, self.state = saved["tokens"], contents.state_from_json(saved["recipe"])
            self._ended = saved["stopped"] and saved["planned"] >= self.plan.steps
            restore(self.out, saved, engine, weights_only=self._is_over)
            say(f"resuming from {self.out / f'checkpoint-{self.step}'}")
            if not self._folder.claim.changes:
                self.world.on_main(self._stopping.check_log)
        self._folder.prepare(self.step, self._is_over)
        self.world.on_main(self._rewind_log)
        if engine.inner and engine.inner.source and parts.is_adapted(engine.inner.lm):
            self._folder.keep_base(engine.inner.source, self.cfg.model)
        self._stopping.read_log()
        self._engine = engine
        self._step_began = self._meters()
        self._start = time.monotonic() - (saved["elapsed_sec"] if saved else 0)
        self._checkpoints.start(self.step)
        return bool(saved)

    def remaining_steps(self) -> Iterator[int]:
        """Yield the steps still to do, counted from 1. After a signal, end the program once the step is saved.

        Each step seeds torch anew, so no generator state needs saving.
        """
        self._bar = progress(total=self.plan.steps, initial=self.step, unit="step")
        with self._bar:
            while not self._is_over:
                self.step += 1
                seeds = np.random.SeedSequence([self.plan.cfg.seed, self.step, self.world.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                if self._log and self._data is not None:
                    self._log.rows(self.step, map(self._data.where, self.plan.rows(self.step)), self._data.sources)
                self._step_began = self._meters()
                yield self.step
                self._bar.update()
                if self._checkpoints.saved_step == self.step and self.interrupted():
                    self.exit()

    def progress(self, items: Iterable[T], name: str) -> Iterable[T]:
        """Show a progress bar over the items, for long work besides the updates."""
        return progress(iterable=items, desc=name, delay=1, leave=False)

    def log(self, *, loss: float, grad_norm: float, **metrics: Any) -> None:
        """Log a step, with metrics that cover all ranks. `tokens` is by default those that the engine accumulated."""
        if self._engine:
            metrics = {"tokens": self._engine.tokens, **self._engine.routing, **metrics}
        tokens = metrics.pop("tokens", 0)
        self.tokens, self._logged_step = self.tokens + tokens, self.step
        flops, seconds = (now - then for now, then in zip(self._meters(), self._step_began))
        speed = pace(tokens, flops, seconds, self._engine.dtype) if self._engine else {}
        if self._bar is not None and speed:
            self._bar.set_postfix_str(f"loss {loss:.4f}, {speed['tokens_per_sec']:,.0f} tokens/s", refresh=False)
        if self._log and due(self.step, self.cfg.log_steps):
            usual = {"loss": loss, "lr": self.plan.lr(self.step), "grad_norm": grad_norm, "tokens": self.tokens}
            self._log.write("train", self.step, {**usual, "elapsed_sec": round(self.elapsed, 3), **speed, **metrics})

    def log_eval(self, event: str, metrics: Mapping[str, float]) -> None:
        """Log an evaluation. Empty metrics, from a run with nothing held out, leave no line."""
        if self._log and metrics:
            self._log.evaluation(event, self.step, metrics)
        self._stopping.note(event, self.step, metrics)
        if self._engine and self._stopping.best.step == self.step == 0:  # the starting model may stay the best
            self.save(self._engine)

    def log_samples(self, records: Sequence[dict[str, Any]], held_out: bool = False) -> None:
        if self._log:
            self._log.samples(self.step, records, held_out)

    def stop_at(self, rules: Sequence[str], first_step: int = 0) -> None:
        """End the run, from that step on, once an evaluation reaches every METRIC=VALUE."""
        self._stopping.set_goals(rules, first_step)

    def eval_due(self) -> bool:
        """Say whether --eval-steps asks for an evaluation. The last step is left to the final one."""
        return due(self.step, self.cfg.eval_steps) and self.step < self.plan.steps

    def save_due(self) -> bool:
        """Say whether to save: by the intervals, at the best step so far, at the last step, and after a signal."""
        is_last = self._stopping.is_to_stop or self.step == self.plan.steps
        return self._checkpoints.is_due(self.step) or is_last or self._stopping.best.step == self.step

    def save(self, engine: Engine, last: bool = False) -> None:
        """Begin a checkpoint, which is written while training goes on. With `last`, a resume will not train on."""
        if self.step == self.plan.steps and not engine.updates:
            raise Failure("no update had a finite gradient, so nothing was trained")
        self._ended = last or self._stopping.is_to_stop
        state: dict[str, Any] = {"tokens": self.tokens, "elapsed_sec": self.elapsed, "planned": self.plan.steps}
        state |= {"stopped": self._ended, "recipe": self.state}
        self._checkpoints.save(self.step, engine, state, self.attached, self._stopping.best)

    def wait_for_save(self) -> None:
        self._checkpoints.wait()

    @contextmanager
    def saving_on_outage(self, engine: Engine) -> Iterator[None]:
        """Save the last update if a server or the user's reward fails inside, before the error ends the run."""
        try:
            yield
        except ExternalFailure as failure:
            self.step = self._logged_step
            if self.step > self._checkpoints.saved_step:
                self.save(engine)
            self.wait_for_save()
            if self.step:
                failure.args = (f"{failure}. Step {self.step} is saved, and the same command resumes",)
            raise

    def interrupted(self) -> bool:
        """Say whether any rank has been asked to stop."""
        return bool(self._checkpoints.signal(self.step))

    def exit(self) -> NoReturn:
        """End the process as the signal asked, with 128 + its number."""
        self.wait_for_save()
        saved = f" and saved step {self.step}" if self._checkpoints.saved_step == self.step else ""
        say(f"stopped by a signal{saved}; the same command resumes")
        self.close()
        signals.tell_launcher("stopped")
        self.world.any(True)  # the first rank may still be closing its log
        sys.exit(signals.exit_code(self._checkpoints.signal(self.step)))

    def export(self, engine: Engine, subfolder: str = "", merge: bool = False, convert: Convert | None = None) -> None:
        """Write the model or its adapter, and any extras. `merge` folds the adapter in.

        With --keep-best, the engine first goes back to the best step, if training is over and there is no `subfolder`.

        `convert(module, folder)` gets a merged copy of the engine's module, whose Hugging Face weights it must not
        use. It may write files of its own, and returns the Hugging Face model to write.
        """
        self.wait_for_save()
        if self._checkpoints.saved_step != self.step:
            require_healthy(engine, self.step)
        best_step = self._stopping.best.step
        if self._is_over and not subfolder and best_step not in (None, self.step):
            state = store.verified(self.out / f"checkpoint-{best_step}", self.world, model_only=True)
            restore(self.out, state, self._engine or engine, weights_only=True)
            say(f"exporting step {best_step}, the best")
        if engine.inner and engine.inner.edits and not subfolder:
            say(f"note: an export holds weights and no edits, but here {edits.described(engine.inner.edits)}")
        dtype = DTYPES.get(self.cfg.export_dtype) or (torch.bfloat16 if is_bf16(engine) else torch.float32)
        export(engine, self.out / subfolder, dtype, merge, convert)
        if self.cfg.merge and not (subfolder or merge or convert):
            export(engine, self.out / MERGED, dtype, merge=True)

    def write(self, name: str, content: bytes) -> None:
        """Write a file of the recipe's own to --out. A kill leaves the old content or the new."""
        self._folder.write(name, content)

    def link(self, name: str, subfolder: str = "") -> None:
        """Offer an export under another name too, without a second copy of its files."""
        self.world.on_main(lambda: link_export(self.out / subfolder, self.out / name))

    def finish(self) -> None:
        """Draw the curves and write DONE, which promises that the export and everything else is there."""
        self.wait_for_save()
        self._folder.finish(self.step, self._stopping.best)
        self.close()
        say(f"done: {self.out}" + (f"; {self._stopping.best}" if self._stopping.best.step is not None else ""))

    def close(self) -> None:
        """Release the folder, the signals and any servers, without finishing."""
        engine, self._engine = self._engine, None
        try:
            self.wait_for_save()
        finally:
            self._checkpoints.requests.close()
            if self._log:
                self._log.close()
            if engine and engine.remote:
                engine.remote.close()
            self._folder.close()
