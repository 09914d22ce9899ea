"""A run's folder: kills, signals, damage, full disks, refusals and the log."""

import json
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from common.checkpoint import contents, store
from helpers.ranks import kill_at_step, torchrun, wait_for_step, workers
from helpers.runs import assert_identical, column, log, run, run_until, words
from onepan.errors import Failure, UserError


@pytest.fixture
def flags(packed, saved, tmp_path):
    return dict(model=saved("dropout"), data=packed, global_batch=8, max_steps=5, lr=1e-3, out=tmp_path / "out")


def checkpoints(out):
    return sorted(path.name for path in out.glob("*checkpoint*"))


def test_kill_9_in_the_second_epoch(ranks, flags, tmp_path):
    flags |= dict(global_batch=2, max_steps=40, save_steps=4, eval_steps=5, engine="fsdp")  # 11 steps an epoch
    kill_at_step(14, "cpt_packed", **flags)
    assert not (flags["out"] / "DONE").exists()
    assert "resuming from" in ranks.run("cpt_packed", **flags)
    ranks.run("cpt_packed", **flags | dict(out=tmp_path / "whole"))
    assert_identical(flags["out"], tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["worker", "torchrun"])
def test_sigterm_saves_one_step_on_all_ranks(flags, target):
    process = torchrun("cpt_packed", **flags | dict(max_steps=10**5, save_steps=0))
    wait_for_step(process, flags["out"], 2)
    (workers(process)[-1] if target == "worker" else process).send_signal(signal.SIGTERM)
    printed, _ = process.communicate(timeout=60)
    step = log(flags["out"])[-1]["step"]
    assert process.returncode != 0 and f"saved step {step};" in printed
    assert store.newest(flags["out"])["step"] == step and not (flags["out"] / "DONE").exists()


@pytest.mark.slow
def test_a_mistake_is_printed_once_under_torchrun(flags, tmp_path):
    printed, _ = torchrun("cpt_packed", **flags | dict(data=tmp_path)).communicate(timeout=120)
    assert printed.count("has no manifest.json") == 1 and "onepan: error:" in printed
    assert 'cpt_packed.py", line' not in printed and "exitcode  : 2" in printed


@pytest.mark.slow
def test_a_mistake_exits_with_2_and_no_traceback(flags):
    command = [sys.executable, "-m", "recipes.cpt_packed", *words(**flags, keep=0)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.strip()) == (2, "onepan: error: --keep must be at least 1, not 0")


@pytest.mark.parametrize("damage", ["truncated", "flipped", "missing", "unfinished"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(flags, damage, tmp_path):
    flags |= dict(save_steps=1)
    run_until(3, "cpt_packed", **flags)
    newest = flags["out"] / "checkpoint-3"
    shard = next(newest.glob("*.safetensors"))
    if damage == "unfinished":  # a kill between the files leaves them under the scratch name
        (newest / "state.json").unlink()
        newest.rename(flags["out"] / ".checkpoint.partial")
    elif damage == "missing":
        shard.unlink()
    else:
        shard.write_bytes(shard.read_bytes()[:-4] + (b"oops" if damage == "flipped" else b""))
    with (flags["out"] / "train_log.jsonl").open("a") as stream:
        stream.write('{"event": "tra')
    printed = run("cpt_packed", **flags)
    assert f"resuming from {flags['out']}/checkpoint-2" in printed
    assert damage == "unfinished" or f"damaged {newest}" in printed
    run("cpt_packed", **flags | dict(out=tmp_path / "whole"))
    assert_identical(flags["out"], tmp_path / "whole")
    assert checkpoints(flags["out"]) == ["checkpoint-4", "checkpoint-5"]


def run_on_a_full_disk(**flags):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, before[1]))  # the optimizer's files are larger
    try:
        run("cpt_packed", **flags)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_keeps_the_last_checkpoint(ranks, flags):
    flags |= dict(save_steps=1, keep=1, engine="fsdp")
    ranks.run_until(1, "cpt_packed", **flags)
    (flags["out"] / "notes.txt").write_text("mine")
    with pytest.raises(Failure, match=r"cannot save .*checkpoint-2"):
        ranks.call(run_on_a_full_disk, **flags)
    assert checkpoints(flags["out"]) == ["checkpoint-1"] and (flags["out"] / "notes.txt").read_text() == "mine"
    assert "resuming from" in ranks.run("cpt_packed", **flags)


def test_a_checkpoint_in_many_files(flags, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "FILE_BYTES", 100_000)
    run_until(2, "cpt_packed", **flags)
    assert len(list(flags["out"].glob("checkpoint-2/model-*"))) > 1
    assert len(list(flags["out"].glob("checkpoint-2/training/*"))) > 2
    run("cpt_packed", **flags)
    run("cpt_packed", **flags | dict(out=tmp_path / "whole"))
    assert_identical(flags["out"], tmp_path / "whole")


def test_pruning_and_export_spare_the_users_files(flags):
    flags |= dict(save_steps=1, keep=1, lora_r=2)
    run_until(1, "cpt_packed", **flags)
    mine = [flags["out"] / "checkpoint-1" / "scores.txt", flags["out"] / "README.md"]
    for path in mine:
        path.write_text("mine")
    run("cpt_packed", **flags)
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    assert [path.parent.name for path in flags["out"].glob("checkpoint-*/*.safetensors")] == ["checkpoint-5"]


def test_a_finished_run_says_so_and_a_higher_limit_extends_it(flags):
    run("cpt_packed", **flags | dict(max_steps=2), draw=True)
    out = flags["out"]
    assert {"DONE", "curves.png", "train_config.json", "tokenizer.json"} <= {path.name for path in out.iterdir()}
    measured = {"elapsed_sec", "tokens_per_sec", "peak_memory_gib"}
    assert {"event", "step", "loss", "lr", "grad_norm", "tokens", *measured} == set(log(out)[0])
    before = log(out, None)
    assert "is finished" in run("cpt_packed", **flags | dict(max_steps=2)) and log(out, None) == before
    run("cpt_packed", **flags | dict(max_steps=3))
    events = [(line["event"], line["step"]) for line in log(out, None)]
    assert events == [("initial_eval", 0), ("train", 1), ("train", 2), ("eval", 2), ("train", 3), ("final_eval", 3)]
    assert column(out, "tokens") == [256, 512, 672]


def test_a_run_killed_during_its_export_logs_no_line_twice(flags):
    run("cpt_packed", **flags)
    before = log(flags["out"], None)
    (flags["out"] / "DONE").unlink()
    run("cpt_packed", **flags)
    assert log(flags["out"], None) == before


def test_another_run_is_refused_by_name(flags, saved):
    run_until(2, "cpt_packed", **flags)
    before = log(flags["out"], None)
    changes = {"--model has": dict(model=saved("qwen3")), "--global-batch was 8, now 4": dict(global_batch=4)}
    changes |= {"--lr was": dict(lr=0.5), "--seed was": dict(seed=1), "past this --max-steps": dict(max_steps=1)}
    for message, change in changes.items():
        with pytest.raises(UserError, match=message):
            run("cpt_packed", **flags | change)
    assert log(flags["out"], None) == before


def test_a_folder_that_holds_a_model_is_not_overwritten(flags):
    with pytest.raises(UserError, match="would overwrite"):
        run("cpt_packed", **flags | dict(out=flags["model"]))


def test_a_run_whose_gradients_are_never_finite_is_no_success(flags, tmp_path):
    from helpers import tiny

    flags["model"] = tiny.save(tmp_path / "model", sharp=float("nan"))
    with pytest.raises(Failure, match="nothing was trained"):
        run("cpt_packed", **flags | dict(max_steps=2))
    assert column(flags["out"], "grad_norm") == [None, None] and not checkpoints(flags["out"])


@pytest.mark.slow
def test_wandb_offline_gets_the_logged_metrics(flags):
    from wandb.proto.wandb_internal_pb2 import Record

    run("cpt_packed", **flags, use_wandb=True, wandb_mode="offline")
    data, at, losses = Path(next(flags["out"].glob("wandb/offline-run-*/*.wandb"))).read_bytes(), 7, []
    while at + 7 < min(len(data), 2**15):  # records of a LevelDB log: checksum, length, kind, payload
        end = at + 7 + int.from_bytes(data[at + 4 : at + 6], "little")
        items = Record.FromString(data[at + 7 : end]).history.item if data[at + 6] == 1 else []
        losses += [json.loads(item.value_json) for item in items if "train/loss" in (item.key, *item.nested_key)]
        at = end
    assert losses == pytest.approx(column(flags["out"], "loss"))
