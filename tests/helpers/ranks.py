"""Ranks for tests. They start at once, because they are forked from a process that has imported the libraries.

A Job is what torchrun would start. Ranks is a Job that stays, and runs whatever function it is sent.
"""

import faulthandler
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import pytest
import torch

from common import Run, join
from common.launching import launch
from common.process import configure
from helpers import runs
from onepan.errors import Failure

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
PATIENCE = 400  # seconds

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("common.engine.zero", "common.engine.fsdp", "common.run.run", "peft", "matplotlib.figure", "pytest"),
        *("recipes.sft", "recipes.grpo", "recipes.cpt_packed", "pandas", "chardet", "torch._inductor.compile_fx"),
        *("transformers.models.llama.modeling_llama", "transformers.models.qwen3.modeling_qwen3"),
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@dataclass
class AtStep:
    """Wraps a recipe's main, so that the last rank calls `action` at the end of a step, before any save."""

    step: int
    action: object

    def __call__(self, main):
        Run.save_due = runs.at_step(self.step, self.action)
        return main


def _rank(environment, output, function, args):
    gc.freeze()
    os.environ.update({name: str(value) for name, value in environment.items()})
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    faulthandler.enable()
    function(*args)


def _launch(program, argv, around):
    module = runs.module_of(program)
    sys.argv[1:] = argv
    launch(around(module.main) if around else module.main, module.Config, getattr(module, "ALIASES", None))


class Job:
    """Calls `function(*args)` on `size` new ranks. All print to the file `output`."""

    def __init__(self, function, args, output, size=1, per_node=None):
        self.output, per_node = Path(output), per_node or size
        shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=size, LOCAL_WORLD_SIZE=per_node)
        self.processes = []
        for rank in range(size):
            environment = shared | dict(RANK=rank, LOCAL_RANK=rank % per_node)
            self.processes.append(
                _CONTEXT.Process(target=_rank, args=(environment, output, function, args), daemon=True)
            )
            self.processes[-1].start()

    @classmethod
    def of(cls, program, argv, output, size=1, per_node=None, around=None):
        """A recipe with its flags. `around` wraps its main on every rank."""
        return cls(_launch, (program, argv, around), output, size, per_node)

    @property
    def printed(self):
        return self.output.read_text()

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def finish(self, grace=20.0):
        """The exit codes. Like torchrun, kills the ranks that outlive a failed one by `grace` seconds."""
        deadline = time.monotonic() + PATIENCE
        while (alive := [p.sentinel for p in self.processes if p.is_alive()]) and time.monotonic() < deadline:
            wait(alive, 0.1)
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + grace)
        self.kill()
        return [process.exitcode for process in self.processes]


def kill_at_step(step, program, **flags):
    """Start two ranks, and kill -9 one after that step's update and the other at once, as torchrun would."""
    job = Job.of(program, runs.words(**flags), f"{flags['out']}.printed", size=2, around=AtStep(step, die))
    assert job.finish(grace=0)[1] == -signal.SIGKILL, job.printed[-3000:]
    assert runs.log(flags["out"])[-1]["step"] >= step - 1, job.printed[-3000:]


def _serve(links):
    configure()
    link = links[join().rank]
    while True:
        function, args, options = link.recv()
        try:
            link.send(("result", function(*args, **options)))
        except Failure as failure:
            link.send(("failure", failure))
        except BaseException:
            link.send(("crash", traceback.format_exc()))


class Ranks:
    """Two ranks that serve one test after another, and start again after a crash."""

    def __init__(self, folder):
        self.folder, self.job = folder, None

    def start(self):
        self.links, far_ends = zip(*(_CONTEXT.Pipe() for _ in range(2)))
        self.job = Job(_serve, (far_ends,), self.folder / "output", size=2)

    def stop(self):
        if self.job:
            self.job.kill()
            self.job = None

    def call(self, function, *args, **options):
        """Each rank's result. A Failure must come from both ranks, and is raised here."""
        if not self.job:
            self.start()
        for link in self.links:
            link.send((function, args, options))
        results, deadline = {}, time.monotonic() + PATIENCE
        while len(results) < 2:
            for link in wait(self.links, 0.1):
                results[self.links.index(link)] = link.recv()
            codes = [process.exitcode for process in self.job.processes]
            crashes = [value for kind, value in results.values() if kind == "crash"]
            if crashes or codes != [None, None] or time.monotonic() > deadline:
                report = [*crashes, f"exit codes: {codes}", self.job.printed[-3000:]]
                self.stop()
                pytest.fail("\n".join(report))
        assert results[0][0] == results[1][0]
        if results[0][0] == "failure":
            raise results[0][1]
        return [results[0][1], results[1][1]]

    def run(self, program, **flags):
        return self.call(runs.run, program, **flags)[0]

    def run_until(self, step, program, size=2, **flags):
        """On both ranks, or with a size of 1 in this process."""
        if size == 1:
            return runs.run_until(step, program, **flags)
        return self.call(runs.run_until, step, program, **flags)


def torchrun(program, **flags):
    """For the tests of the launcher itself."""
    command = [*TORCHRUN, str(runs.ROOT / "recipes" / f"{program}.py"), *runs.words(**flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def workers(process):
    return psutil.Process(process.pid).children()


def wait_for_step(process, out, step):
    deadline, path = time.monotonic() + 180, Path(out) / "train_log.jsonl"
    while not (path.exists() and f'"step": {step},' in path.read_text()):
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)
