"""Short convolutions and recurrent scans over a prefix tree, through kernels that know only rows.

A convolution gets each segment with the few tokens before it. A scan runs over a shared stretch once, and every
branch goes on from the state at its end.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device

SHORTEST = 32  # tokens. A shorter shared stretch is cheaper to scan again in each branch than to fork after.
PADDING = -1  # as an index: a token of zeros

Segments = Sequence[tuple[np.ndarray, int]]  # for each branch in order, its tokens' indices and how many are new


class Convolution(NamedTuple):
    """A causal depthwise convolution. Inputs and outputs are [rows, tokens, channels]."""

    run: Callable[..., Tensor]  # (input, *weights)
    weights: Sequence[Tensor]  # each [channels, ...]
    reach: int  # how many earlier tokens it sees


class Scan(NamedTuple):
    """A recurrent scan over [rows, tokens, heads, ...]. A token whose inputs are zeros leaves the state unchanged."""

    run: Callable[..., tuple[Tensor, Tensor]]  # (*inputs, *weights, state=) -> outputs, and the last state
    step: Callable[..., tuple[Tensor, Tensor]]  # the same for one token, without gradient
    weights: Sequence[Tensor] = ()  # each [heads, ...]
    forks: bool = True  # whether `run` can start from a state. If not, each branch is scanned from its first token.


class Recurrence(Protocol):
    """A replacement for a recurrent layer's kernels."""

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor: ...

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor: ...


class Stretch(NamedTuple):
    """Tokens that are scanned as one row, from the last state of their parent."""

    tokens: np.ndarray
    parent: int | None
    ancestors: int


def _stretches(segments: Segments, forks: bool) -> tuple[list[Stretch], list[int]]:
    """Cut the tree at its forks. Return the stretches, and the one in which each segment ends."""
    shared = [len(path) - new for path, new in segments]
    stretches: list[Stretch] = []
    ends_in = [0] * len(segments)
    waiting: list[tuple[int, int, int, int | None]] = [(0, len(segments), 0, None)]
    while waiting:
        low, high, start, parent = waiting.pop()  # segments that are scanned alike up to depth `start`
        path, is_alone = segments[low][0], high - low == 1
        end = len(path) if is_alone else min(shared[low + 1 : high])
        if end > start and (is_alone or (forks and end - start >= SHORTEST)):
            ancestors = 0 if parent is None else stretches[parent].ancestors + 1
            stretches.append(Stretch(path[start:end], parent, ancestors))
            start, parent = end, len(stretches) - 1
        if is_alone:
            assert parent is not None
            ends_in[low] = parent
        else:
            edges = [low, *(n for n in range(low + 1, high) if shared[n] == end), high]
            waiting += [(first, last, start, parent) for first, last in pairwise(edges)]
    return stretches, ends_in


def _calls(stretches: Sequence[Stretch]) -> list[list[int]]:
    """Group stretches of similar length into kernel calls, each after those of their parents."""
    calls: list[list[int]] = []
    for n in sorted(range(len(stretches)), key=lambda n: (stretches[n].ancestors, -len(stretches[n].tokens))):
        stretch, longest = stretches[n], stretches[calls[-1][0]] if calls else None
        padding = len(longest.tokens) - len(stretch.tokens) if longest else 0
        if longest and longest.ancestors == stretch.ancestors and padding <= max(SHORTEST, len(stretch.tokens) // 3):
            calls[-1].append(n)
        else:
            calls.append([n])
    return calls


def last_tokens(path: np.ndarray, count: int) -> np.ndarray:
    """Return the path's last `count` tokens, padded on the left if there are too few."""
    return np.concatenate([np.full(count, PADDING), path])[len(path) :]


class Rows:
    """A mapping of a tree's tokens to rows, in which some appear twice, and of the rows' results back to the tree."""

    def __init__(self, groups: Sequence[np.ndarray], results: np.ndarray, device: torch.device) -> None:
        """Take token indices in `groups`, each [rows, length], and each token's place among them all in `results`."""
        self._shapes = [group.shape for group in groups]
        indices = np.concatenate([group.ravel() for group in groups])
        self._indices = to_device(np.where(indices == PADDING, len(results), indices), device)
        self._results = to_device(results, device)

    def spread(self, x: Tensor) -> list[Tensor]:
        padded = torch.cat([x[0], x.new_zeros(1, *x.shape[2:])])
        parts = padded.index_select(0, self._indices).split([rows * length for rows, length in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes)]

    def gather(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([output.flatten(0, 1) for output in outputs]).index_select(0, self._results)[None]


class ScanOrder:
    """The kernel calls that scan one tree."""

    def __init__(self, segments: Segments, forks: bool, device: torch.device) -> None:
        self.stretches, self.ends_in = _stretches(segments, forks)
        self.calls = _calls(self.stretches)
        groups, results, offset = [], np.zeros(sum(new for _, new in segments), np.int64), 0
        for call in self.calls:
            group = np.full((len(call), len(self.stretches[call[0]].tokens)), PADDING)
            for row, n in zip(group, call):
                tokens = self.stretches[n].tokens
                row[: len(tokens)] = tokens
                results[tokens] = offset + np.arange(len(tokens))
                offset += len(row)
            groups.append(group)
        self.rows = Rows(groups, results, device)


class TreeRecurrence:
    """Convolutions and scans whose inputs and outputs are one row that holds the tree."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._by_reach: dict[int, Rows] = {}
        self._orders: dict[bool, ScanOrder] = {}

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor:
        reach = convolution.reach
        if reach not in self._by_reach:
            row = np.concatenate([last_tokens(path, reach + new) for path, new in self._segments])
            is_new = np.concatenate([np.arange(reach + new) >= reach for _, new in self._segments])
            self._by_reach[reach] = Rows([row[None]], np.flatnonzero(is_new), x.device)
        rows = self._by_reach[reach]
        return rows.gather([convolution.run(rows.spread(x)[0], *convolution.weights)])

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        return self.scan_with_states(scan, inputs)[0]

    def scan_with_states(self, scan: Scan, inputs: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Scan the tree, and return the outputs and the state at the end of each segment."""
        if scan.forks not in self._orders:
            self._orders[scan.forks] = ScanOrder(self._segments, scan.forks, inputs[0].device)
        order = self._orders[scan.forks]
        outputs = []
        states: dict[int | None, Tensor] = {}
        for call, *rows in zip(order.calls, *map(order.rows.spread, inputs)):
            parents = [order.stretches[n].parent for n in call]
            first = None if parents[0] is None else torch.stack([states[parent] for parent in parents])
            output, last = scan.run(*rows, *scan.weights, state=first)
            outputs.append(output)
            states.update(zip(call, last.unbind()))
        return order.rows.gather(outputs), [states[n] for n in order.ends_in]
