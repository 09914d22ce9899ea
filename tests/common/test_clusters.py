"""Resuming under another layout, and the launchers of a cluster, with loopback as its network."""

import itertools
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from common import Run
from helpers.cases import ENGINES, RECIPES
from helpers.ranks import Job, free_port, wait_for_step, workers
from helpers.runs import ROOT, assert_identical, assert_same_log, log, run, run_until, weights, words

pytestmark = pytest.mark.slow
RECIPE = ROOT / "recipes" / "cpt_packed.py"
PIPED = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_every_engine_resumes_from_every_other(ranks, flags_of, alone, tmp_path):
    """One update under each layout of a walk that has every pair of engines, with one or two ranks on either side."""
    walk = [ENGINES[int(n)] for n in "00102030411213142232433440"]
    sizes = [1 + n // 2 % 2 for n in range(len(walk))]
    assert len(set(itertools.pairwise(walk))) == 25 and len(set(zip(walk, sizes))) == 10
    changes = dict(max_steps=len(walk) + 1, lr=1e-3)
    for step, (engine, size) in enumerate(zip(walk, sizes), 1):
        ranks.run_until(step, "cpt_packed", size=size, **flags_of("cpt_packed", engine=engine, **changes), out=tmp_path)
    ranks.run("cpt_packed", **flags_of("cpt_packed", engine="zero2", offload=True, **changes), out=tmp_path)
    assert_same_log(tmp_path, alone("cpt_packed", **changes))
    for name, value in weights(alone("cpt_packed", **changes)).items():
        assert (value - weights(tmp_path)[name]).abs().mean() < 2e-6, name


@pytest.mark.parametrize("recipe", RECIPES[1:])
def test_every_recipe_moves_between_layouts(ranks, flags_of, alone, recipe, tmp_path):
    first, second, third = (ENGINES[(RECIPES.index(recipe) + 2 * n) % 5] for n in range(3))
    ranks.run_until(1, recipe, size=2, **flags_of(recipe, engine=first), out=tmp_path)
    ranks.run_until(2, recipe, size=1, **flags_of(recipe, engine=second), out=tmp_path)
    assert "checkpoint-2" in ranks.run(recipe, **flags_of(recipe, engine=third), out=tmp_path)
    assert_same_log(tmp_path, alone(recipe))


def test_three_ranks_resume_what_two_began(ranks, flags_of, alone, tmp_path):
    ranks.run_until(1, "cpt_packed", size=2, **flags_of("cpt_packed", engine="fsdp"), out=tmp_path / "out")
    argv = words(**flags_of("cpt_packed", engine="zero3"), out=tmp_path / "out")
    assert Job.of("cpt_packed", argv, tmp_path / "said", size=3).finish() == [0] * 3
    assert "resuming from" in (tmp_path / "said").read_text()
    assert_same_log(tmp_path / "out", alone("cpt_packed"))


def reporting_its_shards(main):
    resume = Run.resume

    def reported(run, engine):
        embeddings = engine.parameters["model.embed_tokens.weight"]
        print(f"holds {len(embeddings.to_local())} of {len(embeddings)}", flush=True)
        return resume(run, engine)

    Run.resume = reported
    return main


def test_sharding_within_nodes_and_replicating_across_them(flags_of, alone, tmp_path):
    run_until(1, "cpt_packed", **flags_of("cpt_packed"), out=tmp_path / "out")
    argv = words(**flags_of("cpt_packed", engine="fsdp"), shard_within_node=True, micro_tokens=32, out=tmp_path / "out")
    job = Job.of("cpt_packed", argv, tmp_path / "said", size=4, per_node=2, around=reporting_its_shards)
    assert job.finish() == [0] * 4
    assert (tmp_path / "said").read_text().count("holds 200 of 400") == 4
    assert_same_log(tmp_path / "out", alone("cpt_packed"))


def test_an_elastic_restart_after_a_rank_is_killed(ranks, flags_of, saved, tmp_path):
    flags = flags_of("cpt_packed", model=saved("dropout"), max_steps=30, save_steps=2)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "--max-restarts", "1"]
    job = subprocess.Popen([sys.executable, *launcher, RECIPE, *words(**flags, out=tmp_path / "out")], **PIPED)
    wait_for_step(job, tmp_path / "out", 5)
    workers(job)[-1].kill()
    printed, _ = job.communicate(timeout=120)
    assert job.returncode == 0 and "resuming from" in printed, printed
    ranks.run("cpt_packed", **flags, out=tmp_path / "whole")
    assert_identical(tmp_path / "out", tmp_path / "whole")


def test_accelerate_launch_with_the_shipped_config(flags_of, alone, tmp_path):
    launcher = ["-m", "accelerate.commands.launch", "--config_file", ROOT / "launch" / "accelerate.yaml"]
    launcher += ["--num_processes", "2", "--main_process_port", str(free_port())]
    argv = words(**flags_of("cpt_packed", engine="fsdp"), out=tmp_path)
    done = subprocess.run([sys.executable, *launcher, RECIPE, *argv], **PIPED)
    assert done.returncode == 0 and '"ranks": 2' in (tmp_path / "train_config.json").read_text(), done.stdout
    assert_same_log(tmp_path, alone("cpt_packed"))


# SLURM's commands for a cluster of two nodes, both of which are this machine.
SLURM = {
    "srun": 'shift; for n in 1 2; do "$@" & pids+=($!); done; for p in ${pids[@]}; do wait $p || s=$?; done; exit $s',
    "squeue": 'date -d "$LEFT seconds" +%FT%T',
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" >> asked; fi',
}


def submit(folder, *words, seconds_left=300, **commands):
    for name, body in (SLURM | commands).items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | dict(PATH=path, SLURM_JOB_ID="7", SLURM_NNODES="2", SLURM_JOB_NODELIST="n[1-2]", NPROC="1")
    env |= dict(PORT=str(free_port()), OMP_NUM_THREADS="1", PET_LOCAL_ADDR="127.0.0.1", LEFT=str(seconds_left))
    return subprocess.Popen(["bash", ROOT / "launch" / "slurm.sbatch", *words], cwd=folder, env=env, **PIPED)


def cancel(job):
    """Send SIGTERM as scancel does: to every process of the job but the shells that stand in for srun."""
    children = psutil.Process(job.pid).children(recursive=True)
    job.terminate()
    for process in children:
        with suppress(psutil.NoSuchProcess):  # it has ended since it was listed
            if process.name().startswith(("python", "pt_")):
                process.terminate()


def test_two_nodes_under_slurm_save_quietly_and_requeue_unless_cancelled(flags_of, tmp_path):
    flags, out = flags_of("cpt_packed", engine="fsdp", max_steps=60, save_steps=0), tmp_path / "my run"
    job = submit(tmp_path, RECIPE, *words(**flags, out=out))
    wait_for_step(job, out, 2)
    job.send_signal(signal.SIGUSR1)
    printed = job.communicate(timeout=120)[0]
    assert "stopped by a signal and saved" in printed and "Traceback" not in printed
    assert (tmp_path / "asked").read_text() == "requeue 7\n" and not (out / "DONE").exists()

    step, job = log(out)[-1]["step"], submit(tmp_path, RECIPE, *words(**flags, out=out))
    wait_for_step(job, out, step + 1)
    cancel(job)
    printed = job.communicate(timeout=120)[0]
    assert job.returncode == 143 and "stopped by a signal and saved" in printed and "Traceback" not in printed

    printed, _ = (job := submit(tmp_path, RECIPE, *words(**flags, out=out))).communicate(timeout=240)
    assert job.returncode == 0 and "resuming from" in printed, printed
    assert (tmp_path / "asked").read_text() == "requeue 7\n"
    run("cpt_packed", **flags | dict(engine="ddp"), out=tmp_path / "alone")
    assert_same_log(out, tmp_path / "alone", rel=1e-3)


@pytest.mark.parametrize("has_saved", [False, True])
def test_a_job_that_misses_its_window_is_requeued_only_after_progress(has_saved, tmp_path):
    slow = 'touch "$ONEPAN_LAUNCHER/progress"; ' * has_saved + "echo up; exec sleep 5 > /dev/null 2>&1"
    job = submit(tmp_path, "recipe.py", seconds_left=11, srun=slow)
    assert job.stdout.readline() == "up\n"
    job.send_signal(signal.SIGUSR1)
    printed = job.communicate(timeout=60)[0]
    assert job.returncode == 1 and "raise the margin" in printed
    assert (tmp_path / "asked").exists() == has_saved == ("not queued again" not in printed)


def test_a_preset_stops_quietly(flags_of, tmp_path):
    env = os.environ | dict(PATH=f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}", VIRTUAL_ENV="-", NPROC="2")
    flags = flags_of("cpt_packed", max_steps=10**5, out=tmp_path)
    job = subprocess.Popen(["bash", ROOT / "launch" / "cpt_packed.sh", *words(**flags)], env=env, **PIPED)
    wait_for_step(job, tmp_path, 2)
    job.terminate()
    printed = job.communicate(timeout=120)[0]
    assert job.returncode == 143 and "stopped by a signal and saved" in printed and "Traceback" not in printed
