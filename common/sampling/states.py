"""What recurrent layers carry from one sampled token to the next: a scan's state, and a convolution's last inputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from common.tree.recurrence import Convolution, Rows, Scan, TreeRecurrence, last_tokens


class Prefill:
    """Runs the prompts' tree, and adds to `states` a [rows, ...] tensor for each kernel call."""

    def __init__(self, tree: TreeRecurrence, paths: Sequence[np.ndarray], states: list[Tensor]) -> None:
        self.tree, self.paths, self.states = tree, paths, states

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor:
        last = np.stack([last_tokens(path, convolution.reach) for path in self.paths])
        self.states += Rows([last], np.arange(x.shape[1]), x.device).spread(x)
        return self.tree.convolve(convolution, x)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        output, states = self.tree.scan_with_states(scan, inputs)
        _, segments = np.unique([path[-1] for path in self.paths], return_inverse=True)
        self.states.append(torch.stack([states[segment] for segment in segments]))
        return output


class Step:
    """One token a row. The model calls its kernels in the same order as in the prefill, and each takes its turn."""

    def __init__(self, states: list[Tensor]) -> None:
        self.states = states

    def convolve(self, convolution: Convolution, x: Tensor) -> Tensor:
        window = torch.cat([self.states.pop(0)[: len(x)], x], dim=1)
        self.states.append(window[:, 1:])
        return convolution.run(window, *convolution.weights)[:, -1:]

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        output, state = scan.step(*inputs, *scan.weights, state=self.states.pop(0)[: len(inputs[0])])
        self.states.append(state)
        return output
