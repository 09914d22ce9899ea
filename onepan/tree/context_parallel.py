"""Context parallelism: a group of ranks runs one tree together, each on an equal run of its tokens.

Around attention and the recurrent kernels they exchange tokens for heads (DeepSpeed-Ulysses, arXiv 2309.14509), so
each sees the whole tree, for some of the heads. Every example still belongs to one rank, which gets its last hidden
states and computes its loss. A recipe therefore sees no difference.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from onepan.group import Group, to_device
from onepan.tree.batch import pack
from onepan.tree.example import Example, branch
from onepan.tree.layout import Attention, Layout, as_tree
from onepan.tree.sdpa import Rules


def partition(examples: Sequence[Example], world: Group, size: int, micro_tokens: int) -> list[list[int]]:
    """List this rank's examples in each micro-batch of its group, whose ranks get about equally many targets."""
    mine = []
    for together in pack(examples, world.size // size, micro_tokens * size)[world.rank // size]:
        shares: list[list[int]] = [[] for _ in range(size)]
        targets = np.zeros(size)
        for index in sorted(together, key=lambda n: -examples[n].n_targets):
            shares[targets.argmin()].append(index)
            targets[targets.argmin()] += examples[index].n_targets
        mine.append(sorted(shares[world.rank % size]))
    return mine


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all. `sent` and `received` count the rows that go to each rank and come from it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
        ctx.back = received, sent, group
        output = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(output, x.contiguous(), received, sent, group.process_group)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(upstream, *ctx.back), None, None, None


@dataclass(frozen=True)
class UlyssesExchange:
    """Attention and the recurrent kernels for one rank's tokens, computed over the `whole` tree.

    It exchanges [1, this rank's tokens and a spare, heads, ...] with [1, all tokens, this rank's heads, ...].
    """

    whole: Attention
    group: Group
    depth: np.ndarray

    def _heads_of_ranks(self, count: int, heads: int) -> np.ndarray:
        """List each rank's heads, [ranks, heads each], of a tensor with `count` heads that `heads` share as in GQA."""
        each, sharing = -(-heads // self.group.size), heads // count
        numbers = np.arange(self.group.size * each).reshape(-1, each).clip(max=heads - 1)
        return numbers[:, :: math.gcd(each, sharing)] // sharing

    def _exchange(self, x: Tensor) -> Tensor:
        ones = [1] * self.group.size
        return _AllToAll.apply(x, ones, ones, self.group)

    def _own(self, weight: Tensor, heads: int) -> Tensor:
        """Select this rank's heads of a [heads, ...] tensor."""
        own = self._heads_of_ranks(len(weight), heads)[self.group.rank]
        return weight.index_select(0, to_device(own, weight.device))

    def _for_heads(self, x: Tensor, heads: int) -> Tensor:
        of_ranks = self._heads_of_ranks(x.shape[2], heads)
        chosen = x[0, :-1].index_select(1, to_device(of_ranks.ravel(), x.device))
        by_rank = chosen.unflatten(1, of_ranks.shape).transpose(0, 1)
        return self._exchange(by_rank).flatten(0, 1)[None, : len(self.whole.depth)]

    def _for_tokens(self, x: Tensor, heads: int) -> Tensor:
        padding = x.new_zeros(-len(self.whole.depth) % self.group.size, *x.shape[2:])
        by_rank = torch.cat([x[0], padding]).unflatten(0, (self.group.size, -1))
        own = self._exchange(by_rank).transpose(0, 1).flatten(1, 2)[:, :heads]
        return torch.cat([own, own.new_zeros(1, *own.shape[1:])])[None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rules: Rules) -> Tensor:
        heads = q.shape[1]
        q, k, v = (self._for_heads(x.transpose(1, 2), heads).transpose(1, 2) for x in (q, k, v))
        if rules.sinks is not None:
            rules = replace(rules, sinks=self._own(rules.sinks, heads))
        return self._for_tokens(self.whole(q, k, v, rules), heads)

    @property
    def recurrence(self) -> Self:
        return self

    def convolve(self, convolution: Any, x: Tensor) -> Tensor:
        heads = x.shape[2]
        convolution = convolution._replace(weights=[self._own(weight, heads) for weight in convolution.weights])
        return self._for_tokens(self.whole.recurrence.convolve(convolution, self._for_heads(x, heads)), heads)

    def scan(self, scan: Any, inputs: Sequence[Tensor]) -> Tensor:
        heads = max(x.shape[2] for x in inputs)
        scan = scan._replace(weights=[self._own(weight, heads) for weight in scan.weights])
        return self._for_tokens(self.whole.recurrence.scan(scan, [self._for_heads(x, heads) for x in inputs]), heads)


class SharedTree:
    """The layouts of a group's ranks as one tree, which they build together. `part` is this rank's model input."""

    def __init__(self, layout: Layout, group: Group) -> None:
        self.group, size = group, group.size
        rows_of_ranks = self.group.gather([layout.ids[0, path] for path in layout.paths])
        whole = as_tree([branch(row) for rows in rows_of_ranks for row in rows])
        assert whole.attention
        each = -(-whole.ids.size // size)
        first = self.group.rank * each
        ids, depth = (np.pad(x, (0, size))[first : first + each] for x in (whole.ids[0], whole.depths))
        # Some kinds of RoPE rescale by the furthest position, so each rank has a spare token there.
        ids, depth = np.append(ids, 0), np.append(depth, whole.depths.max())
        self.part = Layout(ids[None], depth[None], UlyssesExchange(whole.attention, group, depth), [], np.empty(0, int))
        # Both trees are sorted alike, so a rank's own tokens lie in the whole one in the order of its layout.
        paths = iter(whole.paths)
        wanted = [np.unique(np.concatenate([next(paths) for _ in rows])) for rows in rows_of_ranks]
        self._sent = [tokens[tokens // each == self.group.rank] - first for tokens in wanted]
        self._received = np.bincount(wanted[self.group.rank] // each, minlength=size).tolist()

    def to_owners(self, results: Sequence[Tensor]) -> list[Tensor]:
        """Exchange results, [..., width] for the tokens of `part`, for [tokens, width] for this rank's own layout.

        They travel as one tensor, so that the backward pass is the same on all ranks, whichever of them each has used.
        """
        joined = torch.cat([x.flatten(0, -2) for x in results], dim=1)
        outgoing = joined.index_select(0, to_device(np.concatenate(self._sent), joined.device))
        arrived = _AllToAll.apply(outgoing, list(map(len, self._sent)), self._received, self.group)
        return [part.to(x.dtype) for part, x in zip(arrived.split([x.shape[-1] for x in results], dim=1), results)]
