"""Sampling from an engine's model, with the prompts shared out among the ranks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from common.engine.engine import Engine
from common.example import branch
from common.models.model import Model
from common.sampling.local import Sample, sample
from common.sampling.options import Options
from common.tree.layout import as_rows, as_tree

Ids = Sequence[int] | np.ndarray


class Sampler:
    """Samples from the engine's weights as they are at each call. A temperature of 0 is greedy.

    The weights are gathered once a call. With `sharded` they stay in pieces, and the ranks take every step together.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        suppress: Sequence[int] = (),
        with_entropy: bool = False,
        sample_batch: int = 128,
        sharded: bool = False,
    ) -> None:
        if not isinstance(engine.model, Model) or engine.model.source is None:
            raise TypeError("a Sampler needs the engine of a loaded Model; pass modules of your own as extras=")
        source = engine.model.source
        self.engine, self.sharded, self.tokenizer = engine, sharded, source.tokenizer
        self.options = Options(
            stop=source.stop_ids or [source.tokenizer.eos_token_id],
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            suppress=suppress,
            sample_batch=sample_batch,
            with_entropy=with_entropy,
        )

    def sample(
        self, prompts: Sequence[Ids], keys: Sequence[Sequence[int]] | None = None, greedy: bool = False
    ) -> list[Sample]:
        """A completion of each prompt, drawn with the randomness of its key. All ranks pass all, and get all."""
        options = replace(self.options, temperature=0, with_entropy=False) if greedy else self.options
        return sample_on_ranks(self.engine, prompts, options, keys, self.sharded)

    def shaped(self, logits: Tensor) -> Tensor:
        """The logits of the policy that is sampled from."""
        return self.options.shaped(logits)

    @staticmethod
    def metrics(samples: Sequence[Sample]) -> dict[str, float]:
        """The mean length, and the share that reached the limit."""
        return {
            "length": float(np.mean([len(one.ids) for one in samples])),
            "cut_off": float(np.mean([not one.finished for one in samples])),
        }


def sample_on_ranks(
    engine: Engine,
    prompts: Sequence[Ids],
    options: Options,
    keys: Sequence[Sequence[int]] | None = None,
    sharded: bool = False,
) -> list[Sample]:
    world = engine.world
    mine = world.share(len(prompts))
    my_prompts = [np.asarray(prompt).tolist() for prompt in prompts[mine]]
    my_keys = (keys or [(n,) for n in range(len(prompts))])[mine]
    if sharded and engine.sharded:
        with engine.reading():
            shares = world.each(lambda: _in_step(engine, my_prompts, options, my_keys))
    else:
        with engine.gathered() as model:
            shares = world.each(lambda: sample(model, my_prompts, options, my_keys))
    return [one for share in shares for one in share]


def _in_step(
    engine: Engine, prompts: Sequence[Sequence[int]], options: Options, keys: Sequence[Sequence[int]]
) -> list[Sample]:
    world, model = engine.world, engine.model
    assert isinstance(model, Model)

    def forward(*args: object, **more: object) -> Any:
        world.any(True)
        return engine.forward(*args, **more)

    try:
        return sample(model, prompts, options, keys, forward, world.device)
    finally:
        while world.any(False):  # another rank is still going, and needs our part of the weights
            idle = (as_tree if model.features.decoder else as_rows)([branch([0, 0])])
            engine.forward(idle, world.device, method="next_logits")
