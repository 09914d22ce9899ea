"""A run's folder: whose it is, where it resumes, when it saves and when it is done."""

import dataclasses
import fcntl
import json
import os
import signal
import sys
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from common import checkpoint, cli, curves, files, runlog
from common.engine import Engine
from common.flags import FREE_ON_RESUME, Flags
from common.messages import Failure, UserError, progress, require, say
from common.schedule import Plan, due
from common.world import World

FORMAT = 1
CONFIG, DONE = "train_config.json", "DONE"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", "merged", "curves.png", DONE)


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged or not from onepan; choose another --out") from None


class Finished(SystemExit):
    """The run in --out is already done. Unless caught, this ends the program with code 0."""


class Run:
    """Claims `--out`, or refuses it. If the run there is finished, says so and exits.

    `inputs` maps flags to fingerprints of what they name; `free` lists the recipe's flags that a resume may change.
    """

    _open: "Run | None" = None

    def __init__(
        self, recipe: str, cfg: Flags, world: World, plan: Plan, inputs: dict[str, str], free: Collection[str] = ()
    ) -> None:
        if Run._open:  # an earlier run in this process failed, and still holds its lock and the signals
            Run._open.close()
        Run._open = self
        self.cfg, self.world, self.plan, self.out = cfg, world, plan, Path(cfg.out)
        self.step, self.tokens = 0, 0
        self.state: dict[str, Any] = {}  # the recipe's own JSON values; they go into every checkpoint
        self._stopped, self._signal, self._start, self._lock = False, 0, time.monotonic(), -1
        self._log: runlog.RunLog | None = None
        self._bar: Any = None
        self._handlers: dict[Any, Any] = {}
        record = {
            "format": FORMAT,
            "recipe": recipe,
            "command": cli.command(),
            "id": uuid.uuid4().hex[:12],
            "settings": json.loads(json.dumps(dataclasses.asdict(cfg))),
            "fingerprints": {**inputs, "global_batch": plan.batch},
            "steps": plan.steps,
            "ranks": world.size,
            "versions": {name: metadata.version(name) for name in ("torch", "transformers", "peft", "deepspeed")},
        }
        finished, self._saved = world.on_main(lambda: self._claim(record, FREE_ON_RESUME | set(free)))
        if finished:
            say(f"{self.out} is finished. A higher --max-steps or --epochs extends it.")
            self.close()
            raise Finished(0)

    def _claim(self, record: dict[str, Any], free: Collection[str]) -> tuple[bool, dict[str, Any] | None]:
        out = self.out
        try:
            out.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(out / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        except OSError as error:
            raise UserError(f"--out {out} cannot be used as a folder: {error.strerror}") from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"--out {out} is in use by a run that is still going") from None
        except OSError:
            pass  # some cluster file systems have no locks
        saved = None
        if not (out / CONFIG).exists():
            taken = [path.name for pattern in (*_OUTPUTS, runlog.LOG, runlog.SAMPLES) for path in out.glob(pattern)]
            require(not taken, f"--out {out} holds files that a run would overwrite ({', '.join(taken[:3])})")
        else:
            before = _read_json(out / CONFIG)
            require("fingerprints" in before, f"--out {out} holds a run that is not from onepan")
            require(before["format"] <= FORMAT, f"--out {out} was written by a newer onepan")
            trained = any(line["step"] for line in runlog.read(out / runlog.LOG))
            if trained or any(out.glob("checkpoint-*")) or (out / DONE).exists():  # else there is nothing to protect
                self._compare(before, record, free)
                record["id"] = before["id"]
            if (out / DONE).exists() and self.plan.steps <= before["steps"]:
                return True, None
            saved = checkpoint.newest(out)
            require(saved or not (out / DONE).exists(), f"{out} has no checkpoint left to extend; pass it as --model")
            reached = saved["step"] if saved else 0
            require(reached <= self.plan.steps, f"{out} is at step {reached}, past this --max-steps or --epochs")
        (out / DONE).unlink(missing_ok=True)
        files.write_json(out / CONFIG, record)
        self._log = runlog.RunLog(self.cfg, record["settings"], record["id"], resumed=bool(saved))
        return False, saved

    def _compare(self, before: dict[str, Any], now: dict[str, Any], free: Collection[str]) -> None:
        changes = [f"it was made by {before['recipe']}"] if before["recipe"] != now["recipe"] else []
        for name, value in before["fingerprints"].items():
            if now["fingerprints"].get(name) != value:
                numbers = f"was {value}, now {now['fingerprints'].get(name)}"
                changes.append(f"{cli.flag(name)} {numbers if isinstance(value, int) else 'has other content'}")
        for name, value in before["settings"].items():
            if name not in free and now["settings"].get(name, value) != value:
                changes.append(f"{cli.flag(name)} was {value}, now {now['settings'][name]}")
        require(not changes, f"--out {self.out} holds another run: {'; '.join(changes[:4])}. Choose another --out")

    def resume(self, engine: Engine) -> bool:
        """Load the newest complete checkpoint, if there is one. From here on, a signal asks for a save."""
        if saved := self._saved:
            checkpoint.load(self.out, saved, engine)
            self.step, self.tokens, self.state = saved["step"], saved["tokens"], saved["recipe"]
            self._stopped = saved["stopped"] and saved["planned"] >= self.plan.steps
            say(f"resuming from {self.out / f'checkpoint-{self.step}'}")
        if self._log:
            self._log.rewind(self.step, is_last=self._stopped or self.step == self.plan.steps)
        self._start = time.monotonic() - (saved["elapsed_sec"] if saved else 0)
        self._handlers = {n: signal.signal(n, self._on_signal) for n in (signal.SIGTERM, signal.SIGUSR1)}
        return bool(saved)

    def _on_signal(self, number: int, _: object) -> None:
        self._signal = number

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    def steps(self) -> Iterator[int]:
        """The updates still to do. Each seeds torch anew, so no generator state needs saving."""
        self._bar = progress(total=self.plan.steps, initial=self.step, unit="step")
        self._pace = time.monotonic(), self.tokens
        with self._bar:
            while self.step < self.plan.steps and not self._stopped:
                self.step += 1
                seeds = np.random.SeedSequence([self.cfg.seed, self.step, self.world.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
                yield self.step
                self._bar.update()

    def log_train(self, *, loss: float, grad_norm: float, tokens: int, **figures: Any) -> None:
        """Call at every step, with figures that cover all ranks. Every `--log-steps`th goes to the log."""
        self.tokens += tokens
        speed = (self.tokens - self._pace[1]) / (time.monotonic() - self._pace[0])
        self._bar.set_postfix_str(f"loss {loss:.4f}, {speed:,.0f} tokens/s", refresh=False)
        if self._log and due(self.step, self.cfg.log_steps):
            common = {"loss": loss, "lr": self.plan.lr(self.step), "grad_norm": grad_norm, "tokens": self.tokens}
            self._log.write("train", self.step, {**common, "elapsed_sec": round(self.elapsed, 3), **figures})

    def log_eval(self, event: str, figures: dict[str, Any]) -> None:
        """Empty figures, from a run with nothing held out, leave no line."""
        if self._log and figures:
            self._log.write(event, self.step, figures)
            shown = ", ".join(f"{name} {value:.4f}" for name, value in figures.items() if isinstance(value, float))
            say(f"{event} at step {self.step}: {shown}")

    def log_samples(self, records: Sequence[dict[str, Any]]) -> None:
        if self._log:
            self._log.samples(self.step, records)

    def eval_due(self) -> bool:
        """The last step is left to the final evaluation."""
        return due(self.step, self.cfg.eval_steps) and self.step < self.plan.steps

    def end_step(self, engine: Engine, stop: bool = False) -> None:
        """Save if it is time to. If any rank got a signal, save and exit; if any says `stop`, end the loop."""
        term, usr1, stops = self.world.sum(self._signal == signal.SIGTERM, self._signal == signal.SIGUSR1, stop)
        self._stopped = stops > 0
        if term or usr1 or stops or due(self.step, self.cfg.save_steps) or self.step == self.plan.steps:
            if self.step == self.plan.steps and not engine.updates:
                raise Failure("no update had a finite gradient, so nothing was trained")
            state = {"tokens": self.tokens, "elapsed_sec": self.elapsed, "planned": self.plan.steps}
            state |= {"stopped": self._stopped, "recipe": self.state}  # type: ignore[dict-item]
            if self._log and (self.out / runlog.LOG).exists():
                files.sync(self.out / runlog.LOG)
            checkpoint.save(self.out, self.step, engine, state, self.cfg.keep)
        if term or usr1:
            say(f"stopped by a signal and saved step {self.step}; the same command resumes")
            self.close()
            sys.exit(128 + (signal.SIGTERM if term else signal.SIGUSR1))

    def finish(self) -> None:
        """Call after the export: DONE promises that everything else is there."""

        def write() -> None:
            curves.plot({"": runlog.read(self.out / runlog.LOG)}, self.out / "curves.png")
            files.write_text(self.out / DONE, f"{self.step}\n")

        self.world.on_main(write)
        self.close()
        say(f"done: {self.out}")

    def close(self) -> None:
        Run._open = None
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        if self._log:
            self._log.close()
        if self._lock >= 0:
            os.close(self._lock)
            self._lock = -1
