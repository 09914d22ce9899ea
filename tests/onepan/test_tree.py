"""The prefix tree and the chunked head against the Hugging Face model's forward, one row at a time."""

import numpy as np
import pytest
import torch

from common import Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.oracle import CPU, checked, hf_logp, random_examples
from helpers.runs import assert_same_gradients
from onepan.model import head
from onepan.model.patches import Features
from onepan.tree.batch import Batch, pack
from onepan.tree.example import Example, branch
from onepan.tree.layout import as_tree

EXACT = ["llama", "tied", "qwen2", "qwen3", "olmo2", "mistral", "gemma2", "granite", "cohere", "phi", "gpt2"]
EXACT += ["mixtral", "moe"]
EXACT += ["hybrid"]
INEXACT = ["alibi", "mamba"]


def compare(lm, model, examples, summed):
    lm.zero_grad()
    model.zero_grad()
    batch = Batch(examples, range(len(examples)), CPU)
    expected = hf_logp(lm, batch.branches)
    weights = torch.ones(len(expected)) if summed else torch.rand(len(expected))
    (expected * weights).sum().backward()
    score = model(batch, summed=summed).score
    (score if summed else (score * weights).sum()).backward()
    assert score.sum().item() == pytest.approx(expected.sum().item(), rel=1e-5)
    if not summed:
        torch.testing.assert_close(score, expected, rtol=1e-5, atol=5e-5)
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, lm)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CPU_CHUNK", 0)
    monkeypatch.setattr(head, "MIN_ROWS", 17)


@pytest.mark.parametrize("family", EXACT + INEXACT)
def test_loss_and_gradients_equal_the_hf_models(family):
    lm = tiny.model(family)
    model = checked(lm)
    assert model.tree == (family in EXACT), model.unsupported()
    for seed in range(2):
        compare(lm, model, random_examples(seed), summed=bool(seed))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_random_trees(family):
    lm = tiny.model(family)
    model = checked(lm)
    for seed in range(25):
        compare(lm, model, random_examples(100 + seed, count=4 + seed, longest=4 + seed * 7 % 40), summed=seed % 2 == 0)


def test_a_tree_holds_each_distinct_prefix_once():
    for seed in range(50):
        branches = [b for example in random_examples(seed) for b in example.branches]
        layout = as_tree(branches)
        assert layout.ids.size == len({tuple(b.ids[:n]) for b in branches for n in range(1, len(b.ids) + 1)})
        for b, path in zip(branches, layout.paths):
            assert layout.ids[0, path].tolist() == b.ids.tolist()
            assert layout.positions[0, path].tolist() == list(range(len(path)))


def test_attention_grows_with_the_batch_not_its_square_and_stays_in_few_calls():
    random = np.random.RandomState(0)

    def work(count):
        prompts = random.randint(0, 9999, (count, 200))
        rows = [branch([*p, *random.randint(0, 9999, random.randint(5, 20))]) for p in prompts for _ in range(30)]
        groups = as_tree(rows).attention.groups
        assert len(groups) <= 8
        return sum(queries.size * keys.shape[1] for _, queries, keys, _ in groups)

    assert work(40) < 12 * work(4)


@pytest.mark.parametrize("shares", [True, False])
def test_packing_deals_every_example_once_within_the_limit(shares):
    for seed in range(60):
        examples, ranks, limit = random_examples(seed, 3 + seed % 20), 1 + seed % 4, 10 + seed * 13 % 90
        dealt = pack(examples, ranks, limit, shares)
        assert len(dealt) == ranks and len({len(mine) for mine in dealt}) == 1
        pieces = [piece for mine in dealt for piece in mine]
        assert sorted(i for piece in pieces for i in piece) == list(range(len(examples)))
        for piece in pieces:
            size = Batch([examples[i] for i in piece], piece, CPU).layout(shares).ids.size
            assert size <= limit or len(piece) == 1


def test_one_prompt_with_many_samples_uses_every_rank():
    examples = [Example([branch([*range(100), 200 + n, *range(19)])]) for n in range(64)]
    assert [[len(piece) for piece in mine] for mine in pack(examples, 4, 10**6)] == [[16]] * 4


def test_the_check_catches_a_head_it_does_not_know():
    lm = tiny.model()

    class Scaled(type(lm)):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.logits = output.logits * 1.01
            return output

    lm.__class__ = Scaled
    (feature, reason), *others = Model(lm).unsupported().items()
    assert feature == "head" and "differ" in reason and not others
    model = checked(lm)
    assert model.features == Features(tree=True, head=False, fused=True, decoder=True)
    batch = Batch(random_examples(0), range(8), CPU)
    torch.testing.assert_close(model(batch).logp, hf_logp(lm, batch.branches), rtol=1e-5, atol=5e-5)


def test_the_check_catches_a_window_that_the_model_ignores():
    assert "differ" in Model(tiny.model(sliding_window=100)).unsupported()["tree"]


def test_the_check_runs_in_fp32_and_leaves_bf16_weights_as_they_were():
    model = Model(tiny.model().bfloat16())
    assert model.unsupported() == {}
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16}


def test_a_fall_back_is_said_in_one_line(saved, capsys):
    source = Source(saved("alibi"))
    capsys.readouterr()
    assert Model.frozen(source, ModelFlags()).features == Features(head=True, fused=True)
    (line,) = capsys.readouterr().out.splitlines()
    assert "padded rows" in line and "attention" in line


@pytest.mark.parametrize("family", ["moe", "mixtral"])
def test_balance_loss_equals_the_formula(family):
    lm = tiny.model(family)
    model = checked(lm).train()
    examples = [Example([b]) for example in random_examples(3) for b in example.branches]
    expected = 0
    for example in examples:
        ids = torch.as_tensor(example.branches[0].ids)
        for logits in lm(input_ids=ids[None], output_router_logits=True).router_logits:
            experts = logits.shape[-1]
            picks = torch.bincount(logits.topk(2).indices.flatten(), minlength=experts)
            expected = expected + (picks * experts / (len(ids) * 2) * logits.softmax(-1).mean(0)).sum()
    expected.backward()
    out = model(Batch(examples, range(len(examples)), CPU))
    out.balance.backward()
    assert out.balance.item() == pytest.approx(expected.item(), rel=1e-5)
    assert out.load.sum(1).tolist() == [2 * sum(e.n_tokens for e in examples)] * 2
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, lm, rel=5e-5)
