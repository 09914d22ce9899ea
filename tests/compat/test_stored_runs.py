"""What commits 8695a8e (format 1) and 9ec96d0 (format 2) stored still opens, and resumes to the same losses.

Never rewrite format*/: a new format gets a new folder. `*.expected.jsonl` are the logs of the stored runs left
unbroken, and `seminat.expected.jsonl` is what the stored export answered.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from compat.stored_runs import FORMAT_1, FORMAT_2, SHARED
from data_tools.chat import messages
from helpers.runs import is_measured, log, run, run_until, weights
from onepan.errors import UserError

HERE = Path(__file__).parent
RUNS = FORMAT_1 | FORMAT_2


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    for folder in ("format1", "format2"):
        shutil.copytree(HERE / folder, tmp_path / "copy", symlinks=True, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "copy")


def assert_as_released(out, name):
    expected = [json.loads(line) for line in Path(f"{name}.expected.jsonl").read_text().splitlines()]
    found = log(out, None)
    assert [line["event"] for line in found] == [line.pop("event") for line in expected]
    for ours, theirs in zip(found, expected):
        if ours.get("kl", 0) is None:  # not measured, for which format 1 has 0
            assert not theirs.pop("kl")
        theirs.pop("parse_rate" if "accuracy" in theirs else "", None)  # any word used to count as an answer
        timeless = {key: value for key, value in theirs.items() if not is_measured(key)}
        assert {key: ours[key] for key in timeless} == pytest.approx(timeless, rel=1e-4, abs=2e-6)


@pytest.mark.parametrize("name", [name for name in FORMAT_1 if name != "seminat_fsdp"])  # which has another decoder
def test_a_new_run_on_the_same_split_gives_the_released_log(name, monkeypatch):
    monkeypatch.setattr("data_tools.chat.encoder.keeps_old_data_rules", lambda cfg: True)
    recipe, flags = RUNS[name]
    Path("seminat/seminat_config.json").unlink()  # a new run refuses a semi-autoregressive teacher
    run(recipe, **SHARED | flags | dict(engine="ddp"), out="new")
    assert_as_released("new", name)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_resumes(name):
    recipe, flags = RUNS[name]
    assert "checkpoint-2" in run(recipe, **SHARED | flags | dict(engine="ddp"), out=name)
    assert_as_released(name, name)


@pytest.mark.parametrize(
    "name",
    [
        "sft",
        "sft_lora",
        "sft_unmatched_target",
        "sft_frozen_end_token",
        "reward_model",
        "seminat_fsdp",
        "seminat_sharded",
    ],
)
def test_a_stored_run_resumes_twice_from_its_folder_alone(name):
    run_until(3, RUNS[name][0], out=name, engine="ddp")
    assert "checkpoint-3" in run(RUNS[name][0], out=name)
    assert_as_released(name, name)
    assert "is finished" in run(RUNS[name][0], out=name)


@pytest.mark.parametrize("name", ["cpt_muon", "sft_default_rate", "reward_model"])
def test_a_format_2_checkpoint_exports_as_the_model_that_it_resumes_with(name):
    recipe, flags = RUNS[name]
    run("data_tools.export", name, out="exported", model="model")
    run(recipe, **SHARED | flags | dict(max_steps=2), out=name)  # no update is left
    torch.testing.assert_close(weights("exported"), weights(f"{name}/merged" if flags.get("merge") else name))


def test_a_stored_run_whose_rows_now_encode_differently_says_how_to_go_on(monkeypatch):
    flags = SHARED | RUNS["sft"][1] | dict(engine="ddp", out="sft")
    text_of = messages.text_of
    monkeypatch.setattr(messages, "text_of", lambda value, row: text_of(value, row) + "!")
    with pytest.raises(UserError, match=r"encodes its rows differently.* --allow-change ") as refusal:
        run("sft", **flags)
    assert "checkpoint-2" in run("sft", **flags, allow_change=str(refusal.value).split("-change ")[1].split())
    assert log("sft", "change")[0]["step"] == 2


def test_a_stored_seminat_export_answers_as_it_did():
    answers = run("seminat_fsdp", model="seminat", generate=True, data="rows.jsonl", max_new_tokens=8)
    assert answers.splitlines()[1:] == Path("seminat.expected.jsonl").read_text().splitlines()
    run("seminat_fsdp", model="seminat", data="rows.jsonl", max_steps=1, engine="ddp", out="continued")
    assert json.loads(Path("continued/seminat_config.json").read_text())["decoder"] == "mlp"


@pytest.mark.parametrize("lora_r", [0, 2])
@pytest.mark.parametrize("model", ["qwen3_5", "gemma3"])
def test_a_stored_run_of_a_model_with_a_tower_exports_and_resumes(model, lora_r, tmp_path, monkeypatch):
    """Format 1 has only the text part of Qwen3.5, and counts Gemma 3's tower among the trained weights."""
    monkeypatch.chdir(shutil.copytree(HERE / "format1_towers", tmp_path / "towers"))
    name, flags = f"{model}_r{lora_r}", SHARED | dict(model=model, data="rows.jsonl", lora_r=lora_r, save_steps=2)
    run("data_tools.export", name, out="exported")
    shutil.copytree(name, "stopped")
    run("sft", **flags | dict(max_steps=2, merge=bool(lora_r)), out="stopped")  # no update is left
    torch.testing.assert_close(weights("exported"), weights("stopped/merged" if lora_r else "stopped"))
    assert weights("exported").keys() == weights(model).keys()
    assert "checkpoint-2" in run("sft", **flags, out=name)
    assert_as_released(name, name)
