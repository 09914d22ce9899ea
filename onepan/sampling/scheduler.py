"""Sampling in this process, with continuous batching: a new row starts when one ends.

A sample's randomness follows from its key alone, so the order in which rows run changes no sample.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from onepan.errors import Failure, require
from onepan.group import free_bytes, to_device
from onepan.model import head
from onepan.model.model import Model
from onepan.sampling.cache import PagedCache, has_graphs
from onepan.sampling.options import EndedByString, Job, Options, Request, Sample, ask_once
from onepan.sampling.passes import Row
from onepan.tree.example import branch, without_pictures
from onepan.tree.layout import as_rows

T = TypeVar("T")

PASS_TOKENS = 4096  # no further row joins a pass that has this many tokens to compute
CACHE_SHARE = 0.7  # of the free memory, by default. The rest is for a pass's activations and logits.
HORIZON = 1 / 3  # of a sample's mean length. Admission looks no further, since by then other rows have made room.


@dataclass(eq=False)
class Draw:
    """A sample that is under way."""

    job: int
    prompt: list[int]
    limit: int
    random: np.random.Generator
    ids: list[int] = field(default_factory=list)
    logp: list[float] = field(default_factory=list)
    entropy: float = 0.0
    seen: Tensor | None = None  # [vocabulary] for the repetition penalty


class HFCache:
    """Hugging Face's cache, for draws from one prompt that start together. It has no budget, and serves one turn."""

    def __init__(self, forward: Callable[..., Any], device: torch.device) -> None:
        self._forward, self._device = forward, device
        self._draws: list[Draw] = []  # in the cache's order
        self._cache: dict[str, Cache] = {}  # under the name that the model gives it

    def _run(self, ids: Sequence[Sequence[int]]) -> Tensor:
        layout = as_rows([branch(row, len(row)) for row in ids])
        layout.sources = np.array([path[-1] for path in layout.paths])
        logits, output = self._forward(layout, use_cache=True, **self._cache)
        self._cache = {name: value for name, value in output.items() if isinstance(value, Cache)}
        return logits

    def _select(self, order: list[int]) -> None:
        for cache in self._cache.values():
            cache.reorder_cache(to_device(order, self._device))

    def advance(self, draws: Sequence[Draw]) -> Tensor:
        """Return each draw's next-token logits."""
        before, self._draws = self._draws, list(draws)
        if not draws[0].ids:
            self._cache = {}
            logits = self._run([draws[0].prompt])
            self._select([0] * len(draws))
            return logits.expand(len(draws), -1)
        if before != self._draws:
            self._select([before.index(draw) for draw in draws])
        return self._run([draw.ids[-1:] if self._cache else draw.prompt + draw.ids for draw in draws])


class Scheduler:
    """The choice of which rows run. When memory is short, a row loses its cache and later recomputes it."""

    def __init__(self, model: Model, options: Options, forward: Callable[..., Any], device: torch.device) -> None:
        self.model, self.options = model, options
        run = partial(forward, device=device, method="next_logits")
        budget = options.cache_gib * 2**30 if options.cache_gib else CACHE_SHARE * free_bytes(device)
        is_replayable = forward is model and not model.edits and model.may_replay
        use_graphs, shift = is_replayable and has_graphs(device), model.tower.shift if model.tower else None
        self.cache = PagedCache(lambda layout: run(layout, whole=is_replayable)[0], device, budget, use_graphs, shift)
        self.hf_cache = None if model.features.decoder else HFCache(run, device)  # which then takes its place
        if not self.hf_cache:
            self.cache.measure()
        self.waiting: deque[Draw] = deque()
        self.running: list[Draw] = []
        self.rows: dict[int, Row] = {}  # in the paged cache, by job; also of those that are between two turns
        self._drawn = self._finished = 0  # tokens so far, and samples that stopped before their limit

    def submit(self, job: int, request: Request) -> None:
        context = getattr(self.model.config, "max_position_embeddings", None) or math.inf
        limit = self.options.limit(request, context)
        draw = Draw(job, request.prompt, limit, np.random.default_rng(list(request.key)))
        if job in self.rows:  # first, so that its cache is soon free for others
            self.waiting.appendleft(draw)
        else:
            self.waiting.append(draw)

    def forget(self, job: int) -> None:
        if job in self.rows:
            self.cache.drop(self.rows.pop(job))

    def allocate(self) -> None:
        """Allocate the cache for the waiting rows, and put similar prompts next to each other."""
        self.waiting = deque(sorted(self.waiting, key=lambda draw: draw.prompt))
        self.cache.reserve([(draw.prompt, draw.limit) for draw in self.waiting], self.options.sample_batch)

    def _likely_growth(self) -> dict[Row, int]:
        """Estimate by how many tokens each running row will have grown when together they hold the most."""
        horizon = int(HORIZON * self._drawn / self._finished) if self._finished else math.inf
        left = {draw: int(min(draw.limit - len(draw.ids) - 1, horizon)) for draw in self.running}
        order = sorted(left, key=left.__getitem__, reverse=True)
        held = accumulate(len(draw.ids) for draw in order)
        _, steps = max((tokens + (n + 1) * left[order[n]], left[order[n]]) for n, tokens in enumerate(held))
        return {self.rows[draw.job]: steps if left[draw] >= steps else -len(draw.ids) for draw in order}

    def _make_room(self, growth: dict[Row, int]) -> bool:
        """Drop the caches of jobs that are not running, until the rest fits with this `growth`."""
        idle = sorted(self.rows.keys() - {draw.job for draw in self.running})
        while not (fits := self.cache.has_room(growth)) and idle:
            self.forget(idle.pop())
        return fits

    def _evict_newest(self) -> None:
        self.waiting.appendleft(self.running.pop())
        self.forget(self.waiting[0].job)

    def _admit(self) -> None:
        """Evict or start rows to fit the budget and the batch size. A single row runs whatever the budget."""
        while not self._make_room({}) and len(self.running) > 1:
            self._evict_newest()
        tokens = 0
        while self.waiting and len(self.running) < self.options.sample_batch and tokens < PASS_TOKENS:
            draw = self.waiting.popleft()
            if not (draw.job in self.rows and self.cache.go_on(self.rows[draw.job], draw.prompt)):
                self.forget(draw.job)
                self.rows[draw.job] = self.cache.add(draw.prompt, draw.ids)
            self.running.append(draw)
            if not (self._make_room(self._likely_growth()) and self._make_room({})) and len(self.running) > 1:
                self._evict_newest()
                break
            tokens += self.cache.to_compute(self.rows[draw.job])

    def _next_logits(self) -> Tensor:
        if not self.hf_cache:
            self._admit()
            return self.cache.advance([self.rows[draw.job] for draw in self.running])
        if not self.running:
            prompt = self.waiting[0].prompt
            while self.waiting and self.waiting[0].prompt == prompt and len(self.running) < self.options.sample_batch:
                self.running.append(self.waiting.popleft())
        return self.hf_cache.advance(self.running)

    def _penalised(self, logits: Tensor) -> Tensor:
        for draw in self.running:
            if draw.seen is None:
                draw.seen = torch.zeros_like(logits[0], dtype=torch.bool)
                draw.seen[to_device(without_pictures(draw.prompt), logits.device)] = True
            else:
                draw.seen[draw.ids[-1]] = True
        seen = torch.stack([draw.seen for draw in self.running if draw.seen is not None])
        penalty = self.options.repetition_penalty
        return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)

    def _has_stop_string(self, ids: list[int]) -> bool:
        assert self.model.source
        longest = max(len(text.encode()) for text in self.options.stop_strings)  # a token has a byte or more
        tail = self.model.source.tokenizer.decode(ids[-longest - 1 :])
        return any(text in tail for text in self.options.stop_strings)

    def _ending(self, draw: Draw) -> Sample | None:
        has_stopped = draw.ids[-1] in self.options.stop
        if not has_stopped and self.options.stop_strings and self._has_stop_string(draw.ids):
            return EndedByString(draw.ids, draw.logp, True, draw.entropy)
        if has_stopped or len(draw.ids) == draw.limit:
            return Sample(draw.ids, draw.logp, has_stopped, draw.entropy)
        return None

    def step(self) -> dict[int, Sample]:
        """Draw one token for each running row, and return the samples that have ended, by job."""
        options = self.options
        policy = options.shaped(self._next_logits())
        guided = policy if options.repetition_penalty == 1 else self._penalised(policy)
        tokens = options.draw(guided, [draw.random for draw in self.running])
        chosen = head.log_prob(policy, tokens)
        entropies = head.entropy(policy) if options.with_entropy else torch.zeros_like(chosen)
        ended = {}
        # The one point in a step where the host waits: it has to know which rows have finished.
        results = torch.stack([tokens.double(), chosen, entropies], 1).tolist()
        for draw, (token, logp, nats) in zip(self.running, results):
            if math.isnan(logp):
                raise Failure("the model's logits are NaN, so nothing can be sampled")
            draw.ids.append(int(token))
            draw.logp.append(logp)
            draw.entropy += nats
            if found := self._ending(draw):
                ended[draw.job] = found
            elif not self.hf_cache:
                self.cache.append(self.rows[draw.job], int(token))
        self._drawn += len(self.running)
        self._finished += sum(found.finished for found in ended.values())
        self.running = [draw for draw in self.running if draw.job not in ended]
        return ended

    def run(self, jobs: Sequence[Job[T]]) -> list[T]:
        results: dict[int, T] = {}
        futures: dict[int, Future[Any]] = {}

        def resume(job: int, answer: object) -> None:
            try:
                asked = jobs[job].send(answer)
            except StopIteration as end:
                results[job] = end.value
                self.forget(job)
                return
            if isinstance(asked, Request):
                self.submit(job, asked)
            else:
                futures[job] = asked

        for job in range(len(jobs)):
            resume(job, None)
        self.allocate()
        while len(results) < len(jobs):
            if self.running or self.waiting:
                for job, found in self.step().items():
                    resume(job, found)
            else:
                wait(futures.values(), return_when=FIRST_COMPLETED)
            for job in [job for job, future in futures.items() if future.done()]:
                resume(job, futures.pop(job))
        return [results[job] for job in range(len(jobs))]


@torch.no_grad()
def work(
    model: Model,
    jobs: Sequence[Job[T]],
    options: Options,
    forward: Callable[..., Any] | None = None,
    device: torch.device | None = None,
) -> list[T]:
    """Run the jobs to their ends. A job that waits for a future holds up no other."""
    require(model.source or not options.stop_strings, "stop strings need a model with its tokenizer")
    with nullcontext() if forward else model.prepared():  # another `forward` gathers sharded weights
        return Scheduler(model, options, forward or model, device or next(model.parameters()).device).run(jobs)


def jobs_of(
    prompts: Sequence[Any], keys: Sequence[Sequence[int]] | None = None, max_new_tokens: int | None = None
) -> list[Job[Sample]]:
    """Make a single-turn job for each prompt. Without `keys`, a prompt's index is its key."""
    keys = keys or [(n,) for n in range(len(prompts))]
    asked = zip(prompts, keys, strict=True)
    return [ask_once(Request(np.asarray(prompt).tolist(), key, max_new_tokens)) for prompt, key in asked]


def sample(
    model: Model,
    prompts: Sequence[Sequence[int]],
    *,
    stop: Sequence[int] | None = None,
    keys: Sequence[Sequence[int]] | None = None,
    **options: Any,
) -> list[Sample]:
    """Draw one completion of each prompt's token ids, without dropout. The `options` are those of `Options`.

    `stop` is by default the model's end tokens. Without `keys`, the randomness comes from torch's generator.
    """
    if stop is None:
        declared = model.base.generation_config.eos_token_id
        stop = [] if declared is None else np.ravel(declared).tolist()
    settings = Options(stop=stop, **options)
    if keys is None and settings.temperature:
        seed = int(torch.randint(2**62, ()))
        keys = [(seed, n) for n in range(len(prompts))]
    if model.watches_edits:
        model.notice_edits()
    modes = {module: module.training for module in model.modules()}
    try:
        return work(model.eval(), jobs_of(prompts, keys), settings)
    finally:
        for module, was_training in modes.items():
            module.training = was_training
