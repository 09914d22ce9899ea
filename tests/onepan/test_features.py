"""The tree, the chunked head, the fused layers and the fast decoder each work without the others."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from common import Batch, Example, Model, Source, log_prob
from common.flags import ModelFlags
from helpers import tiny
from helpers.oracle import CPU, checked, hf_logp, random_examples, sample
from helpers.runs import assert_same_gradients
from onepan.model import fused, head
from onepan.model.patches import Features
from onepan.sampling.options import Options

PROMPTS = [[5, 6, 7, 8], [5, 6], [30]]


@pytest.mark.parametrize("on", list(itertools.product([False, True], repeat=4)), ids=str)
def test_every_combination_gives_the_hf_models_states_gradients_and_samples(saved, on):
    disable = [name for name, is_on in zip(Features._fields, on) if not is_on]
    model, lm = Model.load(Source(saved("qwen2")), ModelFlags(disable=disable)), tiny.model("qwen2")
    assert model.features == on
    for prompt, found in zip(PROMPTS, sample(model, PROMPTS, Options(stop=(), max_new_tokens=6))):
        hf = lm.generate(torch.tensor([prompt]), max_new_tokens=6, min_new_tokens=6, pad_token_id=1)
        assert found.ids == hf[0, len(prompt) :].tolist()

    batch = Batch(random_examples(4), range(8), CPU)
    states = [lm.model(torch.tensor(ids)[None]).last_hidden_state[0] for ids, _ in batch.branches]
    hidden = torch.cat([x[:-1][torch.tensor(b.is_target[1:])] for x, b in zip(states, batch.branches)])
    ends = torch.stack([x[-1] for x in states])
    expected = [hf_logp(lm, batch.branches), hidden, ends, ends[1:]]  # the first example has two branches
    out = model(batch, hidden=True)
    ours = [out.logp, out.hidden, out.branch_ends, out.example_ends]
    torch.testing.assert_close(ours, expected, rtol=1e-5, atol=5e-5)
    for values in (ours, expected):
        sum(x.sum() for x in values).backward()
    assert_same_gradients({name: p.grad for name, p in model.base.named_parameters()}, lm)


def test_a_model_without_the_tree_never_holds_all_its_logits(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK", 0)
    monkeypatch.setattr(head, "MIN_ROWS", 10)
    model, batch, rows = checked(tiny.model("alibi")), Batch(random_examples(0), range(8), CPU), []
    model(batch, score=lambda logits, at: rows.append(len(logits)) or log_prob(logits, batch.targets[at]))
    assert not model.tree and max(rows) <= 10 < sum(rows) == len(batch.targets)


@pytest.mark.parametrize("summed", [True, False])
def test_whatever_a_score_uses_gets_its_gradient(summed, monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK", 0)
    monkeypatch.setattr(head, "MIN_ROWS", 10)
    lm, batch = tiny.model(), Batch([Example.of(range(40, 90))], [0], CPU)
    model = checked(lm)
    ours, theirs = (nn.Parameter(torch.linspace(0.5, 2, tiny.VOCAB)) for _ in range(2))
    inverse = 1 / ours  # made outside the score
    model(batch, lambda x, at: log_prob(x * inverse, batch.targets[at]), summed).score.sum().backward()
    logits = lm(torch.arange(40, 90)[None]).logits[0, :-1]
    (-F.cross_entropy(logits / theirs, batch.targets, reduction="sum")).backward()
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)
    assert_same_gradients({name: p.grad for name, p in model.base.named_parameters()}, lm)


class Reworded(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * F.rms_norm(x.float(), x.shape[-1:], eps=self.variance_epsilon).to(x.dtype)


class PlusOne(LlamaRMSNorm):
    def forward(self, x):
        return (1 + self.weight) * F.rms_norm(x, x.shape[-1:], eps=self.variance_epsilon)


class OtherEpsilon(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class Detached(LlamaRMSNorm):
    def forward(self, x):
        return self.weight * x * (x.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


def test_a_layer_is_fused_by_what_it_computes_and_not_by_how_it_is_written():
    llama, cohere = (tiny.model(family).model.layers[0].self_attn for family in ("llama", "cohere"))
    alike = [LlamaRMSNorm(32), Reworded(32), llama]
    unlike = [PlusOne(32), OtherEpsilon(32), Detached(32), cohere]  # whose RoPE pairs neighbours
    layers = nn.ModuleList([*alike, *unlike]).eval()
    kinds, state = list(map(type, layers)), torch.get_rng_state()
    fused.fuse(layers, True)
    assert [type(layer) is not kind for layer, kind in zip(layers, kinds)] == [True] * 3 + [False] * 4
    assert torch.equal(state, torch.get_rng_state())
    fused.fuse(layers, False)
    assert list(map(type, layers)) == kinds
