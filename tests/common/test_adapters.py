"""PEFT's variants by flag: Hugging Face PEFT must read from the export what was trained."""

import shutil
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from common import Batch, Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.cases import rotated
from helpers.oracle import CPU, hf_logp, random_examples
from helpers.runs import assert_identical, assert_same_gradients, assert_same_log, column, run, run_until, weights
from onepan.errors import UserError
from onepan.model.patches import Features
from onepan.weights import lazy

BATCH = Batch(random_examples(0), range(8), CPU)
TOKENS = ("<|im_end|>", "e")
VARIANTS = {
    "dora": ("llama", dict(dora=True), "lora_magnitude_vector"),
    "rslora": ("llama", dict(rslora=True), "lora_B"),
    "modules": ("llama", dict(lora_modules_to_save=("lm_head", "norm")), "model.norm.weight"),
    "tied modules": ("tied", dict(lora_modules_to_save="lm_head"), "embed_tokens.weight"),
    "tokens": ("llama", dict(lora_tokens=TOKENS), "lm_head.token_adapter"),
    "tied tokens": ("tied", dict(lora_tokens=TOKENS), "embed_tokens.token_adapter"),
}


def changes_of(saved, variant):
    family, changes, _ = VARIANTS[variant]
    return dict(model=saved(family), lora_r=2, lr=1e-2, merge=True, **changes)


@pytest.mark.parametrize("variant", VARIANTS)
def test_hf_peft_reads_what_was_trained(saved, flags_of, alone, variant, tmp_path):
    family, _, key = VARIANTS[variant]
    out = alone("sft", **changes_of(saved, variant))
    assert any(key in name for name in weights(out))
    hf = AutoPeftModelForCausalLM.from_pretrained(out, is_trainable=True)
    assert hf.peft_config["default"].use_rslora == (variant == "rslora")
    expected = hf_logp(hf, BATCH.branches)
    model = Model.load(Source(str(out)), ModelFlags())
    assert model.features == Features(True, True, True, True)
    (model(BATCH).logp.sum() + expected.sum()).backward()
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, hf)
    with model.adapter_off():
        torch.testing.assert_close(model(BATCH).logp, hf_logp(tiny.model(family), BATCH.branches), rtol=0, atol=5e-5)

    run("data_tools.export", out, out=tmp_path / "exported")
    run("data_tools.export", out, "--no-merge", out=tmp_path / "adapter")
    torch.testing.assert_close(weights(tmp_path / "adapter"), weights(out))
    for folder in (out / "merged", tmp_path / "exported"):
        merged = AutoModelForCausalLM.from_pretrained(folder)
        assert merged.config.tie_word_embeddings == (family == "tied")
        torch.testing.assert_close(hf_logp(merged, BATCH.branches), expected, rtol=0, atol=5e-5)
    run("sft", **flags_of("sft", model=out / "merged", max_steps=1), out=tmp_path / "next")
    assert column(tmp_path / "next", "loss", "initial_eval") == pytest.approx(column(out, "loss", "final_eval"), 1e-5)


@pytest.mark.parametrize(
    ("variant", "engine"), rotated([name for name in VARIANTS if name != "rslora"], ["fsdp", "zero3", "ddp", "zero2"])
)
def test_two_ranks_with_a_resume_equal_one_process(ranks, saved, flags_of, alone, variant, engine, tmp_path):
    changes = changes_of(saved, variant)
    ranks.run_until(1, "sft", **flags_of("sft", **changes, engine=engine), out=tmp_path)
    ranks.run("sft", **flags_of("sft", **changes, engine=engine), out=tmp_path)
    assert_same_log(tmp_path, alone("sft", **changes))
    torch.testing.assert_close(
        weights(tmp_path / "merged"), weights(alone("sft", **changes) / "merged"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("variant", ["modules", "tied modules", "tied tokens", "dora"])
def test_grpo_takes_the_model_without_its_adapter_as_reference(ranks, saved, flags_of, variant, monkeypatch, tmp_path):
    flags = flags_of("grpo", **changes_of(saved, variant), temperature=10)
    ranks.run("grpo", **flags | dict(engine="zero3" if "tied" in variant else "fsdp"), out=tmp_path / "adapter off")
    monkeypatch.setattr("recipes.grpo.re", SimpleNamespace(search=lambda *_: None))  # so that it loads a second model
    run("grpo", **flags, out=tmp_path / "second model")
    assert column(tmp_path / "second model", "kl")[-1] > 1e-5
    assert_same_log(tmp_path / "adapter off", tmp_path / "second model", ("loss", "kl"), rel=1e-3)


def test_an_adapter_is_continued_only_as_it_is(saved, flags_of, alone, tmp_path):
    with pytest.raises(UserError, match="--dora is for a new adapter"):
        run("sft", **flags_of("sft", model=alone("sft", **changes_of(saved, "rslora"))), dora=True, out=tmp_path)


def test_dora_leaves_the_base_weights_unread(saved):
    model = Model.load(Source(saved()), ModelFlags(lora_r=2, dora=True))
    assert all(isinstance(p, lazy.LazyParameter) for p in model.parameters() if not p.requires_grad)


@pytest.mark.parametrize(("family", "whole"), [("llama", ()), ("tied", ()), ("tied", ("lm_head",))])
def test_lora_learns_a_templates_new_tokens(flags_of, family, whole, tmp_path):
    tiny.save(tmp_path / "base", family, tiny.tokenizer(template=None))
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("im_", "turn_"))
    flags = flags_of("sft", model=tmp_path / "base", chat_template=tmp_path / "t.jinja", lora_r=2, lr=1e-2, merge=True)
    flags |= dict(lora_modules_to_save=whole) if whole else {}
    run("sft", **flags, out=tmp_path / "whole")
    run_until(1, "sft", **flags, out=tmp_path / "broken")
    run("sft", **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    batch = Batch([BATCH.examples[0].of([400, 5, 6, 401, 400])], [0], CPU)
    assert len(AutoTokenizer.from_pretrained(tmp_path / "whole")) == 402
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "whole" / "merged")
    rows = merged.lm_head.weight
    assert rows[:400].equal(tiny.model(family).lm_head.weight) != bool(whole)
    assert (rows[400] - rows[401]).abs().max() > 1e-2
    expected = hf_logp(merged, batch.branches)
    hf = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "whole")
    torch.testing.assert_close(hf_logp(hf, batch.branches), expected, rtol=0, atol=5e-5)
    ours = Model.frozen(Source(str(tmp_path / "whole" / "checkpoint-3")), ModelFlags())
    torch.testing.assert_close(ours(batch).logp, expected, rtol=0, atol=5e-5)


def test_an_adapter_on_the_hub_is_a_model(saved, flags_of, alone, tmp_path, monkeypatch):
    out, repository = alone("sft", **changes_of(saved, "rslora")), tmp_path / "hub" / "models--someone--adapter"
    shutil.copytree(out, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    flags = flags_of("sft", model="someone/adapter", cache_dir=tmp_path / "hub", merge=True)
    assert "continuing the adapter" in run("sft", **flags, out=tmp_path / "run")
    assert column(tmp_path / "run", "loss", "initial_eval") == pytest.approx(column(out, "loss", "final_eval"), 1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(dora=True), "--dora needs --lora-r"),
        (dict(lora_r=2, lora_tokens="<|nothing|>"), "has no token"),
        (dict(lora_r=2, lora_modules_to_save="lm_haed"), "has no module lm_haed"),
    ],
)
def test_refusals(flags_of, changes, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run("sft", **flags_of("sft", **changes), out=tmp_path)
