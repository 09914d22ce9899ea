"""The benchmarks' harness, and the comparison with TRL: its arithmetic, its settings, and that the work is the same."""

import json
import math
import os
import shutil
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import admission, count, harness, search, time_to_result, versus_trl
from benchmarks.harness import ROOT, Timed
from benchmarks.race import Race, RaceFlags
from helpers import cases
from helpers.runs import jsonl, run
from onepan.errors import UserError


def test_sides_take_turns_in_an_order_that_reverses_and_the_warm_up_is_left_out():
    order = []

    def side(name):
        order.append(name)
        return len(order)

    turns = harness.interleave({name: partial(side, name) for name in "ab"}, rounds=2, warm_up=1)
    assert "".join(order) == "abbaab"
    assert {name: [turn.value for turn in turns[name]] for name in turns} == {"a": [4, 5], "b": [3, 6]}


def test_a_speed_up_is_the_median_of_the_rounds_ratios():
    ours, baseline = ([Timed(seconds, None) for seconds in side] for side in ([1, 2, 4], [3, 2, 8]))
    assert harness.speed_up(ours, baseline) == "2.00 (1.00-3.00)"


def test_a_turn_does_not_count_the_wait_for_the_other_sides(monkeypatch):
    monkeypatch.setattr(harness, "now", iter([0, 1, 100, 102, 200]).__next__)
    records = []
    turns = harness.Turns(records.append)
    turns.end(loss=5)
    turns.end(loss=4)
    assert [(record["seconds"], record["loss"]) for record in records] == [(1, 5), (2, 4)]


@pytest.mark.slow
def test_the_added_peak_counts_what_was_freed_but_no_earlier_peak():
    """In a process of its own, since it changes malloc's settings."""
    script = "from benchmarks import harness; b'1' * 2**28; peak = harness.added_peak(); b'1' * 2**26; print(peak())"
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert 60 < float(subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=env)) < 80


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
        RaceFlags(
            gsm8k=str(jsonl(tmp_path / "rows.jsonl", cases.ROWS * 2)), model=saved(), teacher=saved(), dtype="fp32"
        ),
        1,
        tmp_path,
    )
    race.check_same_work([dict(loss=1, grad_norm=1)], [dict(loss=1.001, grad_norm=1)])
    with pytest.raises(UserError, match="the work differs: grad_norm"):
        race.check_same_work([dict(loss=1, grad_norm=1)], [dict(loss=1, grad_norm=1.01)])
    race.dtype, ours = torch.bfloat16, [dict(loss=1, grad_norm=1)] * 2
    race.check_same_work(ours, [dict(loss=1, grad_norm=norm) for norm in (1.07, 1.01)])
    with pytest.raises(UserError, match="the work differs: grad_norm"):
        race.check_same_work(ours, [dict(loss=1, grad_norm=norm) for norm in (1.07, 0.94)])


@pytest.mark.slow
def test_both_sides_and_another_checkout_take_turns_on_the_same_updates(saved, tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)  # from an earlier test of ZeRO; TRL would look for other ranks
    trl = {"per_device_train_batch_size": 2, "precompute_ref_log_probs": True}
    (tmp_path / "settings.json").write_text(json.dumps({"dpo": {"onepan": ["--micro-tokens", "64"], "trl": trl}}))
    files = dict(llmbar=jsonl(tmp_path / "rows.jsonl", cases.ROWS * 4), settings=tmp_path / "settings.json")
    files |= dict(out=tmp_path / "out.json", plot=tmp_path / "speed.png", beside=tmp_path / "other")
    recipes = shutil.copytree(ROOT / "recipes", tmp_path / "other" / "recipes")  # and no benchmarks/ of its own
    (recipes / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w').close()")
    for package in ("onepan", "common", "data_tools"):
        (tmp_path / "other" / package).symlink_to(ROOT / package)
    printed = run(
        "benchmarks.versus_trl", **files, cases="dpo", model=saved(), teacher=saved(), updates=2, dtype="fp32"
    )
    runs = json.loads((tmp_path / "out.json").read_text())["dpo"]["runs"]
    assert {side: len(records) for side, records in runs.items()} == {"onepan": 3, "TRL best": 3, "other checkout": 3}
    assert "times TRL best" in printed and (tmp_path / "speed.png").exists() and (tmp_path / "imported").exists()


def test_a_goal_is_reached_where_the_curve_first_crosses_it():
    curve = [(0, 1.0), (10, 0.8), (20, 0.4), (30, 0.9), (40, 0.2)]
    assert [time_to_result.crossing(curve, goal) for goal in (0.5, 0.1)] == [pytest.approx(17.5), math.inf]


def test_the_count_has_an_operators_reads_and_writes_but_no_view_or_product():
    x = torch.empty(4, 8, device="meta")
    with count.Count() as counted:
        (x + x[0].expand(4, 8)) @ x.T
    assert counted.kernels == {"add": 1, "mm": 1} and counted.bytes == {"add": 4 * (32 + 8 + 32)}


@pytest.mark.slow
def test_a_decoding_step_of_qwen3_4b_has_under_1200_kernels_with_or_without_lora():
    with count.as_on_a_gpu():
        plain, lora = (count.decoding_step(count.model_of("Qwen3-4B", lora)).kernels for lora in (False, True))
    assert plain["mm"] == 7 * 36 + 1 and plain.total() == lora.total() < 1200


@pytest.mark.slow
def test_a_long_rollout_recomputes_under_a_twentieth_of_its_tokens():
    record = admission.rollout(admission.Config(rows=64, limit=1024, budget=8000), median=500)
    assert record["drawn"] > 4 * 8000 and 0 <= record["recomputed"] < 0.05
