"""What commit 8695a8e stored still opens, and copies of its recipes still give their losses.

Never rewrite format1*/ or recipes/: a new release gets new folders. `*.expected.jsonl` are the logs of the stored runs
left unbroken, and `seminat.expected.jsonl` is what the stored export answered.
"""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

from common.errors import UserError
from compat.stored_runs import RUNS, SHARED
from data_tools.reading import messages
from helpers.runs import log, run, weights

HERE = Path(__file__).parent
FROZEN, CURRENT = "compat.recipes", "recipes"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "format1", tmp_path / "copy"))


def assert_as_released(out, name):
    expected = [json.loads(line) for line in Path(f"{name}.expected.jsonl").read_text().splitlines()]
    found = log(out, None)
    added = {"tokens_per_sec", "peak_memory_gib", "reward_sec", "cut_share"}
    assert [set(line) - added for line in found] == [set(line) for line in expected]
    for ours, theirs in zip(found, expected):
        assert ours["event"] == theirs.pop("event")
        if ours.get("kl", 0) is None:  # not measured, for which the release wrote 0
            assert theirs.pop("kl") == 0
        timeless = {key: value for key, value in theirs.items() if not key.endswith("_sec")}
        assert {key: ours[key] for key in timeless} == pytest.approx(timeless, rel=1e-4, abs=2e-6)


def test_the_frozen_recipes_are_unchanged():
    sums = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in HERE.glob("recipes/*.py")}
    assert sums == set((HERE / "recipes" / "SHA256SUMS").read_text().splitlines())
    assert {recipe for recipe, _ in RUNS.values()} == {path.stem for path in HERE.glob("recipes/*.py")}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("package", [FROZEN, CURRENT])
def test_a_new_run_gives_the_released_log(package, name):
    recipe, flags = RUNS[name]
    run(f"{package}.{recipe}", **SHARED | flags | dict(engine="ddp"), out="new")
    assert_as_released("new", name)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("package", [FROZEN, CURRENT])
def test_a_stored_run_resumes(package, name):
    recipe, flags = RUNS[name]
    assert "checkpoint-2" in run(f"{package}.{recipe}", **SHARED | flags | dict(engine="ddp"), out=name)
    assert_as_released(name, name)


@pytest.mark.parametrize("package", [FROZEN, CURRENT])
def test_a_stored_run_whose_rows_now_encode_differently_says_how_to_go_on(package, monkeypatch):
    name = next(name for name, (recipe, _) in RUNS.items() if recipe == "sft")
    flags = SHARED | RUNS[name][1] | dict(engine="ddp", out=name)
    text_of = messages.text_of
    monkeypatch.setattr(messages, "text_of", lambda value, row: text_of(value, row) + "!")
    with pytest.raises(UserError, match=r"encodes its rows differently.* --allow-change ") as refusal:
        run(f"{package}.sft", **flags)
    assert "checkpoint-2" in run(
        f"{package}.sft", **flags, allow_change=str(refusal.value).split("-change ")[1].split()
    )
    assert log(name, "change")[0]["step"] == 2


@pytest.mark.parametrize("package", [FROZEN, CURRENT])
def test_a_stored_seminat_export_answers_as_it_did(package):
    answers = run(f"{package}.seminat_fsdp", model="seminat", generate=True, data="rows.jsonl", max_new_tokens=8)
    assert answers.splitlines()[1:] == Path("seminat.expected.jsonl").read_text().splitlines()


@pytest.mark.parametrize("lora_r", [0, 2])
@pytest.mark.parametrize("model", ["qwen3_5", "gemma3"])
@pytest.mark.parametrize("package", [FROZEN, CURRENT])
def test_a_stored_run_of_a_model_with_a_tower_exports_and_resumes(package, model, lora_r, tmp_path, monkeypatch):
    """The release loaded only the text part of Qwen3.5, and counted Gemma 3's tower among the trained weights."""
    monkeypatch.chdir(shutil.copytree(HERE / "format1_towers", tmp_path / "towers"))
    name, flags = f"{model}_r{lora_r}", SHARED | dict(model=model, data="rows.jsonl", lora_r=lora_r, save_steps=2)
    run("data_tools.export", name, out="exported")
    shutil.copytree(name, "stopped")
    run("sft", **flags | dict(max_steps=2, merge=bool(lora_r)), out="stopped")  # no update is left
    torch.testing.assert_close(weights("exported"), weights("stopped/merged" if lora_r else "stopped"))
    assert weights("exported").keys() == weights(model).keys()
    assert "checkpoint-2" in run(f"{package}.sft", **flags, out=name)
    assert_as_released(name, name)
