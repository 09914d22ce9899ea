"""Recurrent layers, sinks and chunked attention on the tree, against the Hugging Face model on one row at a time."""

import copy
import sys

import numpy as np
import pytest
import torch

from benchmarks import architectures
from common import Batch, Example, Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.cases import ARCHITECTURES
from helpers.oracle import CPU, checked, hf_logp, random_examples, sample
from helpers.runs import ROOT, assert_same_gradients, column, run
from onepan.errors import UserError
from onepan.model import mixers, routing
from onepan.model.patches import Features
from onepan.sampling.options import Options
from onepan.tree import recurrence
from onepan.tree.example import branch
from onepan.tree.layout import as_tree

ALL_ON = Features(True, True, True, True)
KINDS = ["qwen3_5_text", "granitemoehybrid", "lfm2"]


def compare(model, lm, examples):
    batch = Batch(examples, range(len(examples)), CPU)
    expected, found = hf_logp(lm, batch.branches), model(batch).logp
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=5e-5)
    weights = torch.rand(len(expected))
    for module, logp in ((lm, expected), (model, found)):
        module.zero_grad()
        (logp * weights).sum().backward()
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, lm, rel=3e-5)


def one_prompt(answers=4):
    random = np.random.RandomState(0)
    prompt = random.randint(0, tiny.VOCAB, 70)
    return [Example.of([*prompt, n, *random.randint(0, tiny.VOCAB, 9)], first_target=70) for n in range(answers)]


@pytest.mark.parametrize("family", [*ARCHITECTURES, "mamba2"])
def test_log_probabilities_and_gradients(family, monkeypatch):
    lm = tiny.model(family)
    model = checked(lm)
    assert model.features == ALL_ON, model.unsupported()
    compare(model, lm, one_prompt())
    monkeypatch.setattr(recurrence, "SHORTEST", 3)  # so that short examples fork often
    compare(model, lm, random_examples(1))


@pytest.mark.parametrize("family", KINDS)
def test_random_trees(family, monkeypatch):
    lm = tiny.model(family)
    model = checked(lm)
    for seed in range(6):
        monkeypatch.setattr(recurrence, "SHORTEST", 1 + seed)
        compare(model, lm, random_examples(200 + seed, count=5 + 2 * seed, longest=4 + 5 * seed))


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_lora_with_gradient_checkpointing_and_another_forward_before_the_backward(saved, family):
    targets = ["in_proj", "q_proj"] if family in ("granitemoehybrid", "jamba", "lfm2_moe") else []  # also the mixers
    model = Model.load(Source(saved(family)), ModelFlags(lora_r=2, lora_targets=targets, gradient_checkpointing=True))
    assert model.features == ALL_ON
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for parameter in trained.values():
        parameter.data.normal_(std=0.1)
    hf = copy.deepcopy(model)
    hf.use(Features())
    batch = Batch(one_prompt(), range(4), CPU)
    logp = model.train()(batch).logp
    model(Batch(random_examples(0), range(8), CPU))
    logp.sum().backward()
    hf_logp(hf.lm, batch.branches).sum().backward()
    assert [name for name, p in trained.items() if p.grad is None or not p.grad.any()] == []
    assert_same_gradients({name: p.grad for name, p in trained.items()}, hf, rel=3e-5)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_prompts_are_sampled_together_and_a_shared_one_is_prefilled_once(family):
    lm = tiny.model(family)
    model, fed = checked(lm), []
    model.base.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].shape))
    prompts = [[*range(5, 60)], [*range(5, 50)], [*range(5, 45), 3, 4], [7], *[[*range(5, 60)]] * 4]
    samples = sample(model, prompts, Options(stop=range(60), max_new_tokens=9, temperature=1.0))
    lengths = [len(one.ids) for one in samples]
    assert fed[1] == (1, 54 + 1 + len(prompts))  # a prompt's last token is its row's own
    assert len(fed) - 1 == max(lengths) > min(lengths)
    expected = hf_logp(lm, [branch(prompt + one.ids, len(prompt)) for prompt, one in zip(prompts, samples)])
    found = torch.tensor([logp for one in samples for logp in one.logp])
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize(
    ("family", "kernel"), [("qwen3_5_text", "torch_chunk_gated_delta_rule"), ("granitemoehybrid", "mamba2_chunk_scan")]
)
def test_the_models_own_kernel_scans_a_shared_prompt_once(family, kernel, monkeypatch):
    lm, shapes = tiny.model(family), []
    module = sys.modules[type(lm).__module__]
    own = getattr(module, kernel)
    own = own.args[1][0] if hasattr(own, "args") else own  # an earlier test may have wrapped it
    monkeypatch.setattr(module, kernel, lambda x, *args, **given: shapes.append(x.shape[:2]) or own(x, *args, **given))
    model = checked(lm)
    shapes.clear()
    model(Batch(one_prompt(16), range(16), CPU))
    assert shapes == [(1, 70), (16, 9)] * 2  # an answer's last token predicts nothing


def test_a_tree_is_scanned_in_few_calls_and_little_more_than_its_tokens():
    random = np.random.RandomState(0)
    prompts = [[*range(20), *random.randint(0, 9999, random.randint(100, 400))] for _ in range(8)]
    rows = [[*p, *random.randint(0, 3, 4), *random.randint(0, 9999, random.randint(50, 200))] for p in prompts * 8]
    layout = as_tree([branch(row) for row in rows])
    order = recurrence.ScanOrder(layout.attention.segments, True, CPU)
    scanned = sum(len(call) * len(order.stretches[call[0]].tokens) for call in order.calls)
    assert len(order.calls) <= 10 and layout.ids.size <= scanned < 1.3 * layout.ids.size


def test_a_kernel_for_the_whole_mixer_is_not_used_on_a_tree(monkeypatch):
    """Where mamba-ssm is installed, training takes that way, which would run the tree as one sequence."""
    lm = tiny.model("granitemoehybrid")
    monkeypatch.setattr(sys.modules[type(lm).__module__], "mamba2_split_conv1d_scan_combined", lambda *_, **__: 1 / 0)
    compare(checked(lm).train(), lm, one_prompt())


def test_a_mixer_that_passes_the_kernels_by_is_an_error():
    model = checked(tiny.model("lfm2"))
    model.base.model.layers[0].conv.forward = lambda hidden_states, **_: hidden_states.cumsum(1)
    with pytest.raises(NotImplementedError, match="mixes tokens"):
        model(Batch(one_prompt(), range(4), CPU))
    assert routing.current.get() is None


def test_a_hybrid_without_experts_trains(saved, flags_of, tmp_path):
    model = saved("granitemoehybrid", num_local_experts=0)
    for n, changes in enumerate([{}, dict(lora_r=2)]):
        run("sft", **flags_of("sft", model=model, lr=1e-2, **changes), out=tmp_path / str(n))
        assert column(tmp_path / str(n), "loss", "final_eval") < column(tmp_path / str(n), "loss", "initial_eval")


@pytest.mark.parametrize(
    ("model_type", "kind", "note"),
    [
        *((name, "tree", "") for name in ("llama", "qwen3_next", "zamba2", "gpt_oss", "llama4", "gemma4")),
        ("diffllama", "tree", ""),  # which calls attention twice in a layer
        ("sarvam_moe", "tree", ""),  # whose files join q, k and v
        ("modernbert-decoder", "tree", "full logits"),
        ("bloom", "padded", "its attention cannot be replaced"),
        ("deepseek_v32", "padded", "it has indexed_attention layers"),
        ("recurrent_gemma", "padded", "mixes tokens in a way of its own"),
        ("inkling_text", "padded", "hybrid_sliding"),
        ("xlnet", "refused", "not a causal language model"),
        ("cpmant", "refused", "not a causal language model"),  # which takes padding to be on the left
    ],
)
def test_a_model_of_each_kind_is_listed_as_it_runs(model_type, kind, note):
    verdict = architectures.check(model_type)
    assert verdict.kind == kind and note in verdict.why and ("full logits" in verdict.why) == (note == "full logits")
    section = (ROOT / "docs" / "models.md").read_text().split(f"## {architectures.SECTIONS[kind]}")[1].split("##")[0]
    assert model_type in section.replace(",", " ").split()


def test_the_list_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(recurrence, "last_tokens", lambda path, count: np.resize(path[-1], count))
    monkeypatch.setattr(Model, "unsupported", lambda _: {})
    with pytest.raises(UserError, match="lfm2: its log-probabilities and gradients"):
        architectures.main(architectures.Config(types=["lfm2"]))


def test_an_encoder_is_refused(saved):
    with pytest.raises(UserError, match="is not a causal language model"):
        Model.load(Source(saved("bert", is_decoder=False)), ModelFlags()).check()


@pytest.mark.parametrize(
    ("family", "is_installed", "version", "said"),
    [
        ("qwen3_5_text", False, "5.27.1", "flash-linear-attention is missing"),
        ("qwen3_5_text", True, "5.24.0", "needs transformers 5.25 or later"),
        ("qwen3_5_text", True, "5.25.0", ""),
        ("lfm2", False, "5.27.1", ""),
    ],
)
def test_slow_kernels_are_named_at_the_start(saved, family, is_installed, version, said, monkeypatch, capsys):
    monkeypatch.setattr(mixers, "find_spec", lambda name: is_installed)
    monkeypatch.setattr(mixers.transformers, "__version__", version)
    Model.load(Source(saved(family)), ModelFlags())
    printed = capsys.readouterr().out
    assert said in printed and bool(printed) == bool(said)
