"""The KV cache for a loop of one's own: prompts go in, and then one token a row, and `forward`'s output comes out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from common.sampling.cache import PagedCache
from common.tree.layout import Layout


class TreeDecoder:
    def __init__(self, forward: Callable[[Layout], Tensor], device: torch.device) -> None:
        self._cache: Any = PagedCache(forward, device)
        self._rows: list[Any] = []

    def prefill(self, prompts: Sequence[Sequence[int]]) -> Tensor:
        self._rows = [self._cache.add(prompt) for prompt in prompts]
        return self._cache.advance(self._rows)

    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        """`keep[n]` is the row that becomes row n, and `tokens[n]` what it has drawn."""
        for n in set(range(len(self._rows))).difference(keep):
            self._cache.drop(self._rows[n])
        self._rows = [self._rows[n] for n in keep]
        for row, token in zip(self._rows, tokens):
            self._cache.append(row, token)
        return self._cache.advance(self._rows)

    @staticmethod
    def survivors(going: Sequence[bool]) -> list[int]:
        """The rows that go on. Those from the end fill the gaps."""
        movers = (n for n in reversed(range(len(going))) if going[n])
        return [n if going[n] else next(movers) for n in range(sum(going))]
