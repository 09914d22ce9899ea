"""Ranks in fresh processes that start at once, because they are forked from one that has imported the libraries."""

import importlib
import multiprocessing
import os
import socket
import sys
import time
from multiprocessing.connection import wait

import harness

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("common.zero_engine", "common.torch_engines", "common.run", "peft", "matplotlib.figure", "pytest"),
        *("transformers.models.llama.modeling_llama", "transformers.models.qwen3.modeling_qwen3"),
    ]
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(environment, recipe, argv, output, around):
    import gc

    import torch

    from common import cli

    gc.freeze()
    os.environ.update(environment)
    torch.set_num_threads(1)
    for stream in (1, 2):
        os.dup2(os.open(output, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream)
    module = importlib.import_module(f"recipes.{recipe}")
    sys.argv[1:] = argv
    cli.launch(around(module.main) if around else module.main, module.Config, getattr(module, "ALIASES", None))


def start(recipe, argv, output, size=1, per_node=None, around=None):
    """What torchrun would start. `around` wraps the recipe's main on every rank; all print to the file `output`."""
    shared = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), WORLD_SIZE=size, LOCAL_WORLD_SIZE=per_node or size)
    processes = []
    for rank in range(size):
        environment = {k: str(v) for k, v in (shared | dict(RANK=rank, LOCAL_RANK=rank % (per_node or size))).items()}
        processes.append(CONTEXT.Process(target=_rank, args=(environment, recipe, argv, output, around), daemon=True))
        processes[-1].start()
    return processes


def finish(processes, grace=20.0):
    """The exit codes. Like torchrun, kills the ranks that outlive a failed one by `grace` seconds."""
    deadline = time.monotonic() + 400  # DeepSpeed compiles an op the first time
    while (alive := [p.sentinel for p in processes if p.is_alive()]) and time.monotonic() < deadline:
        wait(alive, 0.1)
        if any(p.exitcode for p in processes):
            deadline = min(deadline, time.monotonic() + grace)
    for process in processes:
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def kill_at_step(step, recipe, **flags):
    """Start two ranks, and kill -9 both once that step is logged."""
    processes = start(recipe, harness.words(**flags), f"{flags['out']}.printed", size=2)
    harness.wait_for_step(None, flags["out"], step)
    for process in processes:
        process.kill()
    finish(processes)
