"""Micro-batches: packing an update's examples into them, and their targets and values as tensors on the device."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onepan.group import to_device
from onepan.tree.example import Example, branch
from onepan.tree.layout import Layout, as_rows, as_tree, shared_length, sort_key

_NO_TARGETS = [branch([0, 0], first_target=2)]  # for a batch without examples, since a model needs tokens


class Batch:
    """One forward pass. Per-target tensors run through the examples, their branches and their targets in order.

    An empty batch only keeps its rank in step. It takes its values' shapes from `like`, the whole update's examples.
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
        self.update_size = len(like or examples)  # the examples of all micro-batches and ranks
        self._device, self._samples = device, self.examples or like[:1]

    @staticmethod
    def of(examples: Sequence[Example], device: torch.device | str = "cpu") -> "Batch":
        """Make one batch of all these examples."""
        return Batch(examples, range(len(examples)), torch.device(device))

    @cached_property
    def example_of(self) -> Tensor:
        """The index of each target's example, [targets]."""
        counts = np.array([example.n_targets for example in self.examples], np.int64)
        return to_device(np.arange(len(counts)).repeat(counts), self._device)

    def values(self, name: str) -> Tensor:
        """Stack the value that `Example.with_values` gave each example, as [examples, ...]."""
        return self._joined([_value(example.values, name)[None] for example in self._samples])

    def __getitem__(self, name: str) -> Tensor:
        """Return, as [targets, ...], what `with_target_values` gave each target or `with_values` gave its example."""
        if not any(name in example.target_values for example in self._samples):
            return self.values(name)[self.example_of]
        return self._joined([_value(example.target_values, name) for example in self._samples])

    def _joined(self, arrays: Sequence[np.ndarray]) -> Tensor:
        joined = np.concatenate(arrays) if arrays else np.empty(0)
        dtype = {"b": torch.bool, "f": torch.float32}.get(joined.dtype.kind, torch.long)
        return to_device(joined if self.examples else joined[:0], self._device, dtype)

    def per_branch(self, values: Tensor) -> Tensor:
        """Sum over each branch's targets: [targets, ...] -> [branches, ...]."""
        return values.new_zeros(len(self.branches), *values.shape[1:]).index_add(0, self.owner, values)

    def per_example(self, values: Tensor) -> Tensor:
        """Sum over each example's targets: [targets, ...] -> [examples, ...]."""
        return values.new_zeros(len(self.examples), *values.shape[1:]).index_add(0, self.example_of, values)

    def layout(self, tree: bool, whole: bool = True, shared: bool = True) -> Layout:
        branches = self.branches or _NO_TARGETS
        return as_tree(branches, whole, shared) if tree else as_rows(branches)

    def padded(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return `ids`, `is_token` and `is_target`, each [branches, length] and padded on the right.

        A batch without examples has one row, with no target.
        """
        layout = self.layout(tree=False)
        is_token, is_target = np.zeros((2, layout.ids.size), bool)
        is_token[np.concatenate(layout.paths)] = True
        is_target[layout.sources + 1] = True
        ids, is_token, is_target = (x.reshape(layout.ids.shape) for x in (layout.ids, is_token, is_target))
        return to_device(ids, self._device), to_device(is_token, self._device), to_device(is_target, self._device)


def _value(values: Mapping[str, np.ndarray], name: str) -> np.ndarray:
    if name not in values:
        raise KeyError(f"an example has no value {name!r}; it has {list(values) or 'none'}")
    return np.asarray(values[name])


def _tree_size(example: Example) -> int:
    rows = sorted((b.ids for b in example.branches), key=sort_key)
    return example.n_tokens - sum(map(shared_length, rows, rows[1:]))


def pack(examples: Sequence[Example], ranks: int, micro_tokens: int, tree: bool = True) -> list[list[list[int]]]:
    """Partition examples into `[rank][micro-batch]` lists of indices. All ranks get equally many; some may be empty.

    Sorting puts examples with a common prefix side by side. That order is cut into the fewest rounds that fit
    `micro_tokens`, and then as evenly as it can be, so that one prompt with many samples still uses every rank.
    """
    if tree:
        order = sorted(range(len(examples)), key=lambda i: sort_key(examples[i].branches[0].ids))
        firsts = [examples[i].branches[0].ids for i in order]
        alone = [_tree_size(examples[i]) for i in order]
        saved = [0, *map(shared_length, firsts, firsts[1:])]
    else:
        widths = [max(len(b.ids) for b in example.branches) for example in examples]
        order = sorted(range(len(examples)), key=lambda i: -widths[i])
        alone = [widths[i] * len(examples[i].branches) for i in order]

    def cut(limit: int) -> list[tuple[int, list[int]]]:
        sizes: list[int] = []
        packs: list[list[int]] = []
        for position, index in enumerate(order):
            longest = packs[-1][0] if packs else index
            more = alone[position] - saved[position] if tree else widths[longest] * len(examples[index].branches)
            if packs and sizes[-1] + more <= limit:
                sizes[-1] += more
                packs[-1].append(index)
            else:
                sizes.append(alone[position])
                packs.append([index])
        return list(zip(sizes, packs))

    rounds = max(1, -(-len(cut(micro_tokens)) // ranks))
    lowest = bisect_left(range(micro_tokens), True, key=lambda limit: len(cut(limit)) <= rounds * ranks)
    # Sharded ranks wait for each other in every round, so a round gets micro-batches of similar size.
    packs = [sorted(indices) for _, indices in sorted(cut(lowest), reverse=True)]
    packs += [[] for _ in range(rounds * ranks - len(packs))]
    return [[packs[n * ranks + (~rank % ranks if n % 2 else rank)] for n in range(rounds)] for rank in range(ranks)]
