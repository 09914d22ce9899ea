"""The comparison with TRL: its arithmetic, its choice of settings, and its check that the sides do the same work."""

import json
from types import SimpleNamespace

import pytest

from benchmarks import search, versus_trl
from benchmarks.race import ROOT, Race, RaceFlags
from helpers import cases
from helpers.runs import jsonl, run
from onepan.errors import Failure


def test_a_speed_up_compares_the_same_updates_and_leaves_out_the_first():
    runs = {"onepan": [99, 1, 10, 100], "even": [1, 2, 20, 200], "uneven": [1, 3, 20, 100]}
    result = {"runs": {side: [{"seconds": s} for s in seconds] for side, seconds in runs.items()}}
    assert versus_trl.with_interval(versus_trl.speed_ups(result, "even")) == "2.00 (2.00-2.00)"
    assert versus_trl.with_interval(versus_trl.speed_ups(result, "uneven")) == "1.11 (1.00-3.00)"


@pytest.mark.parametrize(("most", "best"), [(900, "fast"), (500, "lean"), (50, "leanest")])
def test_the_search_takes_the_fastest_setting_within_the_memory(most, best):
    trials = search.Trials(SimpleNamespace(name="sft"), search.Config(), most)
    tried = [
        ("died", [], 0),
        ("given up", [1], 10),
        ("fast", [2, 2], 800),
        ("lean", [3, 3], 400),
        ("leanest", [4, 4], 99),
    ]
    trials.tried = [dict(zip(("setting", "seconds", "megabytes"), trial)) for trial in tried]
    assert trials.best["setting"] == best


def test_other_work_fails_the_comparison(saved, tmp_path):
    race = Race(
        "sft",
        RaceFlags(gsm8k=str(jsonl(tmp_path / "rows.jsonl", cases.ROWS * 2)), model=saved(), teacher=saved()),
        1,
        tmp_path,
    )
    race.check_same_work([dict(loss=1, grad_norm=1)], [dict(loss=1.001, grad_norm=1)])
    with pytest.raises(Failure, match="the work differs: grad_norm"):
        race.check_same_work([dict(loss=1, grad_norm=1)], [dict(loss=1, grad_norm=1.01)])


@pytest.mark.slow
def test_both_sides_and_another_checkout_take_turns_on_the_same_updates(saved, tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)  # from an earlier test of ZeRO; TRL would look for other ranks
    trl = {"per_device_train_batch_size": 2, "precompute_ref_log_probs": True}
    (tmp_path / "settings.json").write_text(json.dumps({"dpo": {"onepan": ["--micro-tokens", "64"], "trl": trl}}))
    files = dict(llmbar=jsonl(tmp_path / "rows.jsonl", cases.ROWS * 4), settings=tmp_path / "settings.json")
    files |= dict(out=tmp_path / "out.json", plot=tmp_path / "speed.png", beside=ROOT)
    printed = run("benchmarks.versus_trl", **files, cases="dpo", model=saved(), teacher=saved(), updates=2)
    runs = json.loads((tmp_path / "out.json").read_text())["dpo"]["runs"]
    assert {side: len(records) for side, records in runs.items()} == {"onepan": 3, "TRL best": 3, "other checkout": 3}
    assert "times TRL best" in printed and (tmp_path / "speed.png").exists()
