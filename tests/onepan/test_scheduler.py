import asyncio
import threading
from concurrent.futures import Future

import numpy as np
import pytest
import torch

from common import Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.oracle import checked, sample
from onepan.sampling import background
from onepan.sampling.options import Options, Request
from onepan.sampling.scheduler import Scheduler, work

STOP = list(range(0, 400, 23))
FAMILIES = ["llama", "gemma2", "hybrid", "qwen3_5_text", "gpt_oss", "alibi"]


def passes_of(model):
    """A list that gets the number of tokens of each forward pass. The first only measures a page."""
    sizes = []
    model.base.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    return sizes


@torch.no_grad()
def without_cache(lm, request, options):
    """The Hugging Face model on the whole text, for every token."""
    random, ids = np.random.default_rng(list(request.key)), []
    while len(ids) < (request.max_new_tokens or options.max_new_tokens) and not (ids and ids[-1] in options.stop):
        logits = lm(torch.tensor([request.prompt + ids]), use_cache=False).logits[:, -1]
        ids.append(int(options.draw(options.shaped(logits), [random])))
    return ids


def conversation(seed, heard):
    """Three turns. The history grows, loses the last answer, or changes inside the first prompt."""
    random = np.random.default_rng(seed)
    prompt = [7] * 130 * (seed % 2) + random.integers(1, 60, random.integers(1, 40)).tolist()
    for turn in range(3):
        request = Request(prompt, (seed, turn), int(random.integers(1, 40)))
        found = yield request
        heard.append((request, found.ids))
        kept = [prompt + found.ids, prompt, prompt[: len(prompt) * 3 // 4]][random.integers(3)]
        prompt = kept + random.integers(1, 60, random.integers(1, 9)).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_turn_equals_sampling_without_a_cache_under_any_budget(family):
    lm, runs = tiny.model(family), []
    for limits in ({}, {"sample_batch": 2}, {"cache_gib": 2e-4}):
        options, heard = Options(stop=STOP, temperature=2.0, **limits), []
        work(checked(lm), [conversation(seed, heard) for seed in range(6)], options)
        runs.append(sorted(heard))
    assert runs[0] == runs[1] == runs[2] and len(runs[0]) == 18
    for request, ids in runs[0]:
        assert ids == without_cache(tiny.model(family), request, options)


def test_a_seed_gives_the_samples_of_the_release():
    options = Options(stop=STOP, max_new_tokens=6, temperature=2.0, top_p=0.9)
    found = sample(checked(tiny.model()), [[5, 6, 7], [5, 6, 7], [30]], options, [(0, 1, 0, n, 0) for n in range(3)])
    assert [one.ids for one in found] == [[276], [12, 330, 1, 1, 199, 398], [105, 2, 123, 284, 385, 278]]


def test_a_new_row_starts_when_one_ends():
    model = checked(tiny.model())
    sizes = passes_of(model)

    def job(length):
        return (yield Request([5], (length,), length))

    work(model, [job(length) for length in (20, 5, 5, 5, 5)], Options(stop=(), sample_batch=2))
    assert sizes == [1] + [2] * 20


def test_a_next_turn_goes_on_from_its_cache():
    model = checked(tiny.model())
    sizes = passes_of(model)

    def job():
        text = list(range(1, 50))
        for turn in range(4):
            text = text + (yield Request(text, (turn,), 10)).ids + [3, 4]
        return text

    (text,) = work(model, [job()], Options(stop=()))
    assert sum(sizes[1:]) == len(text) - 3


def test_a_job_that_waits_holds_up_no_other():
    tool, order = Future(), []

    def slow():
        yield tool
        yield Request([5], (0,), 2)
        order.append("slow")

    def quick():
        for turn in range(3):
            yield Request([6], (turn,), 2)
        order.append("quick")
        tool.set_result(None)

    work(checked(tiny.model()), [slow(), quick()], Options(stop=(), sample_batch=1))
    assert order == ["quick", "slow"]


def nbytes(cache):
    return sum(tensor.nbytes for pool in cache.pools for tensor in pool.tensors)


@torch.no_grad()
def cache_sizes(prompts, **options):
    """The sizes that the cache has had, in bytes."""
    model = checked(tiny.model())
    scheduler = Scheduler(model, Options(stop=(), max_new_tokens=64, **options), model, torch.device("cpu"))
    for n, prompt in enumerate(prompts):
        scheduler.submit(n, Request(prompt, (n,)))
    scheduler.allocate()
    sizes = {nbytes(scheduler.cache)}
    while scheduler.running or scheduler.waiting:
        for job in scheduler.step():
            scheduler.forget(job)
        sizes.add(nbytes(scheduler.cache))
    return sizes


def test_the_cache_is_allocated_once_for_the_tokens_that_can_exist_within_its_budget(monkeypatch):
    per_token = 2 * 2 * 2 * 8 * 4  # keys and values, layers, key heads, their width, bytes
    prompts = [[9] * 385] * 8 + [[5]] * 24
    existing = (384 + 32 * 64) * per_token
    assert cache_sizes(prompts) == {existing + 2 * 64 * per_token}
    assert cache_sizes(prompts, cache_gib=existing / 2**31) == {existing / 2}
    monkeypatch.setattr("onepan.sampling.scheduler.free_bytes", lambda _: existing)
    (size,) = cache_sizes(prompts)
    assert 0.65 * existing < size <= 0.7 * existing


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_nothing_is_read_from_memory_that_no_token_has_written(family, monkeypatch):
    def heard():
        turns = []
        work(model, [conversation(seed, turns) for seed in range(4)], Options(stop=STOP))
        return turns

    model = checked(tiny.model(family))
    clean = heard()
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda like, *shape: like.new_full(shape, torch.nan))
    assert heard() == clean


def test_a_stop_string_ends_a_sample_with_the_token_that_completes_it(saved):
    source = Source(saved())
    model, tokenizer = Model.frozen(source, ModelFlags()), source.tokenizer
    options = dict(stop=(), max_new_tokens=40, temperature=3.0)
    prompts = [[5, 6]] * 8
    free = sample(model, prompts, Options(**options))
    texts = [tokenizer.decode(one.ids[n : n + 2]) for one in free[:3] for n in range(3, 30)]
    strings = [text[1:] for text in texts if text.isascii() and len(text) > 3][::12]  # each spans two tokens
    stopped = sample(model, prompts, Options(**options, stop_strings=strings))
    for whole, one in zip(free, stopped):
        ends = [n for n in range(1, 41) if any(text in tokenizer.decode(whole.ids[:n]) for text in strings)]
        assert one.ids == whole.ids[: min(ends, default=40)] and one.finished == bool(ends)
        assert any(text in one.text(tokenizer) for text in strings) == bool(ends)
    assert 0 < sum(one.finished for one in stopped) < 8


def test_a_loop_can_get_its_thread_while_another_runs_it():
    async def answer():
        return threading.current_thread().name

    async def meanwhile():
        return await asyncio.wrap_future(background.submit(answer(), "contested"))

    assert background.run(meanwhile(), "contested") == "MainThread"
    assert background.submit(answer(), "contested").result(timeout=20) == "contested"
