"""What a resume compares, what it lets change, and what a finished run exports."""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from common import Run, stored_run
from helpers import cases, templates, tiny
from helpers.chats import INPUTS
from helpers.runs import ROOT, assert_identical, column, jsonl, log, run, run_until, weights
from onepan.errors import UserError
from onepan.weights import model_files
from onepan.weights.rounding import rounded


@pytest.fixture
def flags(flags_of, tmp_path):
    return flags_of("sft", out=tmp_path / "run")


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.mark.parametrize("recipe", ["sft", "one_shot_em"])
@pytest.mark.parametrize("template", ["llama3_2", "gptoss"])
def test_a_run_keeps_its_date_for_templates_that_state_one(flags_of, template, recipe, tmp_path, monkeypatch):
    tokenizer = templates.tokenizer(template)
    model = tiny.save(tmp_path / "model", tok=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=1024)
    flags = flags_of(recipe, model=model, data=INPUTS / "dated-template-resume.jsonl", eval_data=None, global_batch=2)
    monkeypatch.setattr(stored_run, "_first_asked", lambda _: datetime.date(2019, 3, 4))
    run(recipe, **flags, out=tmp_path / "whole")
    run_until(1, recipe, **flags, out=tmp_path / "broken")
    monkeypatch.undo()
    printed = run(recipe, **flags, out=tmp_path / "broken")
    assert "checkpoint-1" in printed and "note:" not in printed
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    run(recipe, **flags, out=tmp_path / "today")
    assert column(tmp_path / "today", "loss") != column(tmp_path / "whole", "loss")


def test_a_changed_config_is_refused_but_a_moved_model_is_not(flags, tmp_path):
    run_until(1, "sft", **flags)
    flags["model"] = shutil.copytree(flags["model"], tmp_path / "moved")
    edit_json(flags["model"] / "config.json", lambda config: config | {"transformers_version": "9"})
    run_until(2, "sft", **flags)
    edit_json(flags["model"] / "config.json", lambda config: config | {"rms_norm_eps": 0.1})
    with pytest.raises(UserError, match=r"the config\.json of --model has changed.*--allow-change model$"):
        run("sft", **flags)


@pytest.mark.parametrize(
    ("file", "change"),
    [("tokenizer.json", {"normalizer": {"type": "Lowercase"}}), ("tokenizer_config.json", {"eos_token": "<s>"})],
)
def test_a_changed_tokenizer_is_refused(flags, file, change, tmp_path):
    flags["model"] = shutil.copytree(flags["model"], tmp_path / "model")
    run_until(1, "sft", **flags)
    edit_json(flags["model"] / file, lambda settings: settings | change)
    with pytest.raises(UserError, match="the tokenizer of --model has changed"):
        run("sft", **flags)


def test_a_changed_base_under_an_adapter_is_refused(flags, tmp_path):
    base = tiny.save(tmp_path / "base")
    run("sft", **flags | dict(model=base, out=tmp_path / "adapter"), lora_r=2)
    flags["model"] = tmp_path / "adapter"
    run_until(1, "sft", **flags)
    other = Path(tiny.save(tmp_path / "other", seed=1), "model.safetensors")
    Path(base, "model.safetensors").write_bytes(other.read_bytes())  # in place, so that the hard link changes too
    with pytest.raises(UserError, match="is an adapter for other weights than"):
        run("sft", **flags)


def test_a_flag_that_the_run_lacks_is_compared_with_its_default(flags):
    def forget(record):
        del record["settings"]["max_grad_norm"]
        return record

    run_until(1, "sft", **flags)
    edit_json(flags["out"] / "train_config.json", forget)
    with pytest.raises(UserError, match=r"--max-grad-norm was 1\.0, now 2\.0"):
        run("sft", **flags, max_grad_norm=2)
    assert "checkpoint-1" in run("sft", **flags)


def test_a_changed_recipe_gets_a_note(flags, tmp_path):
    mine = Path(shutil.copy(ROOT / "recipes" / "sft.py", tmp_path / "mine.py"))
    run_until(1, mine, **flags)
    mine.write_text(mine.read_text().replace("-out.logp /", "-2 * out.logp /"))
    assert "note: since this run last started, the recipe's file has changed" in run(mine, **flags)


def test_a_named_change_is_allowed_and_logged(flags, tmp_path):
    run_until(1, "sft", **flags)
    flags |= dict(lr=5e-4, data=jsonl(tmp_path / "other.jsonl", [{"prompt": "Q", "completion": "A"}]))
    with pytest.raises(UserError, match=r"run: --data has other content\. .* --allow-change data lr$"):
        run("sft", **flags, allow_change="lr")
    run_until(2, "sft", **flags, allow_change=["lr", "data"])
    assert "checkpoint-2" in run("sft", **flags)  # the change is now part of the run
    (line,) = log(flags["out"], "change")
    assert line["step"] == 1 and line["allowed"] == ["--data has other content", "--lr was 0.0001, now 0.0005"]
    assert column(flags["out"], "lr")[:2] == [1e-4, 5e-4]


def test_a_finished_run_is_exported_again_on_request(flags):
    flags["lora_r"] = 2
    run("sft", **flags)
    before, trained = log(flags["out"], None), weights(flags["out"])
    run("sft", **flags, merge=True)
    assert AutoModelForCausalLM.from_pretrained(flags["out"] / "merged").dtype == torch.float32
    run("sft", **flags, merge=True, export_dtype="bf16")
    assert {tensor.dtype for tensor in weights(flags["out"] / "merged").values()} == {torch.bfloat16}
    assert all(value.equal(rounded(trained[name], value.dtype, name)) for name, value in weights(flags["out"]).items())
    assert log(flags["out"], None) == before and (flags["out"] / "DONE").exists()
    assert "is finished" in run("sft", **flags, merge=True, export_dtype="bf16")
    shutil.rmtree(flags["out"] / "merged")
    run("sft", **flags, merge=True, export_dtype="bf16")
    assert weights(flags["out"] / "merged")
    inner = flags | dict(out=flags["out"] / "second")
    run("sft", **inner)
    run("sft", **inner, merge=True)
    assert weights(inner["out"] / "merged")


def test_extending_without_merge_leaves_no_stale_merged_model(flags):
    run("sft", **flags, lora_r=2, merge=True)
    merged = weights(flags["out"] / "merged")
    run("sft", **flags | dict(max_steps=4), lora_r=2, merge=False)
    assert not (flags["out"] / "merged").exists() and weights(flags["out"] / "merged-step-3").keys() == merged.keys()


@pytest.mark.parametrize("sharded_first", [False, True])
def test_a_second_export_leaves_no_weights_of_the_first(flags, sharded_first, monkeypatch):
    for steps, is_sharded in ((1, sharded_first), (2, not sharded_first)):
        monkeypatch.setattr(model_files, "SHARD_BYTES", 60_000 if is_sharded else 10**9)
        run("sft", **flags | dict(max_steps=steps))
        assert (flags["out"] / "model.safetensors").exists() != is_sharded
        assert (flags["out"] / "model.safetensors.index.json").exists() == is_sharded
    exported = AutoModelForCausalLM.from_pretrained(flags["out"]).state_dict()
    assert all(torch.equal(exported[name], value) for name, value in weights(flags["out"] / "checkpoint-2").items())


@pytest.mark.parametrize("inside", ["run", "runs/first", "."])
@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_a_run_inside_its_data_folder_resumes(flags_of, pairs, recipe, inside, tmp_path):
    shutil.copy(pairs, tmp_path)
    flags = flags_of(recipe, data=tmp_path, out=tmp_path / inside)
    run_until(1, recipe, **flags)
    printed = run(recipe, **flags)
    assert "checkpoint-1" in printed and "note:" not in printed
    assert "is finished" in run(recipe, **flags)


def test_grpo_has_a_reference_for_a_base_model_that_gets_new_markers(flags_of, tmp_path):
    (tmp_path / "t.jinja").write_text(tiny.CHATML.replace("im_", "turn_"))
    flags = flags_of("grpo", model=tiny.save(tmp_path / "base", tok=tiny.tokenizer(template=None)))
    run("grpo", **flags, chat_template=tmp_path / "t.jinja", out=tmp_path / "run")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run").config.vocab_size > tiny.VOCAB
    kl = column(tmp_path / "run", "kl")
    assert kl[0] == pytest.approx(0, abs=1e-9) and kl[-1] > 1e-7


@pytest.mark.parametrize("wrong", [dict(lora_alpha=-3, lora_r=2), dict(lr_floor=1.0)], ids=str)
def test_impossible_flags_are_refused(flags, wrong):
    with pytest.raises(UserError, match=r"--lora-alpha must be at least 0|--lr-floor 1\.0 is above"):
        run("sft", **flags, **wrong)


def test_numpy_metrics_and_nan_are_logged_as_json(flags, monkeypatch):
    more = {"a": np.float32(0.5), "b": np.int64(2), "c": np.arange(2), "expert_load": [[float("nan"), 1.0]]}
    plain = Run.log
    monkeypatch.setattr(Run, "log", lambda self, **metrics: plain(self, **metrics, **more))
    run("sft", **flags)
    assert "NaN" not in (flags["out"] / "train_log.jsonl").read_text()
    assert [log(flags["out"])[0][name] for name in more] == [0.5, 2, [0, 1], [[None, 1.0]]]


@pytest.mark.parametrize("recipe", cases.RECIPES)
def test_a_dry_run_writes_nothing_to_out(flags_of, recipe, tmp_path):
    run(recipe, **flags_of(recipe), dry_run=True, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", [*cases.RECIPES[1:], "data_tools.generate", "data_tools.evaluate"])
def test_template_options_reach_the_template(flags_of, pairs, recipe, tmp_path):
    template = "{{ raise_exception('it is ' ~ mood) if mood is defined and 'onepan' not in messages[0].content }}"
    model = tiny.save(tmp_path / "model", tok=tiny.tokenizer(template=template + tiny.CHATML))
    flags = flags_of(recipe) if recipe in cases.RECIPES else dict(data=pairs)
    flags |= dict(template="chat") if "evaluate" in recipe else {}
    with pytest.raises(UserError, match="it is calm"):
        run(recipe, **flags | dict(model=model), chat_template_kwargs='{"mood": "calm"}', out=tmp_path / "out")
