"""The output head, run in chunks so that the logits of a whole micro-batch never exist."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# (fp32 logits [chunk, vocabulary], which targets the chunk holds) -> [chunk], or [chunk, 1 + notes].
# The first column carries the gradient. The others are notes for the log.
Score = Callable[[Tensor, slice], Tensor]

CPU_CHUNK, GPU_CHUNK = 2**23, 2**27  # logits at a time: 32 MB, which malloc recycles, and 512 MB
MIN_ROWS = 128  # with fewer, reading the weights costs more than the product


def log_prob(logits: Tensor, targets: Tensor) -> Tensor:
    return -F.cross_entropy(logits, targets, reduction="none")


def entropy(logits: Tensor) -> Tensor:
    logp = logits.log_softmax(-1).clamp(min=-1e4)  # a suppressed token must add 0, not 0 x infinity
    return -(logp.exp() * logp).sum(-1)


def columns(values: Tensor) -> Tensor:
    return values if values.ndim == 2 else values[:, None]


def _sweep(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score, upstream: Tensor | None, needs: tuple[bool, ...]
) -> tuple[Tensor, list[Tensor | None]]:
    """Score every chunk. Given the gradient of the scores, also return those of hidden, weight and bias."""
    needs = needs if upstream is not None else (False, False, False)
    d_hidden, d_weight, d_bias = (
        torch.zeros_like(x, dtype=torch.float32) if needed and x is not None else None
        for x, needed in zip((hidden, weight, bias), needs)
    )
    weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    rows = max(MIN_ROWS, (CPU_CHUNK if hidden.is_cpu else GPU_CHUNK) // (len(weight) + 1024))
    values = []
    for start in range(0, max(1, len(hidden)), rows):
        at = slice(start, start + rows)
        logits = F.linear(hidden[at], weight, bias).float().requires_grad_(upstream is not None)
        with torch.set_grad_enabled(upstream is not None):
            value = columns(score(logits, at))
            first = value[:, 0]
        values.append(value.detach())
        if upstream is None:
            continue
        d_logits = torch.autograd.grad(first, logits, upstream[at])[0].to(hidden.dtype)
        if d_hidden is not None:
            d_hidden[at] = d_logits @ weight
        if d_weight is not None and hidden.dtype == torch.float32:
            d_weight.addmm_(d_logits.T, hidden[at])
        elif d_weight is not None:
            d_weight += d_logits.T @ hidden[at]
        if d_bias is not None:
            d_bias += d_logits.sum(0)
    return torch.cat(values), [d_hidden, d_weight, d_bias]


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score, summed: bool) -> Tensor:
        # Every target of a sum has the same gradient, so it can be taken now, while the chunk's logits are at hand.
        ones = torch.ones(len(hidden), device=hidden.device) if summed else None
        values, ctx.gradients = _sweep(hidden, weight, bias, score, ones, ctx.needs_input_grad)
        ctx.score, ctx.summed = score, summed
        if summed:
            return values.sum(0, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias)
        return values

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.summed:
            gradients = [None if g is None else g.mul_(upstream[0, 0]) for g in ctx.gradients]
            del ctx.gradients  # autograd can now keep these tensors instead of copying them
        else:
            hidden, weight, bias = ctx.saved_tensors
            gradients = _sweep(hidden, weight, bias, ctx.score, upstream[:, 0], ctx.needs_input_grad)[1]
        return *gradients, None, None


def chunked(hidden: Tensor, weight: Tensor, bias: Tensor | None, score: Score, summed: bool = False) -> Tensor:
    """`score(hidden @ weight.T + bias)` as [targets, columns], or summed to [1, columns], which is a pass cheaper."""
    kind = hidden.device.type
    if torch.is_autocast_enabled(kind):
        hidden = hidden.to(torch.get_autocast_dtype(kind))
    with torch.autocast(kind, enabled=False):
        if torch.is_grad_enabled():
            return _Chunked.apply(hidden, weight, bias, score, summed)
        values = _sweep(hidden, weight, bias, score, None, ())[0]
    return values.sum(0, keepdim=True) if summed else values


class Head(torch.nn.Linear):
    """A Linear that can lend its weights to `work`. ZeRO-3 has them in one piece only during this call."""

    def forward(self, input: Tensor, work: Callable[[Tensor, Tensor, Tensor | None], Any] | None = None) -> Any:
        return (work or F.linear)(input, self.weight, self.bias)
