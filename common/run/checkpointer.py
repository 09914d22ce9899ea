"""When a run saves: by the step, by the clock and after a signal, and one checkpoint at a time."""

import copy
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from common import signals
from common.checkpoint import contents, store
from common.checkpoint.store import Save
from common.engine.engine import Engine
from common.flags import RunFlags
from common.run import best
from common.schedule import due
from common.stored_run import LOG
from common.world import join
from onepan import files
from onepan.errors import Failure


class Checkpointer:
    """The schedule and the writer of a run's checkpoints. All ranks call its methods together."""

    def __init__(self, cfg: RunFlags) -> None:
        self._cfg, self._out = cfg, Path(cfg.out)
        self.requests = signals.Requests()
        self.saved_step = 0
        self._saved_at = time.monotonic()
        self._saving: Save | None = None
        self._agreed_step, self._signal, self._is_time = 0, 0, False

    def start(self, step: int) -> None:
        """Start the clock at the step that is on the disk. From here on, a signal asks for a save."""
        self.saved_step, self._saved_at = step, time.monotonic()
        self.requests.listen()

    def _agree(self, step: int) -> None:
        """Share what any rank knows, once a step, so that a signal cannot fall between the save and the exit."""
        if self._agreed_step == step:
            return
        is_time = 0 < 60 * self._cfg.save_minutes <= time.monotonic() - self._saved_at
        has_failed = self._saving is not None and self._saving.has_failed
        received = [self.requests.signal == number for number in signals.SIGNALS]
        times, failures, *counts = join().sum(is_time, has_failed, *received)
        if failures:
            self.wait()
        self._signal = next((number for number, count in zip(signals.SIGNALS, counts) if count), 0)
        self._agreed_step, self._is_time = step, times > 0

    def signal(self, step: int) -> int:
        """Return the signal that any rank had received by this step, or 0."""
        self._agree(step)
        return self._signal

    def is_due(self, step: int) -> bool:
        return bool(self.signal(step)) or self._is_time or due(step, self._cfg.save_steps)

    def save(
        self, step: int, engine: Engine, state: dict[str, Any], attached: Mapping[str, bytes], best_step: best.Best
    ) -> None:
        """Begin a checkpoint. The best one is spared when others are pruned."""
        self.wait()
        require_healthy(engine, step)
        if join().is_main and (self._out / LOG).exists():
            files.sync(self._out / LOG)
        best_so_far = copy.copy(best_step)

        def commit(state: dict[str, Any]) -> None:
            spared = best.linked_step(self._out) if best_so_far.step is None else best_so_far.step
            keep = None if state["skips"] else self._cfg.keep  # a NaN casts doubt on this one
            store.commit(self._out, state, keep, spared)
            best_so_far.link(self._out)

        self._saving = contents.save(self._out, step, engine, state, commit, attached)
        self.saved_step, self._saved_at = step, time.monotonic()

    def wait(self) -> None:
        """Return once the last checkpoint is on the disk, or raise what has gone wrong with it."""
        saving, self._saving = self._saving, None
        if saving:
            saving.wait()


def require_healthy(engine: Engine, step: int) -> None:
    if engine.has_diverged():
        raise Failure(
            f"the weights have diverged by step {step}: the model's output is NaN, huge or constant. They "
            "are not saved, and earlier checkpoints stay. Try a lower --lr"
        )
