"""What earlier releases stored must still open. Never rewrite tests/fixtures: a new format gets a new folder.

In format1, a one-layer model's runs were stopped after two of four updates. `*.expected.jsonl` are the logs of the
same runs left unbroken, and `seminat.expected.jsonl` is what the export answered.
"""

import json
import shutil
from pathlib import Path

import pytest
from harness import log, run

FIXTURES = Path(__file__).parent / "fixtures"
SHARED = dict(model="model", max_steps=4, global_batch=4, lr=1e-2)
RUNS = {
    "cpt_packed": dict(data="packed"),
    "dpo": dict(data="rows.jsonl", lora_r=2, lora_targets=["q_proj"]),
    "grpo": dict(data="rows.jsonl", lora_r=2, lora_targets=["q_proj"], group_size=2, max_new_tokens=4)
    | dict(updates_per_rollout=4, reward=f"{FIXTURES.parent}/example_rewards.py:varied"),
}


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format1", tmp_path / "copy"))


@pytest.mark.parametrize("recipe", RUNS)
def test_a_stored_run_resumes(recipe):
    assert "checkpoint-2" in run(recipe, **SHARED, **RUNS[recipe], out=recipe)
    expected = [json.loads(line) for line in Path(f"{recipe}.expected.jsonl").read_text().splitlines()]
    assert [(line["event"], line["step"]) for line in log(recipe, None)] == [(e["event"], e["step"]) for e in expected]
    for name in ("loss", "grad_norm", "tokens"):
        ours, theirs = ([line.get(name, 0) for line in lines] for lines in (log(recipe, None), expected))
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), name


def test_a_stored_seminat_export_answers_as_it_did():
    answers = run("seminat_fsdp", model="seminat", generate=True, data="rows.jsonl", max_new_tokens=8)
    assert answers.splitlines()[1:] == Path("seminat.expected.jsonl").read_text().splitlines()
