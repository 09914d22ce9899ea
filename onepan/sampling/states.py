"""Recurrent layers in the sampler: each prompt and each row keeps its state in one page of a pool."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onepan.sampling.pages import Pool
from onepan.tree.layout import Layout
from onepan.tree.recurrence import Convolution, Rows, Scan, last_tokens


class States(NamedTuple):
    """One part of a pass: new prompts as a tree, or rows of equal length that go on from their states."""

    tokens: int
    before: Tensor  # the page that each row reads
    after: Tensor  # the page that each row or prompt writes
    tree: Layout | None = None


class Recurrence:
    """The recurrent kernels of one pass. The model calls them in a fixed order, and each has a tensor in the pool."""

    def __init__(self, parts: Sequence[States], pool: Pool) -> None:
        self._parts, self._pool, self._calls = parts, pool, 0
        self._sizes = [part.tokens for part in parts]

    def _read(self, pages: Tensor) -> Tensor | None:
        """Read these pages' states for the current kernel call, or return None if no pass has written any yet."""
        return self._pool.tensors[self._calls][pages] if self._calls < len(self._pool.tensors) else None

    def _write(self, pages: Tensor, states: Tensor) -> None:
        kept = self._pool.tensor(self._calls, states, states.shape[1:])
        kept[pages] = states.to(kept.dtype)

    @torch.compiler.disable
    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        outputs, reach = [], convolution.reach
        for (_, before, after, tree), x in zip(self._parts, inputs.split(self._sizes, dim=1)):
            if tree and tree.attention:
                last = np.stack([last_tokens(path, reach) for path in tree.paths])
                self._write(after, Rows([last], np.arange(x.shape[1]), x.device).spread(x)[0])
                outputs.append(tree.attention.recurrence.convolve(convolution, x))
                continue
            rows, earlier = x[0].unflatten(0, (len(after), -1)), self._read(before)
            window = torch.cat([x.new_zeros(len(rows), reach, x.shape[2]) if earlier is None else earlier, rows], dim=1)
            self._write(after, window[:, -reach:])
            outputs.append(convolution.run(window, *convolution.weights)[:, reach:].flatten(0, 1)[None])
        self._calls += 1
        return torch.cat(outputs, dim=1)

    @torch.compiler.disable
    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        outputs = []
        splits = (x.split(self._sizes, dim=1) for x in inputs)
        for (_, before, after, tree), *part_inputs in zip(self._parts, *splits):
            if tree and tree.attention:
                output, ends = tree.attention.recurrence.scan_with_states(scan, part_inputs)
                state = torch.stack([ends[segment] for segment in _segments(tree)])
            else:
                output, state = _go_on(
                    scan, [x[0].unflatten(0, (len(after), -1)) for x in part_inputs], self._read(before)
                )
            self._write(after, state)
            outputs.append(output.flatten(0, 1)[None])
        self._calls += 1
        return torch.cat(outputs, dim=1)


def _segments(tree: Layout) -> np.ndarray:
    """Find the segment of the tree in which each prompt ends."""
    return np.unique([path[-1] for path in tree.paths], return_inverse=True)[1]


def _go_on(scan: Scan, rows: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    if state is None or (scan.forks and rows[0].shape[1] > 1):
        return scan.run(*rows, *scan.weights, state=state)
    outputs = []
    for token in zip(*(x.split(1, dim=1) for x in rows)):
        output, state = scan.step(*token, *scan.weights, state=state)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state
