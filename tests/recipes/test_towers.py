"""Models that ship with a vision tower train on text, and are exported whole."""

import json
from functools import cache

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from common import Batch, Model, Source
from common.flags import ModelFlags
from common.models.patches import Features
from helpers import tiny
from helpers.oracle import CPU, random_examples, stock_logp
from helpers.runs import assert_same_gradients, assert_same_log, column, run, weights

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
def test_the_tree_equals_the_stock_class(shipped, family):
    model, lm = Model.load(Source(shipped(family)), ModelFlags()), tiny.model(family)
    assert model.features == Features(True, True, True, True) and type(model.base) is type(lm)
    found, expected = model(BATCH).logp, stock_logp(lm, BATCH.branches)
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
    trained = PeftModel.from_pretrained(base, out) if lora_r else type(base).from_pretrained(out)
    expected = stock_logp(trained, BATCH.branches)
    for folder in folders + [out / "checkpoint-3"] * (not lora_r):
        assert json.loads((folder / "config.json").read_text())["architectures"] == [type(base).__name__]
        assert (folder / "preprocessor_config.json").read_text() == '{"do_resize": false}'
        found = stock_logp(AutoModelForImageTextToText.from_pretrained(folder), BATCH.branches)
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


def test_an_adapter_for_the_text_class_goes_on_that(shipped, tmp_path):
    lora = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    stock = get_peft_model(AutoModelForCausalLM.from_pretrained(shipped("qwen3_5")), lora)
    stock.peft_config["default"].base_model_name_or_path = shipped("qwen3_5")
    stock.save_pretrained(tmp_path)
    found = Model.frozen(Source(str(tmp_path)), ModelFlags())(BATCH).logp
    torch.testing.assert_close(found, stock_logp(stock, BATCH.branches), rtol=1e-4, atol=1e-4)
