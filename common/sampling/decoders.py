"""The KV caches behind the sampler. Both decoders turn prompts, and then one token a row, into next-token logits."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from common.example import branch
from common.tree.layout import Layout, as_rows, as_tree
from common.tree.sdpa import Rules, attend
from common.world import to_device


class Decoder(ABC):
    @abstractmethod
    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        """`room` is the most steps that will follow."""

    @abstractmethod
    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        """`keep[n]` is the row that becomes row n, and `tokens[n]` what it has drawn."""

    @staticmethod
    def survivors(going: Sequence[bool]) -> list[int]:
        """The rows that go on. Those from the end fill the gaps, so that only their caches have to move."""
        movers = (n for n in reversed(range(len(going))) if going[n])
        return [n if going[n] else next(movers) for n in range(sum(going))]


class TreeDecoder(Decoder):
    """Prefills all prompts as one tree, and then stands in for attention with a cache of its own.

    Rows end in the same column, so a step writes one column and nothing is ever concatenated.
    """

    def __init__(self, forward: Callable[[Layout], Tensor], device: torch.device) -> None:
        self.forward, self.device = forward, device
        # Keys and values, [rows, heads, columns, dim], for each call of attention in turn. A layer may make several.
        self.caches: deque[list[Tensor]] = deque()
        self.states: list[Tensor] = []  # of recurrent layers, each [rows, ...]
        self._prompts: Layout | None = None  # during the prefill

    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        self._prompts = as_tree([branch(prompt, len(prompt)) for prompt in prompts])
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self.depth = self._prompts.depths
        self.end, self._room = int(self.lengths.max()), room
        padded = np.stack([np.pad(path, (self.end - len(path), 0)) for path in self._prompts.paths])
        self._indices = to_device(padded, self.device)
        sources, of_row = np.unique(padded[:, -1], return_inverse=True)
        return self.forward(replace(self._prompts, attention=self, sources=sources))[to_device(of_row, self.device)]

    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        moves = [(new, old) for new, old in enumerate(keep) if new != old]
        if moves:
            new, old = to_device(moves, self.device).T
            for cache in (cache for pair in self.caches for cache in pair):
                cache[new, :, : self.end] = cache[old, :, : self.end]
            for state in self.states:
                state[new] = state[old]
        self.depth = self.lengths[keep]
        self.lengths, self.end, self._prompts = self.depth + 1, self.end + 1, None
        self._masks: dict[Hashable, tuple[int, Tensor]] = {}
        return self.forward(Layout(np.array(tokens)[:, None], self.depth[:, None], self, [], np.arange(len(tokens))))

    @property
    def recurrence(self) -> Any:
        from common.sampling.states import Prefill, Step

        if self._prompts and self._prompts.attention:
            return Prefill(self._prompts.attention.recurrence, self._prompts.paths, self.states)
        return Step(self.states)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        if not (self._prompts and self._prompts.attention):
            return self._attend(q, k, v, rules)
        pair = [x.new_empty(len(self.lengths), x.shape[1], self.end + self._room, x.shape[3]) for x in (k, v)]
        self.caches.append(pair)
        for cache, x in zip(pair, (k, v)):
            cache[:, :, : self.end] = x[0][:, self._indices].transpose(0, 1)
        return self._prompts.attention(q, k, v, rules)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        if rules.sight not in self._masks:
            firsts = self.end - self.lengths + np.maximum(0, rules.first_seen(self.lengths - 1))
            visible = np.arange(firsts.min(), self.end) >= firsts[:, None]
            self._masks[rules.sight] = int(firsts.min()), to_device(visible[:, None, None], self.device)
        start, mask = self._masks[rules.sight]
        keys, values = (cache[: len(q), :, start : self.end] for cache in self.caches[0])
        self.caches.rotate(-1)
        keys[:, :, -1:], values[:, :, -1:] = k, v
        # Query heads that share a key head pose as that head's several queries, so the cache is read once.
        output = attend(q.reshape(len(q), k.shape[1], -1, q.shape[3]), keys, values, mask, rules)
        return output.reshape(len(q), 1, q.shape[1], -1)


class StockDecoder(Decoder):
    """For a model that cannot run as a tree: one prompt at a time, since it may not bear padding, on its own cache."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self.forward, self.device = forward, device
        self.cache: dict[str, Cache] = {}  # under the name that the model gives it
        self.rows: np.ndarray = np.empty((0, 0), np.int64)

    def _run(self, rows: np.ndarray) -> Tensor:
        layout = as_rows([branch(row, len(row)) for row in rows])
        layout.sources = np.array([path[-1] for path in layout.paths])
        logits, output = self.forward(layout, use_cache=True, **self.cache)
        self.cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return logits

    def _select(self, rows: list[int]) -> None:
        self.rows = self.rows[rows]
        for cache in self.cache.values():
            cache.reorder_cache(to_device(rows, self.device))

    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        self.rows = np.array(prompts[:1])
        logits = self._run(self.rows)
        self._select([0] * len(prompts))
        return logits.expand(len(prompts), -1)

    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        if len(keep) < len(self.rows):
            self._select(keep)
        self.rows = np.column_stack([self.rows, tokens])
        return self._run(self.rows[:, -1:] if self.cache else self.rows)
