"""The model's own cache, for one that cannot run as a tree. It may not bear padding, so a batch has one prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from common.example import branch
from common.tree.layout import as_rows
from common.world import to_device


@dataclass(eq=False)
class StockRow:
    ids: list[int]


class StockCache:
    """It has the methods of a PagedCache, but no budget, and rows can only join a batch before its first pass."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._rows: list[StockRow] = []  # that are running
        self._cached: list[StockRow] = []  # in the cache's order
        self._cache: dict[str, Cache] = {}  # under the name that the model gives it

    def has_room(self, spare_rows: int = 0) -> bool:
        return True

    def takes(self, prompt: Sequence[int]) -> bool:
        return not self._rows or (not self._cached and self._rows[0].ids == list(prompt))

    def add(self, prompt: Sequence[int], drawn: Sequence[int] = ()) -> StockRow:
        self._rows.append(StockRow([*prompt, *drawn]))
        return self._rows[-1]

    def append(self, row: StockRow, token: int) -> None:
        row.ids.append(token)

    def drop(self, row: StockRow) -> None:
        self._rows.remove(row)
        if not self._rows:
            self._cached, self._cache = [], {}

    def to_compute(self, row: StockRow) -> int:
        return 0

    def _run(self, ids: Sequence[Sequence[int]]) -> Tensor:
        layout = as_rows([branch(row, len(row)) for row in ids])
        layout.sources = np.array([path[-1] for path in layout.paths])
        logits, output = self._forward(layout, use_cache=True, **self._cache)
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return logits

    def _select(self, order: list[int]) -> None:
        for cache in self._cache.values():
            cache.reorder_cache(to_device(order, self._device))

    def advance(self, rows: Sequence[StockRow]) -> Tensor:
        before, self._cached = self._cached, list(rows)
        if not before:
            logits = self._run([rows[0].ids])
            self._select([0] * len(rows))
            return logits.expand(len(rows), -1)
        if before != self._cached:
            self._select([before.index(row) for row in rows])
        return self._run([row.ids[-1:] if self._cache else row.ids for row in rows])
