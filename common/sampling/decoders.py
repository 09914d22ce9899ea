"""The KV caches behind the sampler. Both decoders turn prompts, and then one token a row, into next-token logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from common.example import branch
from common.tree.attention import Rules, attend
from common.tree.layout import Layout, as_rows, as_tree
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
        self.caches: dict[Hashable, list[Tensor]] = {}  # per layer, keys and values: [rows, heads, columns, dim]

    def prefill(self, prompts: Sequence[Sequence[int]], room: int) -> Tensor:
        layout = as_tree([branch(prompt, len(prompt)) for prompt in prompts])
        self.lengths = np.array([len(prompt) for prompt in prompts])
        self.end = int(self.lengths.max())
        padded = np.stack([np.pad(path, (self.end - len(path), 0)) for path in layout.paths])
        indices, tree_attention = to_device(padded, self.device), layout.attention
        assert tree_attention

        def remember(q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
            self.caches[rules.layer] = [
                x.new_empty(len(prompts), x.shape[1], self.end + room, x.shape[3]) for x in (k, v)
            ]
            for cache, x in zip(self.caches[rules.layer], (k, v)):
                cache[:, :, : self.end] = x[0][:, indices].transpose(0, 1)
            return tree_attention(q, k, v, rules)

        layout.attention = remember
        layout.sources, of_row = np.unique(padded[:, -1], return_inverse=True)
        return self.forward(layout)[to_device(of_row, self.device)]

    def step(self, keep: list[int], tokens: list[int]) -> Tensor:
        moves = [(new, old) for new, old in enumerate(keep) if new != old]
        if moves:
            new, old = to_device(moves, self.device).T
            for cache in (cache for pair in self.caches.values() for cache in pair):
                cache[new, :, : self.end] = cache[old, :, : self.end]
        positions = self.lengths[keep]
        self.lengths, self.end = positions + 1, self.end + 1
        self._masks: dict[int | None, tuple[int, Tensor]] = {}
        layout = Layout(np.array(tokens)[:, None], positions[:, None], self._attend, [], np.arange(len(tokens)))
        return self.forward(layout)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        if rules.window not in self._masks:
            firsts = self.end - np.minimum(self.lengths, rules.window or self.end)
            visible = np.arange(firsts.min(), self.end) >= firsts[:, None]
            self._masks[rules.window] = int(firsts.min()), to_device(visible[:, None, None], self.device)
        start, mask = self._masks[rules.window]
        keys, values = (cache[: len(q), :, start : self.end] for cache in self.caches[rules.layer])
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
