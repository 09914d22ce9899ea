"""The sampler on this machine's GPU, against the Hugging Face model on its CPU. Without a GPU, both are the CPU."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from common import Model, Source, join
from common.flags import ModelFlags
from helpers import tiny
from onepan.sampling.options import Options, Request
from onepan.sampling.scheduler import jobs_of, work

pytestmark = pytest.mark.slow
FAMILIES = ["llama", "qwen3", "gemma2", "mixtral", "qwen3_5_text", "granitemoehybrid", "lfm2", "gpt_oss", "alibi"]
MEAN_GAP = {"fp32": 1e-4, "bf16": 0.1, "fp16": 0.02}  # in nats


def conversation(seed):
    """Three turns after a prompt that others share, and that fills more than a page. Each hears a result."""
    random, turns = np.random.default_rng(seed), []
    prompt = np.random.default_rng(seed % 2).integers(1, 60, 140).tolist()
    for turn in range(3):
        found = yield Request(prompt, (seed, turn), int(random.integers(1, 40)))
        turns.append((prompt, found))
        prompt = prompt + found.ids + random.integers(1, 60, 5).tolist()
    return turns


@pytest.mark.parametrize("dtype", MEAN_GAP)
@pytest.mark.parametrize("family", FAMILIES if torch.cuda.is_available() else FAMILIES[:1])
@torch.no_grad()
def test_samples_have_the_probabilities_that_the_hf_model_gives_them(saved, family, dtype):
    model = Model.frozen(Source(saved(family)), ModelFlags(dtype=dtype)).to(join().device)
    guidance = dict(top_k=50, top_p=0.95, repetition_penalty=1.1)
    options = Options(stop=(), temperature=1.0, sample_batch=4, with_entropy=True, **guidance)
    conversations = work(model, [conversation(seed) for seed in range(6)], options)
    hf = AutoModelForCausalLM.from_pretrained(saved(family), attn_implementation="eager")
    gaps = []
    for prompt, found in (turn for turns in conversations for turn in turns):
        logits = hf(torch.tensor([prompt + found.ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(len(found.ids)), found.ids]
        gaps += (expected - torch.tensor(found.logp)).abs().tolist()
    assert np.mean(gaps) < MEAN_GAP[dtype]


@pytest.mark.parametrize(("dtype", "most"), [("fp32", 1e-3), ("bf16", 0.25)])
@torch.no_grad()
def test_2000_tokens_have_those_probabilities_and_no_fast_path_fails_its_check(dtype, most, tmp_path, caplog):
    folder = tiny.save(tmp_path, sharp=1.0, hidden_size=128, num_attention_heads=2, max_position_embeddings=4096)
    model = Model.frozen(Source(str(folder)), ModelFlags(dtype=dtype)).to(join().device)
    prompts = [[5, 6, 7], [5, 6, 7], [8] * 300]
    samples = work(model, jobs_of(prompts), Options(stop=(), temperature=1.0, max_new_tokens=2000))
    hf = AutoModelForCausalLM.from_pretrained(folder)
    for prompt, found in zip(prompts, samples):
        logits = hf(torch.tensor([prompt + found.ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        assert (logits.log_softmax(-1)[range(2000), found.ids] - torch.tensor(found.logp)).abs().max() < most
    assert "runs without" not in caplog.text
