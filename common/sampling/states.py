"""What recurrent layers carry from one pass to the next: a scan's state, and a convolution's last inputs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from common.sampling.pages import Pool
from common.tree.recurrence import Convolution, Rows, Scan, last_tokens
from common.world import to_device

if TYPE_CHECKING:
    from common.tree.layout import Layout


class Recurrence:
    """For the parts of one pass. The model calls its kernels in a fixed order, and each has a tensor in the pool."""

    def __init__(self, parts: Sequence[Any], pool: Pool) -> None:
        self._pool, self._calls = pool, 0
        self._sizes = [len(part.ids) for part in parts]
        self._parts: list[tuple[Layout | None, Tensor, Tensor]] = []  # any tree, and the pages to read and to write
        for part in parts:
            if hasattr(part, "tree"):
                pages = to_device([prompt.state[0] for prompt in part.prompts], pool.device)
                self._parts.append((part.tree, pages, pages))
            else:
                before = [row.state_before(position) for row, position in zip(part.rows, part.depth)]
                after = [row.state[0] for row in part.rows]
                self._parts.append((None, to_device(before, pool.device), to_device(after, pool.device)))

    def _read(self, pages: Tensor) -> Tensor | None:
        """None before the first pass has written any."""
        return self._pool.tensors[self._calls][pages] if self._calls < len(self._pool.tensors) else None

    def _write(self, pages: Tensor, states: Tensor) -> None:
        kept = self._pool.tensor(self._calls, states, states.shape[1:])
        kept[pages] = states.to(kept.dtype)

    @torch.compiler.disable
    def convolve(self, convolution: Convolution, inputs: Tensor) -> Tensor:
        outputs, reach = [], convolution.reach
        for (tree, before, after), x in zip(self._parts, inputs.split(self._sizes, dim=1)):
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
        for (tree, before, after), *piece in zip(self._parts, *(x.split(self._sizes, dim=1) for x in inputs)):
            if tree and tree.attention:
                output, ends = tree.attention.recurrence.scan_with_states(scan, piece)
                state = torch.stack([ends[segment] for segment in _segments(tree)])
            else:
                output, state = _go_on(scan, [x[0].unflatten(0, (len(after), -1)) for x in piece], self._read(before))
            self._write(after, state)
            outputs.append(output.flatten(0, 1)[None])
        self._calls += 1
        return torch.cat(outputs, dim=1)


def _segments(tree: "Layout") -> np.ndarray:
    """The segment of the tree in which each prompt ends."""
    return np.unique([path[-1] for path in tree.paths], return_inverse=True)[1]


def _go_on(scan: Scan, rows: Sequence[Tensor], state: Tensor | None) -> tuple[Tensor, Tensor]:
    if state is None or (scan.forks and rows[0].shape[1] > 1):
        return scan.run(*rows, *scan.weights, state=state)
    outputs = []
    for token in zip(*(x.split(1, dim=1) for x in rows)):
        output, state = scan.step(*token, *scan.weights, state=state)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state
