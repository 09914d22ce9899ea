"""Models that ship with a vision tower train on text, and are exported whole."""

import json
import shutil
from functools import cache

import numpy as np
import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from common import Batch, Example, Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.oracle import CPU, hf_logp, random_examples
from helpers.runs import assert_same_gradients, assert_same_log, column, run, weights
from onepan.errors import UserError
from onepan.model.patches import Features
from onepan.tree.example import branch

FAMILIES = ["qwen3_5", "gemma3", "gemma4", "mistral3"]
BATCH = Batch(random_examples(0), range(8), CPU)


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    @cache
    def get(family):
        folder = tmp_path_factory.mktemp(family)
        (folder / "preprocessor_config.json").write_text('{"do_resize": false}')
        return tiny.save(folder, family)

    return get


def is_text(key):
    return "language_model" in key or "lm_head" in key


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tree_equals_the_hf_class(shipped, family):
    model, lm = Model.load(Source(shipped(family)), ModelFlags()), tiny.model(family)
    assert model.features == Features(True, True, True, True) and type(model.base) is type(lm)
    found, expected = model(BATCH).logp, hf_logp(lm, BATCH.branches)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=5e-5)
    (found.sum() + expected.sum()).backward()
    assert_same_gradients({name: p.grad for name, p in model.base.named_parameters()}, lm, rel=1e-4)


@pytest.mark.parametrize("lora_r", [0, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_export_is_whole_and_only_its_text_part_has_changed(shipped, flags_of, family, lora_r, tmp_path):
    out, original = tmp_path / "run", weights(shipped(family))
    changes = dict(model=shipped(family), lora_r=lora_r, merge=bool(lora_r), weight_decay=0.1, lr=1e-3)
    run("sft", **flags_of("sft", **changes), out=out)
    run("data_tools.export", out, out=tmp_path / "exported")
    folders = [out / "merged" if lora_r else out, tmp_path / "exported"]
    for folder in folders:
        exported = weights(folder)
        changed = [key for key in original if not exported[key].equal(original[key])]
        assert exported.keys() == original.keys() and changed and all(map(is_text, changed))
    assert not all(map(is_text, original))
    base = AutoModelForImageTextToText.from_pretrained(shipped(family))
    if lora_r and family == "mistral3":  # which AutoModelForCausalLM does not know
        trained = PeftModel.from_pretrained(base, out)
    else:
        trained = (AutoPeftModelForCausalLM if lora_r else type(base)).from_pretrained(out)
    expected = hf_logp(trained, BATCH.branches)
    for folder in folders + [out / "checkpoint-3"] * (not lora_r):
        assert json.loads((folder / "config.json").read_text())["architectures"] == [type(base).__name__]
        assert (folder / "preprocessor_config.json").read_text() == '{"do_resize": false}'
        found = hf_logp(AutoModelForImageTextToText.from_pretrained(folder), BATCH.branches)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "recipe", "engine"),
    [
        *zip(FAMILIES, ["grpo", "dpo", "distill", "grpo"], ["fsdp", "zero3", "zero2", "ddp"]),
        *(("qwen3_5", "reward_model", "zero3"), ("gemma3", "reward_model", "fsdp")),
    ],
)
def test_two_ranks_equal_one_process(ranks, shipped, flags_of, alone, family, recipe, engine, tmp_path):
    changes = dict(model=shipped(family), max_steps=2)
    ranks.run(recipe, **flags_of(recipe, **changes, engine=engine), gradient_checkpointing=True, out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, **changes), rel=1e-3)
    assert min(column(tmp_path, "grad_norm")) > 0


def hf_adapter(folder, out, auto_class, targets="all-linear", **options):
    lora = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    hf = get_peft_model(auto_class.from_pretrained(folder), lora)
    hf.peft_config["default"].base_model_name_or_path = folder
    hf.save_pretrained(out, save_embedding_layers=False, **options)
    return hf_logp(hf, BATCH.branches)


@pytest.mark.parametrize(
    ("family", "auto_class", "options"),
    [
        ("qwen3_5", AutoModelForCausalLM, {}),
        ("qwen3_5", AutoModelForCausalLM, dict(safe_serialization=False)),
        ("qwen3_5", AutoModelForImageTextToText, {}),
        ("qwen3_5", AutoModelForImageTextToText, dict(safe_serialization=False)),
        ("mistral3", AutoModelForImageTextToText, dict(targets=["lm_head"])),
    ],
)
def test_an_adapter_goes_on_the_class_that_it_was_made_for(shipped, family, auto_class, options, tmp_path):
    expected = hf_adapter(shipped(family), tmp_path, auto_class, **options)
    found = Model.frozen(Source(str(tmp_path)), ModelFlags())(BATCH).logp
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_an_adapter_whose_weights_find_no_place_is_refused(shipped, saved, tmp_path):
    hf_adapter(shipped("gemma3"), tmp_path, AutoModelForCausalLM, ["down_proj"])
    with pytest.raises(UserError, match=r"weights are for layers that .* lacks"):
        Model.frozen(Source(str(tmp_path), on_base=saved("llama")), ModelFlags())


@pytest.mark.parametrize("lora_r", [0, 2])
def test_files_that_have_lost_their_tower_train_as_text(shipped, flags_of, alone, lora_r, tmp_path):
    shutil.copytree(shipped("qwen3_5"), tmp_path / "model")
    text = {key: tensor for key, tensor in weights(shipped("qwen3_5")).items() if is_text(key)}
    save_file(text, tmp_path / "model" / "model.safetensors", {"format": "pt"})
    changes = dict(lora_r=lora_r, merge=bool(lora_r))
    run("sft", **flags_of("sft", model=tmp_path / "model", **changes), out=tmp_path / "run")
    assert_same_log(tmp_path / "run", alone("sft", model=shipped("qwen3_5"), **changes))


@pytest.mark.parametrize(("family", "quantize"), [("gemma4", None), ("qwen3_5", "nf4")])
def test_an_adapter_with_new_tokens_is_one_model_for_every_reader(flags_of, family, quantize, tmp_path):
    """Gemma 4 has a further table with a row for each token."""
    tiny.save(tmp_path / "base", family, tiny.tokenizer(template=None))
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("im_", "turn_"))
    changes = dict(model=tmp_path / "base", chat_template=tmp_path / "t.jinja", lora_r=2, lr=1e-2, merge=True)
    run("sft", **flags_of("sft", **changes, **({"quantize": quantize} if quantize else {})), out=tmp_path / "run")
    batch = Batch([Example.of([400, 5, 6, 401, 400, 7])], [0], CPU)
    found = Model.frozen(Source(str(tmp_path / "run")), ModelFlags())(batch).logp
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "run" / "merged")
    for hf in (merged, AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run")):
        torch.testing.assert_close(found, hf_logp(hf, batch.branches), rtol=0, atol=1e-4)


def test_a_swap_that_only_renumbers_leaves_gemma_4_as_it_was(tmp_path):
    tiny.save(tmp_path / "base", "gemma4", image_token_id=399, tok=tiny.tokenizer())
    tiny.tokenizer().save_pretrained(tmp_path / "other")
    described = json.loads((tmp_path / "other" / "tokenizer.json").read_text())
    new_id = np.r_[:10, 399:9:-1]
    described["model"]["vocab"] = {token: int(new_id[n]) for token, n in described["model"]["vocab"].items()}
    (tmp_path / "other" / "tokenizer.json").write_text(json.dumps(described))
    run("data_tools.swap_tokenizer", model=tmp_path / "base", tokenizer=tmp_path / "other", out=tmp_path / "swapped")
    old, new = (AutoModelForImageTextToText.from_pretrained(tmp_path / name) for name in ("base", "swapped"))
    assert new.config.image_token_id == 10
    row = np.arange(10, 40)
    torch.testing.assert_close(hf_logp(new, [branch(new_id[row])]), hf_logp(old, [branch(row)]))
