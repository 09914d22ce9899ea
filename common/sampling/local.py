"""Sampling in this process: prompts are prefilled once, decoding uses a KV cache, and finished rows leave the batch.

A sample's randomness follows from its key alone.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from common.errors import Failure, require
from common.models import head
from common.models.model import Model
from common.sampling.decoders import Decoder, StockDecoder, TreeDecoder
from common.sampling.options import Options
from common.world import to_device


class Sample(NamedTuple):
    ids: list[int]  # with the stop token, if one came
    logp: list[float]  # of each id, under the policy
    finished: bool  # False: cut off at the limit
    entropy: float = 0.0  # of the policy, summed over the ids; only `with_entropy`

    def text(self, tokenizer: PreTrainedTokenizerBase) -> str:
        """What the model wrote, special tokens included, but for the stop token, BOS, EOS and padding."""
        written = self.ids[:-1] if self.finished else self.ids
        silent = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
        return str(tokenizer.decode([token for token in written if token not in silent]))


def _decode(
    decoder: Decoder,
    prompts: Sequence[Sequence[int]],
    keys: Sequence[Sequence[int]],
    limits: list[int],
    options: Options,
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
        tokens = options.draw(guided, [randoms[row] for row in active])
        chosen = head.log_prob(policy, tokens)
        spread = head.entropy(policy) if options.with_entropy else torch.zeros_like(chosen)
        # The one point in a step where the host waits: it has to know which rows have finished.
        for row, (token, value, nats) in zip(active, torch.stack([tokens.double(), chosen, spread], 1).tolist()):
            if math.isnan(value):
                raise Failure("the model's logits are NaN, so nothing can be sampled")
            ids[row].append(int(token))
            logp[row].append(value)
            entropy[row] += nats
        going = [ids[row][-1] not in options.stop and len(ids[row]) < limits[row] for row in active]
        if not (keep := decoder.survivors(going)):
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
    model: Model,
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
    for group in _groups(prompts, options.sample_batch, model.features.decoder):
        decoder: Decoder = StockDecoder(run, device)
        if model.features.decoder:
            decoder = TreeDecoder(lambda layout: run(layout)[0], device)
        limits = [int(min(options.max_new_tokens, context - len(prompts[n]))) for n in group]
        found |= zip(group, _decode(decoder, [prompts[n] for n in group], [keys[n] for n in group], limits, options))
    return [found[n] for n in range(len(prompts))]
