"""A checkpoint is a model: for Hugging Face readers, for every recipe and tool, and for the export tool."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from compat.stored_runs import FORMAT_1, SHARED
from helpers import tiny
from helpers.cases import RECIPES, rotated
from helpers.runs import ROOT, column, log, run, run_until, weights
from onepan.errors import Failure, UserError

IDS = torch.arange(10, 30)[None]


def logits(folder, kind=AutoModelForCausalLM):
    return kind.from_pretrained(folder, dtype=torch.float32)(IDS).logits


def assert_same_weights(a, b):
    assert weights(a)
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=1e-6)


@pytest.mark.parametrize(("recipe", "lora_r"), rotated(RECIPES, [0, 2], start=1))
def test_a_recipe_starts_from_a_checkpoint_where_the_run_ended(flags_of, alone, recipe, lora_r, tmp_path):
    changes = dict(lora_r=lora_r, lr=1e-2, merge=bool(lora_r))
    first = alone(recipe, **changes)
    run(recipe, **flags_of(recipe, model=first / "checkpoint-3", max_steps=1, lora_r=0), out=tmp_path / "next")
    name = "nll" if recipe == "dpo" else "loss"  # its loss is relative to the starting model
    if recipe not in ("kto", "self_distill"):  # and so are all of their metrics
        ended = column(first, name, "final_eval")
        assert column(tmp_path / "next", name, "initial_eval") == pytest.approx(ended, rel=1e-4)
    assert column(first, name, "initial_eval") != pytest.approx(column(first, name, "final_eval"), rel=1e-3)

    run("data_tools.export", first, out=tmp_path / "model")
    merged = first / "merged" if (first / "merged").exists() else first
    assert (merged / "config.json").exists()
    kind = AutoModelForSequenceClassification if recipe == "reward_model" else AutoModelForCausalLM
    torch.testing.assert_close(logits(tmp_path / "model", kind), logits(merged, kind), atol=1e-4, rtol=0)
    if not lora_r:
        torch.testing.assert_close(logits(first / "checkpoint-3", kind), logits(first, kind))
    if recipe == "seminat_fsdp":
        asked = dict(prompt="Say", max_new_tokens=8)
        folders = (first, first / "checkpoint-3", tmp_path / "model")
        assert len({run(recipe, model=folder, **asked) for folder in folders}) == 1


def test_a_checkpoint_holds_each_weight_once(alone):
    folder = alone("sft") / "checkpoint-3"
    size = sum(tensor.nbytes for tensor in weights(alone("sft")).values())
    assert 3 * size < sum(path.stat().st_size for path in folder.rglob("*.safetensors")) < 3.1 * size
    assert {path.suffix for path in folder.rglob("*.*")} == {".safetensors", ".json", ".jinja"}


@pytest.mark.parametrize("lora_r", [0, 2])
def test_the_tools_take_a_checkpoint(alone, lora_r, pairs, tmp_path):
    first = alone("sft", lora_r=lora_r, lr=1e-2, merge=bool(lora_r))
    folders = {"checkpoint": first / "checkpoint-3", "export": first / "merged" if lora_r else first}
    answers = [run("data_tools.generate", model=folder, prompt="Say", max_new_tokens=6) for folder in folders.values()]
    assert answers[0] == answers[1]
    assert "accuracy" in run("data_tools.evaluate", models=folders["checkpoint"], data=pairs, max_new_tokens=2)
    tiny.tokenizer(380).save_pretrained(tmp_path / "other")
    for name, folder in folders.items():
        run("data_tools.swap_tokenizer", model=folder, tokenizer=tmp_path / "other", method="mean", out=tmp_path / name)
    assert_same_weights(tmp_path / "checkpoint", tmp_path / "export")


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", dict(target_modules="all-linear", use_dora=True)),
        ("llama", dict(target_modules=["q_proj", "embed_tokens"], modules_to_save=["lm_head"], use_rslora=True)),
        ("tied", dict(target_modules=["lm_head"])),
        ("gpt2", dict(target_modules=["c_attn"], fan_in_fan_out=True, bias="all")),
        ("mixtral", dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_merged_export_gives_the_logits_of_hf_peft(saved, family, options, tmp_path):
    lm = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(saved(family)), peft.LoraConfig(r=2, **options))
    for parameter in lm.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    lm.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    run("data_tools.export", tmp_path / "adapter", out=tmp_path / "model")
    torch.testing.assert_close(logits(tmp_path / "model"), lm.eval()(IDS).logits, atol=2e-4, rtol=0)
    assert (logits(tmp_path / "model") - logits(saved(family))).abs().max() > 0.1


def test_an_export_in_another_dtype_and_of_the_adapter_alone(alone, tmp_path):
    first = alone("sft", lora_r=2, lr=1e-2, merge=True)
    run("data_tools.export", first / "checkpoint-3", dtype="bf16", out=tmp_path / "half")
    torch.testing.assert_close(
        weights(tmp_path / "half"), {k: x.bfloat16() for k, x in weights(first / "merged").items()}
    )
    assert json.loads((tmp_path / "half" / "config.json").read_text())["dtype"] == "bfloat16"
    run("data_tools.export", first, merge=False, out=tmp_path / "adapter")
    assert_same_weights(tmp_path / "adapter", first)


def test_the_export_tool_names_what_is_wrong(alone, tmp_path):
    damaged = shutil.copytree(alone("sft") / "checkpoint-3", tmp_path / "damaged")
    path = next(damaged.glob("model-*.safetensors"))
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    for message, folder, out in [
        ("truncated or changed", damaged, "a"),
        ("is no model", tmp_path, "b"),
        ("is not a folder", tmp_path / "nothing", "c"),
        ("already exists", alone("sft"), "damaged"),
    ]:
        with pytest.raises(Failure, match=message):
            run("data_tools.export", folder, out=tmp_path / out)
    assert [path.name for path in tmp_path.iterdir()] == ["damaged"]


@pytest.mark.parametrize("name", FORMAT_1)
def test_a_format_1_run_exports_as_the_model_that_it_resumes_with(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "compat" / "format1", tmp_path / "copy"))
    recipe, flags = FORMAT_1[name]
    run("data_tools.export", name, out="exported")
    merge = "lora_r" in flags or None
    run(recipe, **SHARED | flags | dict(engine="ddp", max_steps=2, merge=merge), out=name)  # no update is left
    expected = tmp_path / "copy" / name / ("merged" if merge else "")
    torch.testing.assert_close(logits("exported"), logits(expected))
    assert not logits("exported").allclose(logits("model"), atol=1e-3)
    assert AutoTokenizer.from_pretrained("exported").chat_template
    if recipe == "seminat_fsdp":
        assert len({run(recipe, model=folder, prompt="Say", max_new_tokens=8) for folder in ("exported", name)}) == 1


def test_a_format_1_run_needs_the_model_that_it_started_from(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "compat" / "format1", tmp_path / "copy"))
    with pytest.raises(UserError, match="not the model that this run started from"):
        run("data_tools.export", "sft_lora", model=saved(), out="exported")
    shutil.move("model", "moved")
    run("data_tools.export", "sft_lora/checkpoint-2", model="moved", out="exported")
    assert weights("exported").keys() == weights("moved").keys()


@pytest.mark.parametrize("recipe", RECIPES)
def test_merge_needs_an_adapter(flags_of, recipe, tmp_path):
    with pytest.raises(UserError, match="--merge needs --lora-r"):
        run(recipe, **flags_of(recipe, lora_r=0), merge=True, out=tmp_path)


def test_one_shot_em_offers_the_published_folders(flags_of, tmp_path):
    run_until(1, "one_shot_em", **flags_of("one_shot_em"), save_steps=2, out=tmp_path)
    run("one_shot_em", **flags_of("one_shot_em"), save_steps=2, out=tmp_path)
    for ours, published in (("step-2", "step_2"), ("", "final")):
        assert (tmp_path / ours / "model.safetensors").samefile(tmp_path / published / "model.safetensors")
        assert logits(tmp_path / published).equal(logits(tmp_path / ours))
        assert AutoTokenizer.from_pretrained(tmp_path / published).chat_template
    assert len(log(tmp_path)) == 3 and not (tmp_path / "final" / "train_config.json").exists()


def test_a_folder_of_the_published_script_stays(flags_of, tmp_path):
    before = weights(tiny.save(tmp_path / "final", "qwen3"))
    assert "final is not from this run" in run("one_shot_em", **flags_of("one_shot_em", max_steps=1), out=tmp_path)
    torch.testing.assert_close(weights(tmp_path / "final"), before)


def test_a_reward_model_in_the_older_file_format_keeps_its_head(flags_of, alone, tmp_path):
    first = alone("reward_model")
    shutil.copytree(first, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors", "checkpoint-*"))
    torch.save(weights(first), tmp_path / "model" / "pytorch_model.bin")
    run("reward_model", **flags_of("reward_model", model=tmp_path / "model", max_steps=1), out=tmp_path / "out")
    assert column(tmp_path / "out", "loss", "initial_eval") == pytest.approx(column(first, "loss", "final_eval"))


def test_an_export_of_an_export_keeps_the_recipes_own_files(alone, tmp_path):
    run("data_tools.export", alone("seminat_fsdp"), out=tmp_path / "a")
    shutil.copytree(alone("seminat_fsdp"), tmp_path / "b", ignore=shutil.ignore_patterns("checkpoint-*"))
    for name in "ab":
        run("data_tools.export", tmp_path / name, out=tmp_path / f"{name}2")
    folders = [alone("seminat_fsdp"), tmp_path / "a2", tmp_path / "b2"]
    assert len({run("seminat_fsdp", model=folder, prompt="Say", max_new_tokens=8) for folder in folders}) == 1


def test_a_run_whose_export_is_merged_anyway_stays_finished(flags_of, alone):
    changes = dict(lora_r=2, lr=1e-2, merge=True)
    assert "is finished" in run(
        "reward_model", **flags_of("reward_model", **changes), out=alone("reward_model", **changes)
    )
