"""A micro-batch: its examples' targets and values as tensors on the device."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from common.example import Example, branch
from common.tree.layout import Layout, as_rows, as_tree
from common.world import to_device


class Batch:
    """One forward pass. Per-target tensors run through the examples, their branches and their targets in order.

    A batch may have no examples, and only keep its rank in step. `like` then tells it what values there are.
    """

    def __init__(
        self, examples: Sequence[Example], indices: Sequence[int], device: torch.device, like: Sequence[Example] = ()
    ) -> None:
        self.examples = list(examples)
        self.indices = list(indices)  # where each example stands in the update's list
        self.branches = [b for example in examples for b in example.branches]
        targets = [b.ids[1:][b.is_target[1:]] for b in self.branches]
        lengths = np.array([len(t) for t in targets], np.int64)
        self.target_ids = np.concatenate([np.empty(0, np.int64), *targets])  # on the host
        self.targets = to_device(self.target_ids, device)
        self.lengths = to_device(lengths, device)  # [branches] how many targets each has
        self.owner = to_device(np.arange(len(lengths)).repeat(lengths), device)  # [targets] the branch of each
        self._device, self._samples = device, self.examples or like[:1]

    @cached_property
    def example_of(self) -> Tensor:
        """[targets] the example of each."""
        counts = np.array([example.n_targets for example in self.examples], np.int64)
        return to_device(np.arange(len(counts)).repeat(counts), self._device)

    def values(self, name: str) -> Tensor:
        """[examples, ...] what `Example.with_values` gave each."""
        return self._joined([_value(example.values, name)[None] for example in self._samples])

    def __getitem__(self, name: str) -> Tensor:
        """[targets, ...] what `with_target_values` gave each target, or `with_values` gave its example."""
        if not any(name in example.target_values for example in self._samples):
            return self.values(name)[self.example_of]
        return self._joined([_value(example.target_values, name) for example in self._samples])

    def _joined(self, arrays: Sequence[np.ndarray]) -> Tensor:
        joined = np.concatenate(arrays) if arrays else np.empty(0)
        dtype = {"b": torch.bool, "f": torch.float32}.get(joined.dtype.kind, torch.long)
        return to_device(joined if self.examples else joined[:0], self._device, dtype)

    def per_branch(self, values: Tensor) -> Tensor:
        """[targets, ...] -> [branches, ...], summed."""
        return values.new_zeros(len(self.branches), *values.shape[1:]).index_add(0, self.owner, values)

    def per_example(self, values: Tensor) -> Tensor:
        """[targets, ...] -> [examples, ...], summed."""
        return values.new_zeros(len(self.examples), *values.shape[1:]).index_add(0, self.example_of, values)

    def layout(self, tree: bool, whole: bool = True) -> Layout:
        branches = self.branches or [branch([0, 0], first_target=2)]  # a model cannot run on no tokens
        return as_tree(branches, whole) if tree else as_rows(branches)


def _value(values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name not in values:
        raise KeyError(f"an example has no value {name!r}; it has {list(values) or 'none'}")
    return np.asarray(values[name])
