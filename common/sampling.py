"""Sampling: prompts are prefilled as a prefix tree, decoding uses a KV cache, and finished rows leave the batch.

A sample's randomness follows from its key alone, so it is the same on any rank and in any batch. Only the
options given here apply: a checkpoint's generation config has no say.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common import cli, head
from common.decoding import StockDecoder, TreeDecoder
from common.engine import Engine
from common.messages import Failure, require
from common.tree import as_rows, as_tree, branch
from common.world import World, to_device


@dataclass(frozen=True, kw_only=True)
class Options:
    stop: Sequence[int]
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    suppress: Sequence[int] = ()
    sample_batch: int = 128  # rows decoded together
    with_entropy: bool = False

    def __post_init__(self) -> None:
        cli.at_least(self, 1, "max_new_tokens", "sample_batch")
        cli.at_least(self, 0, "temperature", "top_k")
        require(0 < self.top_p <= 1, "--top-p must be above 0 and at most 1")
        require(self.repetition_penalty > 0, "--repetition-penalty must be above 0")

    def shaped(self, logits: Tensor) -> Tensor:
        """The logits of the policy: temperature and suppression count, while top-k and top-p only guide the draw."""
        if self.suppress:
            logits = logits.index_fill(-1, to_device(self.suppress, logits.device), -math.inf)
        return logits if self.temperature in (0, 1) else logits / self.temperature


class Sample(NamedTuple):
    ids: list[int]  # with the stop token, if one came
    logp: list[float]  # of each id, under the policy
    finished: bool  # False: cut off at the limit
    entropy: float = 0.0  # of the policy, summed over the ids; only `with_entropy`

    def text(self, tokenizer: Any) -> str:
        return str(tokenizer.decode(self.ids[: -1 if self.finished else None], skip_special_tokens=True))


def _nucleus_floor(logits: Tensor, top_p: float, width: int) -> Tensor:
    """The lowest logit of the smallest set with mass `top_p`, which is nearly always among the first `width`."""
    top = logits.topk(min(width, logits.shape[1])).values
    short = ((top - logits.logsumexp(-1, keepdim=True)).exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
    floor, beyond = top.gather(-1, short.clamp(max=top.shape[1] - 1)), short[:, 0] == width
    if width < logits.shape[1] and beyond.any():
        floor[beyond] = _nucleus_floor(logits[beyond], top_p, 16 * width)
    return floor


def draw(logits: Tensor, options: Options, randoms: Sequence[np.random.Generator]) -> Tensor:
    """One token a row by the Gumbel-max trick, first a block of the vocabulary and then a token in it.

    That needs few random numbers. Unlike a search in cumulative sums, it is seldom swayed by rounding.
    """
    if not options.temperature:
        return logits.argmax(-1)
    if options.top_k:
        logits = logits.masked_fill(logits < logits.topk(min(options.top_k, logits.shape[1])).values[:, -1:], -math.inf)
    if options.top_p < 1:
        width = 64 if logits.is_cpu else logits.shape[1]  # a GPU would sooner sort everything than wait for the host
        logits = logits.masked_fill(logits < _nucleus_floor(logits, options.top_p, width), -math.inf)
    side = math.isqrt(logits.shape[1] - 1) + 1
    square = F.pad(logits, (0, side * side - logits.shape[1]), value=-math.inf).view(-1, side, side)
    noise = to_device(np.stack([random.gumbel(size=(2, side)) for random in randoms]), logits.device)
    block = (square.logsumexp(-1) + noise[:, 0]).argmax(-1)
    return block * side + (square[torch.arange(len(block)), block] + noise[:, 1]).argmax(-1)


def survivors(going: Sequence[bool]) -> list[int]:
    """The rows that go on. Those from the end fill the gaps, so that only their caches have to move."""
    movers = (n for n in reversed(range(len(going))) if going[n])
    return [n if going[n] else next(movers) for n in range(sum(going))]


def _decode(
    decoder: Any, prompts: Sequence[Sequence[int]], keys: Sequence[Any], limits: list[int], options: Options
) -> list[Sample]:
    randoms = [np.random.default_rng(list(key)) for key in keys]
    ids: list[list[int]] = [[] for _ in prompts]
    logp: list[list[float]] = [[] for _ in prompts]
    logits, active = decoder.prefill(prompts, max(limits)), list(range(len(prompts)))
    seen, entropy = None, np.zeros(len(prompts))
    if options.repetition_penalty != 1:
        width = max(map(len, prompts))
        padded = to_device(
            np.stack([np.pad(p, (0, width - len(p)), "edge") for p in prompts]), logits.device, torch.long
        )
        seen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, padded, True)
    while True:
        policy = guided = options.shaped(logits)
        if seen is not None:
            penalised = torch.where(
                policy > 0, policy / options.repetition_penalty, policy * options.repetition_penalty
            )
            guided = torch.where(seen, penalised, policy)
        tokens = draw(guided, options, [randoms[row] for row in active])
        chosen = head.log_prob(policy, tokens)
        spread = head.entropy(policy) if options.with_entropy else torch.zeros_like(chosen)
        # The one place in a step where the host waits: it has to know which rows have finished.
        for row, (token, value, nats) in zip(active, torch.stack([tokens.double(), chosen, spread], 1).tolist()):
            if math.isnan(value):
                raise Failure("the model's logits are NaN, so nothing can be sampled")
            ids[row].append(int(token))
            logp[row].append(value)
            entropy[row] += nats
        going = [ids[row][-1] not in options.stop and len(ids[row]) < limits[row] for row in active]
        if not (keep := survivors(going)):
            return [Sample(i, p, i[-1] in options.stop, e) for i, p, e in zip(ids, logp, entropy.tolist())]
        if seen is not None:
            seen = seen.scatter_(1, tokens[:, None], True)[to_device(keep, seen.device)]
        active = [active[n] for n in keep]
        logits = decoder.step(keep, [ids[row][-1] for row in active])


def _groups(prompts: Sequence[Sequence[int]], size: int, mixed: bool) -> Iterator[list[int]]:
    """Equal prompts, and then those that start alike, are decoded together."""
    group: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda n: list(prompts[n])):
        if len(group) == size or (group and not mixed and list(prompts[index]) != list(prompts[group[0]])):
            yield group
            group = []
        group.append(index)
    if group:
        yield group


@torch.no_grad()
def sample(
    model: Any,
    prompts: Sequence[Sequence[int]],
    options: Options,
    keys: Sequence[Sequence[int]] | None = None,
    forward: Callable[..., Any] | None = None,
    device: torch.device | None = None,
) -> list[Sample]:
    """One completion for each prompt, in this process. Repeat a prompt, with another key, for several."""
    keys = keys or [(n,) for n in range(len(prompts))]
    device = device or next(model.parameters()).device
    context = getattr(model.config, "max_position_embeddings", None) or math.inf
    require(all(0 < len(p) < context for p in prompts), f"a prompt is empty, or fills the model's context of {context}")
    found: dict[int, Sample] = {}
    run = partial(forward or model, device=device, method="next_logits")
    for group in _groups(prompts, options.sample_batch, model.tree):
        decoder = TreeDecoder(lambda layout: run(layout)[0], device) if model.tree else StockDecoder(run, device)
        limits = [int(min(options.max_new_tokens, context - len(prompts[n]))) for n in group]
        found |= zip(group, _decode(decoder, [prompts[n] for n in group], [keys[n] for n in group], limits, options))
    return [found[n] for n in range(len(prompts))]


def _shared_out(
    world: World, prompts: Sequence[Any], keys: Any, work: Callable[[Any, Any], list[Sample]]
) -> list[Sample]:
    keys = keys or [(n,) for n in range(len(prompts))]
    mine = world.share(len(prompts))
    return [one for part in world.each(lambda: work(prompts[mine], keys[mine])) for one in part]


def sample_on_ranks(
    engine: Engine,
    prompts: Sequence[Sequence[int]],
    options: Options,
    keys: Sequence[Sequence[int]] | None = None,
    sharded: bool = False,
) -> list[Sample]:
    """Every rank passes all prompts, samples its share, and gets all samples.

    The weights are gathered once. With `sharded` they stay in pieces, and the ranks take every step together.
    """
    world = engine.world
    if not (sharded and engine.sharded):
        with engine.gathered() as model:
            return _shared_out(world, prompts, keys, lambda p, k: sample(model, p, options, k))

    def in_step(*args: Any, **more: Any) -> Any:
        world.any(True)
        return engine(*args, **more)

    def work(my_prompts: Any, my_keys: Any) -> list[Sample]:
        try:
            return sample(engine.model.eval(), my_prompts, options, my_keys, in_step, world.device)
        finally:
            while world.any(False):  # another rank is still going, and needs our part of the weights
                idle = (as_tree if engine.model.tree else as_rows)([branch([0, 0])])
                engine(idle, world.device, method="next_logits")

    return _shared_out(world, prompts, keys, work)
