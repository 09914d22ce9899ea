"""Faults from outside: random kills, a dead rank, a second job, wandb going down, and too little memory."""

import os
import signal
import subprocess
import sys
import time
from functools import partial

import chaos
import psutil
import pytest
import torch

from common.launching import launch
from helpers.ranks import AtStep, Job, die, wait_for_step
from helpers.runs import ROOT, assert_identical, log, run, words
from onepan.group import all_cores
from recipes import sft

pytestmark = pytest.mark.slow


def test_random_kills():
    assert chaos.main(chaos.Config(kills=2, seed=1, per_run=2)).total() == 2


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_the_other_ranks_name_a_dead_one_and_leave(ranks, flags_of, engine, tmp_path):
    flags = flags_of("sft", engine=engine, save_steps=1)
    job = Job.of("sft", words(**flags, out=tmp_path / "out"), tmp_path / "said", 2, around=AtStep(2, die))
    assert job.finish() == [1, -signal.SIGKILL]
    said = (tmp_path / "said").read_text()
    assert said.count("onepan: error: another rank has died") == 1 and "Traceback" not in said
    assert "checkpoint-1" in ranks.run("sft", **flags, out=tmp_path / "out")


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_second_job_on_one_folder_is_refused_and_harms_nothing(flags_of, alone, tmp_path):
    argv = words(**flags_of("sft"), out=tmp_path / "out")
    first = Job.of("sft", argv, tmp_path / "first", around=AtStep(2, pause))
    wait_for_step(None, tmp_path / "out", 2)
    assert Job.of("sft", argv, tmp_path / "second", size=2).finish() == [2, 2]
    assert (tmp_path / "second").read_text().count("in use by a run that is still going") == 1
    os.kill(first.processes[0].pid, signal.SIGCONT)
    assert first.finish() == [0]
    assert_identical(tmp_path / "out", alone("sft"))


def kill_wandb():
    (service,) = [child for child in psutil.Process().children() if "wandb" in child.name()]
    service.kill()
    service.wait()


def test_training_outlives_wandb(flags_of, tmp_path):
    flags = flags_of("grpo", max_steps=6)
    argv = words(**flags, use_wandb=True, wandb_mode="offline", out=tmp_path / "out")
    assert Job.of("grpo", argv, tmp_path / "said", around=AtStep(2, kill_wandb)).finish() == [0]
    assert (tmp_path / "said").read_text().count("warning: wandb has failed") == 1
    run("grpo", **flags, out=tmp_path / "plain")
    assert_identical(tmp_path / "out", tmp_path / "plain")


def test_running_out_of_memory_names_the_flags_that_help(flags_of, tmp_path):
    """The adapter would take petabytes."""
    flags = flags_of("one_shot_em", lora_r=2**45, out=tmp_path / "out")
    assert Job.of("one_shot_em", words(**flags), tmp_path / "said").finish() == [1]
    said = (tmp_path / "said").read_text()
    assert "onepan: error: out of memory: lower --sample-batch" in said and "Traceback" not in said
    assert "lower --micro-tokens, add --gradient-checkpointing" in said and not (tmp_path / "out" / "DONE").exists()
    run("one_shot_em", **flags | dict(lora_r=2))
    assert len(log(tmp_path / "out")) == 3


# A collective that is still under way as the program ends stands for a thread that is slow to free its tensor.
ENDS_ON_A_COLLECTIVE = """
import atexit, weakref
import torch
from common import join

atexit.register(lambda: print("still held" if last else "freed"))
join()
tensor = torch.ones(10**6)
last = weakref.WeakValueDictionary(tensor=tensor)
torch.distributed.all_gather([torch.empty(10**6)], tensor, async_op=True)
del tensor
"""


def test_the_last_collective_is_freed_before_python_shuts_down():
    done = subprocess.run([sys.executable, "-c", ENDS_ON_A_COLLECTIVE], cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "freed\n"), done.stderr


@pytest.mark.parametrize("silent", [0, 1])
def test_a_silent_rank_ends_the_run_and_a_busy_one_does_not(flags_of, silent, tmp_path):
    """A stopped process closes no connection, just as a dead node."""
    argv = words(**flags_of("sft"), rank_timeout=0.03, out=tmp_path / "out")
    job = Job.of("sft", argv, tmp_path / "said", 2, around=AtStep(1, partial(time.sleep, 3)))
    wait_for_step(None, tmp_path / "out", 2)
    assert job.finish() == [0, 0]
    argv += words(max_steps=10**5)
    job = Job.of("sft", argv, tmp_path / "said", 2)
    wait_for_step(None, tmp_path / "out", 5)
    os.kill(job.processes[silent].pid, signal.SIGSTOP)
    assert job.finish(grace=0)[1 - silent] == 1
    assert f"onepan: error: rank {silent} has been silent for 0.03 minutes (--rank-timeout)" in job.printed


def on_no_interface(argv):
    os.environ["GLOO_SOCKET_IFNAME"] = "nothing0"
    sys.argv[1:] = argv
    launch(sft.main, sft.Config)


def test_ranks_that_cannot_connect_name_the_setting(flags_of, tmp_path):
    job = Job(on_no_interface, (words(**flags_of("sft"), out=tmp_path / "out"),), tmp_path / "said", size=2)
    assert job.finish() == [1, 1]
    assert "Set GLOO_SOCKET_IFNAME" in job.printed and "Traceback" not in job.printed


WITHOUT = """
import sys
sys.modules.update(deepspeed=None, wandb=None)
from common import cli
from onepan.errors import UserError
from recipes import sft
for more in (["--engine", "zero2"], ["--use-wandb"], ["--engine", "fsdp"]):
    try:
        sft.main(cli.parse(sft.Config, sys.argv[1:] + more))
    except UserError as error:
        print(error)
"""


def test_an_install_without_deepspeed_or_wandb(flags_of, tmp_path):
    command = [sys.executable, "-c", WITHOUT, *words(**flags_of("sft"), out=tmp_path)]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    assert "pip install deepspeed" in printed and "pip install wandb" in printed and (tmp_path / "DONE").exists()
    assert "deepspeed" not in (tmp_path / "train_config.json").read_text()


def test_an_offloaded_optimizer_gets_its_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(24))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with all_cores():
        assert torch.get_num_threads() == 3
    assert torch.get_num_threads() == 1
