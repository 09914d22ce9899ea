"""Sampling from an engine's model: on its own ranks, which share the work out, or on a server."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from common.engine.engine import Engine
from common.flags import SamplerFlags
from common.models.model import Model
from common.models.source import Source
from onepan.model.edits import OWN_FORWARD
from onepan.sampling.options import Job, Options, Sample
from onepan.sampling.scheduler import jobs_of, work
from onepan.tree.example import branch
from onepan.tree.layout import as_rows, as_tree

T = TypeVar("T")
Ids = Sequence[int] | np.ndarray


class Sampler:
    """Samples from the engine's weights as they are at each call. A temperature of 0 is greedy.

    With --sampler-url, a Source may stand in for the engine. The servers then get its files, and no weights load here.
    """

    def __init__(
        self,
        engine: Engine | Source,
        cfg: SamplerFlags | None = None,
        *,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        suppress: Sequence[int] = (),
        with_entropy: bool = False,
    ) -> None:
        self.engine = engine if isinstance(engine, Engine) else None
        source, cfg = _source_of(engine), cfg or SamplerFlags()
        self.tokenizer, self.context, self._is_sharded = source.tokenizer, source.context, cfg.sample_sharded
        self.options = Options(
            stop=source.stop_ids or [source.tokenizer.eos_token_id],
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            repetition_penalty=repetition_penalty,
            suppress=suppress,
            with_entropy=with_entropy,
            sample_batch=cfg.sample_batch,
            stop_strings=cfg.stop_strings,
            cache_gib=cfg.cache_gib,
        )
        self.remote = None
        if cfg.sampler_url:
            from common.sampling.remote import Remote

            self.remote = Remote.of(source, cfg, self.engine)
            self.context = self.remote.context

    @property
    def version(self) -> int:
        """How many updates the weights have had."""
        return self.engine.updates if self.engine else 0

    def start(self, jobs: Sequence[Job[T]], greedy: bool = False) -> Callable[[], list[T]]:
        """Return a function that waits for the jobs' results. A server begins at once, and ranks when it is called."""
        options = replace(self.options, temperature=0, with_entropy=False) if greedy else self.options
        if self.remote:
            return self.remote.start(jobs, options)
        assert self.engine
        return partial(work_on_ranks, self.engine, jobs, options, self._is_sharded)

    def sample(
        self, prompts: Sequence[Ids], keys: Sequence[Sequence[int]] | None = None, greedy: bool = False
    ) -> list[Sample]:
        """Sample a completion of each prompt, seeded by its key. Every rank passes all prompts and gets all samples."""
        return self.start(jobs_of(prompts, keys), greedy)()

    def shaped(self, logits: Tensor) -> Tensor:
        """Turn the model's logits into those of the policy that is sampled from."""
        return self.options.shaped(logits)

    @staticmethod
    def metrics(samples: Sequence[Any]) -> dict[str, float]:
        """Compute the samples' mean length, and the share that reached the limit."""
        return {
            "length": float(np.mean([len(one.ids) for one in samples])),
            "cut_off": float(np.mean([not one.finished for one in samples])),
        }


def _source_of(engine: Engine | Source) -> Source:
    if isinstance(engine, Source):
        return engine
    if not isinstance(engine.model, Model) or engine.model.source is None:
        raise TypeError("a Sampler needs the engine of a loaded Model; pass modules of your own as extras=")
    return engine.model.source


def work_on_ranks(engine: Engine, jobs: Sequence[Job[T]], options: Options, sharded: bool = False) -> list[T]:
    """Run the jobs on weights that are gathered once. With `sharded` they stay sharded, and the ranks go in step."""
    world = engine.world
    mine = jobs[world.share(len(jobs))]
    assert engine.inner
    engine.inner.notice_edits()
    # A copy would lack a late edit, and a module's own forward would still call the original module.
    is_uncopiable = engine.inner.has_late_edits or any(edit == OWN_FORWARD for _, edit in engine.inner.edits)
    if engine.sharded and (sharded or is_uncopiable):
        with engine.reading():
            shares = world.each(lambda: _in_step(engine, mine, options))
    else:
        with engine.gathered() as model:
            shares = world.each(lambda: work(model, mine, options))
    return [one for share in shares for one in share]


def _in_step(engine: Engine, jobs: Sequence[Job[T]], options: Options) -> list[T]:
    world, model = engine.world, engine.model
    assert isinstance(model, Model)

    def forward(*args: object, **more: object) -> Any:
        world.any(True)
        return engine.forward(*args, **more)

    try:
        return work(model, jobs, options, forward, world.device)
    finally:
        while world.any(False):  # another rank is still going, and needs our shard of the weights
            idle = (as_tree if model.features.decoder else as_rows)([branch([0, 0])])
            engine.forward(idle, world.device, method="next_logits")
