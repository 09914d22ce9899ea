"""Which rows an update sees, and at what learning rate. Both follow from the seed and the step alone."""

import math
from collections.abc import Sequence

import numpy as np

from common.flags import PlanFlags
from onepan.errors import require


def due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0


class Plan:
    """The updates of a run over sources of `sizes` rows, numbered as if the sources were joined end to end.

    An epoch is as many rows as there are. With `weights`, each source gives its share of them, going on where it
    stopped in the epoch before. An epoch's last update may be short; with `fill` it borrows from the next epoch
    instead. With `reuse`, that many updates in a row get the same rows.
    """

    def __init__(
        self,
        cfg: PlanFlags,
        ranks: int,
        sizes: Sequence[int],
        weights: Sequence[float] = (),
        fill: bool = False,
        reuse: int = 1,
    ) -> None:
        self.cfg, self.sizes, self.fill, self.reuse = cfg, list(sizes), fill, reuse
        self._weights = weights
        self.batch = cfg.global_batch or cfg.batch_size * cfg.grad_accum * ranks
        self.quotas = self.sizes
        require(sum(sizes) > 0, "--data has nothing to train on")
        if weights:
            require(len(weights) == len(sizes), f"--weights has {len(weights)} numbers for {len(sizes)} --data sources")
            require(all(0 < weight < math.inf for weight in weights), "--weights must be above 0")
            require(all(sizes), "--weights: one --data source has nothing to train on")
            self.quotas = [max(1, round(sum(sizes) * weight / sum(weights))) for weight in weights]
        self.epoch_rows = sum(self.quotas)
        per_epoch = self.epoch_rows / self.batch if fill else math.ceil(self.epoch_rows / self.batch)
        by_epochs = max(1, math.ceil(round((cfg.epochs or 1) * per_epoch, 9))) * reuse
        self.steps = (
            cfg.max_steps if cfg.max_steps and cfg.epochs is None else min(by_epochs, cfg.max_steps or by_epochs)
        )
        self._last_order = (-1, np.empty(0, np.int64))

    def on(self, ranks: int) -> "Plan":
        """Make the plan that the same flags give on another number of ranks."""
        return Plan(self.cfg, ranks, self.sizes, self._weights, self.fill, self.reuse)

    @property
    def rows_seen(self) -> int:
        """The number of rows that all updates together see."""
        if self.fill:
            return self.steps * self.batch
        epochs, rest = divmod(-(-self.steps // self.reuse), math.ceil(self.epoch_rows / self.batch))
        return (epochs * self.epoch_rows + rest * self.batch) * self.reuse

    def rows(self, step: int) -> list[int]:
        """Return the rows of update `step`, counted from 1."""
        draw = (step - 1) // self.reuse
        if self.fill:
            positions = (divmod(n, self.epoch_rows) for n in range(draw * self.batch, (draw + 1) * self.batch))
            return [int(self._order(epoch)[index]) for epoch, index in positions]
        epoch, index = divmod(draw, math.ceil(self.epoch_rows / self.batch))
        return self._order(epoch)[index * self.batch : (index + 1) * self.batch].tolist()

    def _order(self, epoch: int) -> np.ndarray:
        if self._last_order[0] != epoch:
            parts = []
            for source, (size, quota) in enumerate(zip(self.sizes, self.quotas)):
                if quota:
                    first, skip = divmod(epoch * quota, size)
                    passes = range(first, first + math.ceil((skip + quota) / size))
                    stream = np.concatenate([self._random(source + 1, n).permutation(size) for n in passes])
                    parts.append(stream[skip : skip + quota] + sum(self.sizes[:source]))
            self._last_order = epoch, self._random(0, epoch).permutation(np.concatenate(parts))
        return self._last_order[1]

    def _random(self, *key: int) -> np.random.RandomState:
        # numpy promises that RandomState's stream never changes, so an upgrade cannot reorder a resumed run.
        return np.random.RandomState([self.cfg.seed % 2**32, *key])

    def lr(self, step: int) -> float:
        """Compute the learning rate. No update is wasted: the first is above the start, the last above the floor."""
        cfg = self.cfg
        warmup = math.ceil(round(cfg.warmup_ratio * self.steps, 9))
        if step <= warmup:
            return cfg.lr_start + (cfg.lr - cfg.lr_start) * step / warmup
        if cfg.schedule == "constant":
            return cfg.lr
        flat = max(warmup, self.steps - round(cfg.decay_ratio * self.steps)) if cfg.schedule == "wsd" else warmup
        gone = max(0, step - 1 - flat) / max(1, self.steps - flat)
        left = (1 + math.cos(math.pi * gone)) / 2 if cfg.schedule == "cosine" else 1 - gone
        return cfg.lr_floor + (cfg.lr - cfg.lr_floor) * left
