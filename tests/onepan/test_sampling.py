import numpy as np
import pytest
import torch
import transformers as hf

from common.sampling.sampler import work_on_ranks
from helpers import tiny
from helpers.cases import start
from helpers.oracle import checked, hf_logp, sample
from onepan.sampling.options import Options
from onepan.sampling.scheduler import jobs_of
from onepan.tree.example import branch

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [5, 6, 7], [5, 6, 7, 8, 20, 21, 22, 23, 24], [30], [5, 6, 7]]
STOP = list(range(0, 400, 9))


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "mistral", "gemma2", "granite", "gpt2", "moe", "hybrid", "alibi", "mamba"]
)
def test_greedy_equals_generate(family):
    lm = tiny.model(family)
    options = Options(stop=STOP, max_new_tokens=12, repetition_penalty=1.3, sample_batch=4)
    for prompt, one in zip(PROMPTS, sample(checked(lm), PROMPTS, options)):
        hf = lm.generate(
            torch.tensor([prompt]), max_new_tokens=12, eos_token_id=STOP, pad_token_id=1, repetition_penalty=1.3
        )
        assert one.ids == hf[0, len(prompt) :].tolist() and one.finished == (one.ids[-1] in STOP)
        assert one.logp == pytest.approx(hf_logp(lm, [branch(prompt + one.ids, len(prompt))]).tolist(), abs=2e-4)


@pytest.mark.parametrize("family", ["llama", "hybrid", "alibi"])
def test_a_sample_follows_from_its_key_in_any_batch(family):
    model, prompts, keys = checked(tiny.model(family)), PROMPTS * 3, [(7, n) for n in range(15)]
    options = dict(stop=STOP, max_new_tokens=10, temperature=2.0, top_p=0.9)
    together = [s.ids for s in sample(model, prompts, Options(**options), keys)]
    apart = [s.ids for s in sample(model, prompts[::-1], Options(**options, sample_batch=1), keys[::-1])]
    assert together == apart[::-1] and len({tuple(ids) for ids in together}) > 12 and len(set(map(len, together))) > 3


@pytest.mark.parametrize(
    ("top_k", "top_p", "spread"), [(0, 1.0, 2), (5, 1.0, 2), (0, 0.8, 2), (20, 0.7, 2), (0, 0.8, 0.1)]
)
def test_draws_follow_the_distribution_that_transformers_defines(top_k, top_p, spread):
    logits = spread * torch.randn(1, 150, generator=torch.Generator().manual_seed(0))
    expected = hf.TopPLogitsWarper(top_p)(None, hf.TopKLogitsWarper(top_k or 150)(None, logits / 0.7)).softmax(-1)[0]
    options = Options(stop=(), temperature=0.7, top_k=top_k, top_p=top_p)
    drawn = options.draw(options.shaped(logits).expand(20000, -1), [np.random.default_rng(0)] * 20000)
    share = torch.bincount(drawn, minlength=150) / 20000
    assert share[expected == 0].sum() == 0 and share[expected > 1e-3].min() > 0
    assert ((share - expected).abs() <= 4.5 * (expected / 20000).sqrt() + 1e-4).all()


def test_the_checkpoints_generation_config_has_no_say():
    lm = tiny.model(sharp=0.01)
    lm.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    options = Options(stop=(), max_new_tokens=1, temperature=1.0, suppress=range(100), sample_batch=500)
    firsts = {s.ids[0] for s in sample(checked(lm), [[5]] * 500, options)}
    assert len(firsts) > 200 and min(firsts) >= 100


def test_prompts_are_computed_once_and_finished_rows_leave():
    model, sizes = checked(tiny.model()), []
    model.base.get_input_embeddings().register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    found = sample(model, [PROMPTS[0]] * 8, Options(stop=STOP, max_new_tokens=20, temperature=3.0))
    assert sum(sizes[1:]) == len(PROMPTS[0]) - 1 + sum(len(s.ids) for s in found) < 8 * 20


def test_sampling_stops_at_the_end_of_the_context():
    (found,) = sample(checked(tiny.model("gpt2")), [[5] * 509], Options(stop=()))
    assert len(found.ids) == 3 and not found.finished


def sample_under(model, engine, sharded):
    options = Options(stop=STOP, max_new_tokens=15, temperature=2.0, sample_batch=2)
    started = start(model, engine=engine)
    return [
        [s.ids for s in work_on_ranks(started, jobs_of(some), options, sharded=sharded)]
        for some in (PROMPTS, PROMPTS[:1])
    ]


@pytest.mark.parametrize("engine", ["fsdp", "zero3"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_rank_that_finishes_early_or_has_nothing_to_do(ranks, saved, engine, sharded):
    assert ranks.call(sample_under, saved(), engine, sharded) == [sample_under(saved(), "ddp", False)] * 2
