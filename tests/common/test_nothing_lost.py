"""A run never ends well with another model than the user thinks, and never destroys what it cannot make again."""

import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from peft import AutoPeftModelForCausalLM

from common import Run, cli
from helpers import cases, tiny
from helpers.runs import (
    ROOT,
    assert_identical,
    at_step,
    column,
    each_step_takes,
    jsonl,
    log,
    run,
    run_until,
    track_runs,
    weights,
    words,
)
from onepan.errors import Failure, UserError
from recipes import grpo, sft


@pytest.fixture
def flags(flags_of, tmp_path):
    return flags_of("sft", out=tmp_path / "run")


def checkpoints(out):
    return sorted(int(path.name.split("-")[1]) for path in out.glob("checkpoint-*"))


def assert_equal(a, b):
    torch.testing.assert_close(weights(a), weights(b), rtol=0, atol=0)


def copy_of(folder, *replacements, recipe="sft"):
    code = (ROOT / "recipes" / f"{recipe}.py").read_text()
    for old, new in replacements:
        assert old in code
        code = code.replace(old, new)
    (folder / "mine.py").write_text(code)
    return folder / "mine.py"


def test_a_flag_that_is_not_typed_takes_the_stored_value(flags, tmp_path):
    flags |= dict(betas=(0.8, 0.9), lora_r=2, lora_targets=["q_proj"], gradient_checkpointing=True, dtype="bf16")
    run("sft", **flags | dict(out=tmp_path / "whole"))
    run_until(1, "sft", **flags)
    assert "--lr=0.0001" in run("sft", out=flags["out"])
    assert_identical(flags["out"], tmp_path / "whole")
    run("sft", out=flags["out"], epochs=3)  # in place of the stored --max-steps
    assert log(flags["out"])[-1]["step"] == 6
    with pytest.raises(UserError, match="--global-batch was 6, now 20"):
        run("sft", out=flags["out"], batch_size=5)


def test_a_copy_that_derives_a_flag_does_not_derive_it_twice(flags, tmp_path):
    derived = "    def __post_init__(self):\n        self.eps *= 2\n"
    mine = copy_of(tmp_path, ('    """A copy\'s own flags go here."""\n', derived))
    run_until(1, mine, **flags)
    assert "checkpoint-1" in run(mine, **flags)


@pytest.mark.parametrize("start", ["", "best"])
def test_an_adapter_keeps_a_base_that_is_extended_and_pruned(flags, start, tmp_path):
    first = flags | dict(out=tmp_path / "a", keep_best="loss", keep=1, eval_steps=1, lr=1e-3)
    second = flags | dict(model=tmp_path / "a" / start, lora_r=2, lr=1e-2)
    run("sft", **first)
    run("sft", **second | dict(out=tmp_path / "expected"), merge=True)
    run_until(1, "sft", **second)
    run("sft", **first | dict(max_steps=6))
    assert 3 not in checkpoints(tmp_path / "a")
    assert "is still the adapter's base" in run("sft", **second)
    with pytest.raises(UserError, match=r"is finished, but .* has changed.*--overwrite"):
        run("sft", **second)
    shutil.rmtree(tmp_path / "a")

    hf = AutoPeftModelForCausalLM.from_pretrained(flags["out"]).merge_and_unload()
    torch.testing.assert_close(hf.state_dict(), weights(tmp_path / "expected" / "merged"))
    run("sft", **second, merge=True)
    run("data_tools.export", flags["out"], merge=False, out=tmp_path / "adapter")
    moved = flags["out"].rename(tmp_path / "moved")
    run("data_tools.export", moved, out=tmp_path / "exported")
    assert_equal(moved / "merged", tmp_path / "expected" / "merged")
    shutil.rmtree(moved)
    run("data_tools.export", tmp_path / "adapter", out=tmp_path / "later")
    for name in ("exported", "later"):
        assert_equal(tmp_path / name, tmp_path / "expected" / "merged")


def test_a_base_is_copied_where_it_cannot_be_linked(flags, alone, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    run("sft", **flags | dict(model=alone("sft")), lora_r=2)
    assert_equal(flags["out"] / "base", alone("sft"))


def test_a_frozen_weight_that_a_recipe_changes_goes_into_the_adapter(flags, tmp_path):
    loaded = "    model = Model.load(encoder.source, cfg)\n"
    mine = copy_of(tmp_path, (loaded, loaded + "    model.base.model.norm.weight.data.mul_(2)\n"))
    run(mine, **flags, lora_r=2, merge=True, dtype="bf16")
    hf = AutoPeftModelForCausalLM.from_pretrained(flags["out"])
    assert (hf.base_model.model.model.norm.weight == 2).all()
    assert (weights(flags["out"] / "merged")["model.norm.weight"] == 2).all()


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("recipe", ["sft", "dpo", "reward_model", "seminat_fsdp"])
def test_diverged_weights_end_in_an_error(flags_of, recipe, steps, tmp_path):
    with pytest.raises(Failure, match=r"diverged by step \d.*lower --lr"):
        run(recipe, **flags_of(recipe, lr=1e12, max_steps=steps, eval_data=None), out=tmp_path)
    assert not (tmp_path / "DONE").exists() and not weights(tmp_path) and not checkpoints(tmp_path)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_the_last_healthy_checkpoint_stays(ranks, flags, engine):
    flags |= dict(save_steps=1, keep=1, engine=engine, max_steps=9, schedule="constant")
    ranks.run_until(2, "sft", **flags)
    with pytest.raises(Failure, match="diverged by step 3"):
        ranks.run("sft", **flags | dict(lr=1e12), allow_change="lr")
    assert checkpoints(flags["out"]) == [2]


@pytest.mark.parametrize("lora", [{}, dict(lora_r=2, lora_modules_to_save="norm")])
def test_an_fp16_export_with_infinities_is_refused(flags, lora, tmp_path):
    lm = tiny.model()
    lm.model.norm.weight.data[0] = 1e5
    lm.save_pretrained(tiny.save(tmp_path / "large"))
    with pytest.raises(UserError, match=r"norm.* does not fit fp16"):
        run("sft", **flags | dict(model=tmp_path / "large"), **lora, export_dtype="fp16")
    with pytest.raises(UserError, match="does not fit fp16"):
        run("data_tools.export", flags["out"], dtype="fp16", out=tmp_path / "exported")
    assert not weights(flags["out"]) and not weights(tmp_path / "exported") and checkpoints(flags["out"]) == [3]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (dict(mask_cut_off=True), "every sample is cut off, so raise --max-new-tokens 5"),
        (dict(reward=f"{cases.REWARDS}:constant", stop_strings=["e", "t", " "]), "tied, at a mean reward of 0.7"),
        (dict(reward=f"{cases.REWARDS}:never", stop_strings=["e", "t", " "]), "None for every sample"),
    ],
)
def test_grpo_that_learns_nothing_stops_early_with_the_cause(flags_of, changes, cause, tmp_path):
    with pytest.raises(UserError, match=f"nothing was learned in 10 rollouts: .*{cause}"):
        run("grpo", **flags_of("grpo", max_steps=100, **changes), out=tmp_path)
    assert len(log(tmp_path)) == 18 and not (tmp_path / "DONE").exists()


def test_one_rollout_without_any_reward_counts_as_tied(flags_of, tmp_path):
    run("grpo", **flags_of("grpo", reward=f"{cases.REWARDS}:not_at_step_1", updates_per_rollout=1), out=tmp_path)
    assert [reward is None for reward in column(tmp_path, "reward")] == [False, True, False]
    assert column(tmp_path, "tied_share")[1] == 1 and (tmp_path / "DONE").exists()
    assert grpo.Config.max_new_tokens == 1024


def test_an_edited_copy_is_refused_and_the_folder_keeps_each_source(flags, tmp_path):
    mine, out = copy_of(tmp_path), flags["out"]
    run(mine, **flags, lora_r=2, merge=True, save_steps=1)
    first = mine.read_text()
    assert (out / "source" / "mine.py").read_text() == first and "is finished" in run(mine, **flags)
    copy_of(tmp_path, ("-out.logp /", "-2 * out.logp /"))
    with pytest.raises(UserError, match=r"the recipe's file has changed.*--overwrite"):
        run(mine, **flags)
    run(mine, **flags | dict(max_steps=4))
    assert (out / "source" / "mine-until-step-3.py").read_text() == first

    (out / "notes.json").write_text("{}")
    run(mine, **flags | dict(max_steps=2), overwrite=True)
    run(mine, **flags | dict(max_steps=2, out=tmp_path / "fresh"))
    assert_identical(out, tmp_path / "fresh")
    left, fresh = ({str(path.relative_to(top)) for path in top.rglob("*")} for top in (out, tmp_path / "fresh"))
    assert left == fresh | {"notes.json"} and (out / "source" / "mine.py").read_text() == mine.read_text()


def test_an_edited_module_beside_the_copy_counts_too(flags, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_scale.py").write_text("SCALE = 1\n")
    mine = copy_of(tmp_path, ("import math\n", "import math\nfrom my_scale import SCALE\n"))
    run(mine, **flags)
    (tmp_path / "my_scale.py").write_text("SCALE = 2\n")
    with pytest.raises(UserError, match=r"my_scale\.py has changed"):
        run(mine, **flags)


def test_an_upgrade_of_a_shipped_recipe_leaves_a_run_finished_but_an_edit_does_not(flags):
    run("sft", **flags)
    path = flags["out"] / "train_config.json"
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record | {"recipe_file": "other", "onepan": "older"}))
    assert "is finished" in run("sft", **flags)
    path.write_text(json.dumps(record | {"recipe_file": "other"}))
    with pytest.raises(UserError, match="--overwrite"):
        run("sft", **flags)


def test_overwrite_resumes_its_own_command_and_deletes_nothing_too_early(flags):
    run("sft", **flags)
    with pytest.raises(UserError, match="--overwrite would delete --model"):
        run("sft", **flags | dict(model=flags["out"] / "checkpoint-3"), overwrite=True)
    with pytest.raises(UserError, match="--lora-targets"):
        run("sft", **flags, lora_r=2, lora_targets="typo", overwrite=True)
    assert "is finished" in run("sft", **flags)
    run_until(1, "sft", **flags, overwrite=True)
    assert "checkpoint-1" in run("sft", **flags, overwrite=True)
    assert "resuming" not in run("sft", **flags, overwrite=True)


@pytest.mark.parametrize(("value", "message"), [({"a": [{1: 2}]}, r"run.state\['x'\]\['a'\].* key 1"), ({3}, "a set")])
def test_state_that_a_resume_would_change_is_refused_at_the_save(flags, value, message, monkeypatch):
    made = track_runs(monkeypatch)
    monkeypatch.setattr(Run, "save_due", at_step(1, lambda: made[-1].state.update(x=value)))
    with pytest.raises(UserError, match=message):
        run("sft", **flags)


def test_tuples_in_the_state_come_back_as_tuples(flags, monkeypatch):
    made = track_runs(monkeypatch)
    state, found = {"x": [(1, ("a", None)), [2.5]]}, []
    monkeypatch.setattr(Run, "save_due", at_step(1, lambda: made[-1].state.update(state)))
    run("sft", **flags)
    monkeypatch.setattr(Run, "save_due", at_step(4, lambda: found.append(made[-1].state)))
    run("sft", **flags | dict(max_steps=4))
    assert found == [state]


@pytest.mark.parametrize("change", [dict(quantize="nf4"), dict(dtype="bf16")], ids=str)
def test_dpo_computes_its_reference_again_in_other_arithmetic(flags_of, change, tmp_path, monkeypatch):
    flags = flags_of("dpo", lora_r=2, nll_coef=0, out=tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "resume", lambda *_: 1 / 0)
        run("dpo", **flags)
    assert (tmp_path / "reference.logp").exists()
    run("dpo", **flags | change)
    assert column(tmp_path, "margin", "initial_eval") == [0]


def test_a_run_saves_every_half_hour(flags, monkeypatch):
    each_step_takes(11 * 60, monkeypatch)
    run("sft", **flags | dict(max_steps=7), keep=9)
    assert checkpoints(flags["out"]) == [3, 6, 7]


@pytest.mark.parametrize("recipe", ["sft", "reward_model"])
def test_a_checkpoint_without_its_training_folder_exports_but_does_not_restart(flags_of, recipe, tmp_path):
    flags, out = flags_of(recipe, lora_r=2, out=tmp_path / "run"), tmp_path / "run"
    run(recipe, **flags)
    run("data_tools.export", out, out=tmp_path / "expected")
    shutil.rmtree(out / "checkpoint-3" / "training")
    before = log(out, None)
    for path in (out, out / "checkpoint-3"):
        run("data_tools.export", path, out=tmp_path / f"from-{path.name}")
        assert_equal(tmp_path / f"from-{path.name}", tmp_path / "expected")
    run(recipe, **flags, export_dtype="fp32", merge=True)
    assert_equal(out / "merged" if recipe == "sft" else out, tmp_path / "expected")
    (out / "DONE").unlink()
    with pytest.raises(UserError, match=r"no whole checkpoint left to train on from.*--overwrite"):
        run(recipe, **flags | dict(max_steps=5))
    assert log(out, None) == before


@pytest.mark.parametrize("lora_r", [0, 2])
def test_a_resume_takes_the_commit_that_the_run_began_with(flags, lora_r, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--model"
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        tiny.save(repository / "snapshots" / commit, seed=seed, rms_norm_eps=10.0 ** -(5 + seed))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    flags |= dict(model="someone/model", cache_dir=tmp_path / "hub", lora_r=lora_r, merge=bool(lora_r))
    run("sft", **flags | dict(out=tmp_path / "whole"))
    run_until(1, "sft", **flags)
    assert "a" * 40 in (flags["out"] / "train_config.json").read_text()
    (repository / "refs" / "main").write_text("b" * 40)
    run("sft", **flags)
    assert_identical(flags["out"], tmp_path / "whole")
    run("data_tools.export", flags["out"], cache_dir=tmp_path / "hub", out=tmp_path / "exported")
    assert_equal(tmp_path / "exported", tmp_path / "whole" / ("merged" if lora_r else ""))


def test_an_adapter_gets_ten_times_the_default_rate(flags, alone, flags_of):
    def rate(config, **changes):
        return cli.parse(config, words(**flags | dict(lr=None) | changes)).lr

    assert [rate(sft.Config), rate(sft.Config, lora_r=2), rate(sft.Config, lora_r=2, lr=2e-5)] == [2e-5, 2e-4, 2e-5]
    assert rate(grpo.Config, model=alone("sft", lora_r=2)) == 1e-5
    sudoku = flags_of("sft_lora_sudoku", lr=None, max_steps=1, out=flags["out"])
    run("sft_lora_sudoku", **sudoku)  # whose default is for an adapter already
    assert column(flags["out"], "lr") == [2e-4]


class TestBest:
    @pytest.fixture
    def flags(self, flags_of, tmp_path):
        """A run that overfits."""
        rows = [{"prompt": "Say:", "completion": " ".join(cases.ROWS[6]["completion"].split()[::-1])}]
        changes = dict(eval_data=jsonl(tmp_path / "held.jsonl", rows), lr=3e-2, schedule="constant", max_steps=30)
        return flags_of("sft", **changes, eval_steps=2, keep=1, keep_best="loss", out=tmp_path / "out")

    def test_it_is_exported_and_the_run_still_extends_from_its_last_step(self, flags, tmp_path):
        run("sft", **flags)
        assert (flags["out"] / "best").resolve().name != "checkpoint-30"
        assert_equal(flags["out"], flags["out"] / "best")
        run("data_tools.export", flags["out"], out=tmp_path / "exported")
        assert_equal(tmp_path / "exported", flags["out"])
        run("sft", **flags | dict(max_steps=32))
        run("sft", **flags | dict(max_steps=32, keep_best="", out=tmp_path / "plain"))
        assert_equal(flags["out"] / "checkpoint-32", tmp_path / "plain")

    @pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2"])
    def test_it_may_be_the_starting_model(self, ranks, flags, engine):
        flags |= dict(lr=3, max_steps=4, engine=engine)
        ranks.run_until(2, "sft", **flags)
        assert "checkpoint-0 has the lowest loss" in ranks.run("sft", **flags)
        assert_equal(flags["out"], flags["model"])
        assert_equal(flags["out"] / "best", flags["model"])

    def test_it_starts_afresh_on_other_held_out_rows(self, flags, tmp_path):
        run("sft", **flags | dict(max_steps=10))
        harder = jsonl(tmp_path / "harder.jsonl", [{"prompt": "Say:", "completion": "~^|@#$%&*"}])
        run("sft", **flags | dict(max_steps=12, eval_data=harder), allow_change="eval_data")
        assert column(flags["out"], "loss", "final_eval")[0] > max(column(flags["out"], "loss", "eval"))
        assert (flags["out"] / "best").resolve().name == "checkpoint-12"


@pytest.mark.parametrize(
    ("rule", "steps"), [("loss=9", 1), ("loss=-9", 3), ("reward=-9", 1), ("cut_off=-1", 3), ("min:length=9", 1)]
)
def test_stop_at_follows_the_metrics_direction(flags_of, rule, steps, tmp_path):
    run("grpo", **flags_of("grpo"), stop_at=rule, eval_steps=1, out=tmp_path)
    assert len(log(tmp_path)) == steps
