"""The output head, run in chunks so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# (fp32 logits [chunk, vocabulary], which targets the chunk holds) -> [chunk], or [chunk, 1 + aux].
# The first column carries the gradient. The others are for the log.
Score = Callable[[Tensor, slice], Tensor]

CPU_CHUNK, GPU_CHUNK = 2**24, 2**27  # logits at a time: 64 MB and 512 MB
MIN_ROWS = 128  # with fewer, reading the weights costs more than the product
CACHED_ROWS, CACHED_WEIGHTS = 4, 1024  # rows of logits, and of the weight, that stay in a CPU's cache
KEPT_CHUNKS = 2  # chunks that keep their logit gradients for the backward pass, which recomputes the later ones


class _LogProb(torch.autograd.Function):
    """Cross-entropy whose backward pass needs no second tensor of the logits' size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        ctx.logp, ctx.targets = logits.log_softmax(-1), targets[:, None]
        return ctx.logp.gather(-1, ctx.targets)[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        d_logits = ctx.logp.exp_().mul_(-upstream[:, None])
        del ctx.logp
        return d_logits.scatter_(-1, ctx.targets, d_logits.gather(-1, ctx.targets) + upstream[:, None]), None


def log_prob(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each target's log-probability: [targets, vocabulary], [targets] -> [targets]."""
    return _LogProb.apply(logits, targets)


@dataclass
class LogProbs:
    """The usual score. The head knows its gradient, and so makes fewer passes over the logits."""

    targets: Tensor

    def __call__(self, logits: Tensor, at: slice) -> Tensor:
        return log_prob(logits, self.targets[at])

    def with_minus_gradient(self, logits: Tensor, at: slice) -> tuple[Tensor, Tensor]:
        """Return the scores, and minus their gradients, which overwrite the logits."""
        at_targets = torch.arange(len(logits), device=logits.device), self.targets[at]
        values, rows = [], CACHED_ROWS if logits.is_cpu else len(logits)
        for some, targets in zip(logits.split(rows), self.targets[at, None].split(rows)):
            logp = some.log_softmax(-1, dtype=torch.float32)
            values.append(logp.gather(-1, targets))
            torch.exp(logp, out=some)
        scores = torch.cat(values)
        return scores, logits.index_put_(at_targets, scores[:, 0].expm1().to(logits.dtype))


def entropy(logits: Tensor) -> Tensor:
    logp = logits.log_softmax(-1).clamp(min=-1e4)  # a suppressed token must add 0, not 0 x infinity
    return -(logp.exp() * logp).sum(-1)


def columns(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values[:, None]


class _HasOwnParameters(Exception):
    """The score function uses trained tensors besides the logits."""


def _has_other_leaves(result: Tensor, logits: Tensor) -> bool:
    waiting, seen = [result.grad_fn], set()
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if getattr(node, "variable", logits) is not logits:
            return True
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
    return False


class _Pass:
    """One pass through the head. A chunk's `d_logits` is the gradient of each target's score by its own logits.

    With a `sign` of -1, it is minus that gradient.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score) -> None:
        self.hidden, self.score, self.sign = hidden, score, -1 if isinstance(score, LogProbs) else 1
        self.weight, self.bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        most = max(MIN_ROWS, (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK) // len(weight))
        count = max(1, -(-len(hidden) // most))
        self.chunks = [slice(len(hidden) * n // count, len(hidden) * (n + 1) // count) for n in range(count)]
        self.gradients: list[Any] = [None, None, None]  # of hidden, weight and bias, in fp32

    def scores(self, at: slice, with_gradient: bool = False) -> tuple[Tensor, Any]:
        logits = F.linear(self.hidden[at], self.weight, self.bias)
        if with_gradient and isinstance(self.score, LogProbs):
            return self.score.with_minus_gradient(logits, at)
        logits = logits.float().requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            values = columns(self.score(logits, at))
            total = values[:, 0].sum()
        if not with_gradient:
            return values, None
        if _has_other_leaves(total, logits):
            raise _HasOwnParameters
        return values.detach(), torch.autograd.grad(total, logits)[0].to(self.hidden.dtype)

    def checkpointed(self, at: slice) -> Tensor:
        """Score a chunk with plain autograd, which reaches every tensor that the score uses but runs it twice."""

        def scores(hidden: Tensor) -> Tensor:
            return columns(self.score(F.linear(hidden, self.weight, self.bias).float(), at))

        return checkpoint(scores, self.hidden[at], use_reentrant=False)

    def add_gradients(self, at: slice, d_logits: Tensor, upstream: Tensor, needs: tuple[bool, ...]) -> None:
        """Accumulate a chunk's gradients. `upstream`, [chunk, 1], scales each product's narrow side, not `d_logits`."""
        (d_hidden, d_weight, d_bias), upstream = self.gradients, self.sign * upstream
        if needs[0]:
            d_hidden = torch.empty_like(self.hidden, dtype=torch.float32) if d_hidden is None else d_hidden
            d_hidden[at] = (d_logits @ self.weight) * upstream
        if needs[1]:
            scaled = (self.hidden[at] * upstream).to(d_logits.dtype)
            d_weight = torch.zeros_like(self.weight, dtype=torch.float32) if d_weight is None else d_weight
            if d_logits.dtype == torch.float32:
                torch.addmm(d_weight, d_logits.T, scaled, out=d_weight)
            elif d_logits.is_cpu:
                for total, some in zip(d_weight.split(CACHED_WEIGHTS), d_logits.T.split(CACHED_WEIGHTS)):
                    total += some @ scaled
            else:
                torch.addmm(d_weight, d_logits.T, scaled, out_dtype=torch.float32, out=d_weight)
        if needs[2]:
            d_bias = (0 if d_bias is None else d_bias) + upstream[:, 0] @ d_logits.float()
        self.gradients = [d_hidden, d_weight, d_bias]


class _Summed(torch.autograd.Function):
    """Summed scores. All targets have the same upstream gradient, so the forward pass can compute the gradients."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score) -> Tensor:
        head, ones, sums = _Pass(hidden, weight, bias, score), torch.ones(len(hidden), 1, device=hidden.device), []
        for at in head.chunks:
            values, d_logits = head.scores(at, with_gradient=True)
            head.add_gradients(at, d_logits, ones[at], ctx.needs_input_grad)
            sums.append(values.sum(0))
            del d_logits
        ctx.gradients = head.gradients
        return torch.stack(sums).sum(0, keepdim=True)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if g is None else g.mul_(upstream[0, 0]) for g in ctx.gradients]
        del ctx.gradients  # autograd can now keep these tensors instead of copying them
        return *gradients, None


class _PerTarget(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score) -> Tensor:
        head = _Pass(hidden, weight, bias, score)
        values, kept = zip(*(head.scores(at, n < KEPT_CHUNKS) for n, at in enumerate(head.chunks)))
        ctx.score, ctx.kept = score, list(kept)
        ctx.save_for_backward(hidden, weight, bias)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias = ctx.saved_tensors
        head = _Pass(hidden, weight, bias, ctx.score)
        for at in head.chunks:
            if (d_logits := ctx.kept.pop(0)) is None:
                d_logits = head.scores(at, with_gradient=True)[1]
            head.add_gradients(at, d_logits, upstream[at, :1], ctx.needs_input_grad)
        return *head.gradients, None


def chunked(hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score, summed: bool = False) -> Tensor:
    """Compute `score(hidden @ weight.T + bias)` as [targets, columns], or in less memory summed to [1, columns]."""
    kind = hidden.device.type
    if torch.is_autocast_enabled(kind):
        hidden = hidden.to(torch.get_autocast_dtype(kind))
    with torch.autocast(kind, enabled=False):
        if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
            with suppress(_HasOwnParameters):
                return (_Summed if summed else _PerTarget).apply(hidden, weight, bias, score)
        head = _Pass(hidden, weight, bias, score)
        values = torch.cat(
            [head.checkpointed(at) if torch.is_grad_enabled() else head.scores(at)[0] for at in head.chunks]
        )
    return values.sum(0, keepdim=True) if summed else values


class Head(torch.nn.Linear):
    """A Linear that can pass its weights to `work`. ZeRO-3 gathers them only for the duration of this call."""

    def forward(self, input: Tensor, work: Callable[[Tensor, Tensor, Tensor | None], Any] | None = None) -> Any:
        return (work or F.linear)(input, self.weight, self.bias)
