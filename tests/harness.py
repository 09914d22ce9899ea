"""Running recipes from tests: in this process, on two long-lived ranks, or under a torchrun of their own."""

import contextlib
import gc
import importlib
import io
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from multiprocessing.connection import Client, Listener
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from common import cli
from common.messages import Failure

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]


def words(**flags):
    argv = []
    for name, value in flags.items():
        if value is not None:
            argv += [cli.flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]
    return argv


def run(program, *argv, **flags):
    """Run a recipe or tool in this process, and return what it printed."""
    module = importlib.import_module(program if "." in program else f"recipes.{program}")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            module.main(cli.parse(module.Config, [*map(str, argv), *words(**flags)], getattr(module, "ALIASES", None)))
        except SystemExit as stop:
            if stop.code:
                raise
    return printed.getvalue()


def run_until(step, program, **flags):
    """Run a recipe and stop it as a scheduler would, with SIGUSR1 to the last rank during `step`."""
    from common.run import Run

    end_step = Run.end_step

    def signalled(self, *args, **options):
        if self.step == step and self.world.rank == self.world.size - 1:
            os.kill(os.getpid(), signal.SIGUSR1)
        end_step(self, *args, **options)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Run, "end_step", signalled)
        run(program, **flags)


def log(out, event="train"):
    lines = [json.loads(line) for line in (Path(out) / "train_log.jsonl").read_text().splitlines()]
    return [line for line in lines if event is None or line["event"] == event]


def column(out, name, event="train"):
    return [line[name] for line in log(out, event)]


def weights(out):
    return {name: tensor for path in Path(out).glob("*.safetensors") for name, tensor in load_file(path).items()}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def samples(out):
    return [json.loads(line) for line in (Path(out) / "samples.jsonl").read_text().splitlines()]


def assert_same_log(a, b, names=("loss", "grad_norm", "lr"), rel=1e-4):
    assert len(log(a)) == len(log(b)) > 0
    for name in names:
        assert column(a, name) == pytest.approx(column(b, name), rel=rel, abs=1e-6), name
    assert column(a, "loss", "final_eval") == pytest.approx(column(b, "loss", "final_eval"), rel=rel, abs=1e-6)


def assert_identical(a, b):
    """The same weights bit for bit, and the same log but for the clock."""
    ours, theirs = weights(a), weights(b)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    first, second = (
        [{k: v for k, v in line.items() if not k.endswith("_sec")} for line in log(x, None)] for x in (a, b)
    )
    assert first == second


def gradients(out):
    """The gradient of a one-step run without clipping, read back from Adam's first moment."""
    tensors = load_file(next(Path(out).glob("checkpoint-1/training/*.safetensors")))
    return {k.split("/")[1]: v / 0.1 for k, v in tensors.items() if k.endswith("/exp_avg")}


def assert_same_gradients(ours, model, rel=1e-5):
    """`ours` maps names to gradients; `model` holds the expected ones."""
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    assert expected and expected.keys() <= ours.keys()
    difference = torch.cat([(ours[name] - grad).flatten() for name, grad in expected.items()]).double().norm()
    size = torch.cat([grad.flatten() for grad in expected.values()]).double().norm()
    assert size > 0 and difference <= rel * size, f"off by {difference / size:.1e}"
    for name, grad in expected.items():
        assert (ours[name] - grad).norm() <= 20 * rel * grad.norm() + 0.1 * rel * size, name


def torchrun(program, **flags):
    command = [*TORCHRUN, str(ROOT / "recipes" / f"{program}.py"), *words(**flags)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def workers(process):
    import psutil

    return psutil.Process(process.pid).children()


def wait_for_step(process, out, step):
    deadline, path = time.monotonic() + 180, Path(out) / "train_log.jsonl"
    while not (path.exists() and f'"step": {step},' in path.read_text()):
        assert process is None or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Ranks:
    """Two ranks under one torchrun, which run whatever function they are sent. Starting them is the slow part."""

    def __init__(self, folder):
        self.folder, self.process = folder, None

    def start(self):
        with (self.folder / "output").open("w") as output, Listener() as listener:
            self.process = subprocess.Popen([*TORCHRUN, __file__, listener.address], stdout=output, stderr=output)
            listener._listener._socket.settimeout(180)
            links = [listener.accept() for _ in range(2)]
        self.links = sorted(links, key=lambda link: link.recv())

    def stop(self):
        if self.process:
            for worker in workers(self.process) if self.process.poll() is None else []:
                worker.kill()
            self.process.kill()
            self.process.wait()
            self.process = None

    def call(self, function, *args, **options):
        """Each rank's result. A Failure must come from both ranks, and is raised here."""
        if not self.process:
            self.start()
        for link in self.links:
            link.send((function, args, options))
        results, deadline = {}, time.monotonic() + 400  # DeepSpeed compiles an op the first time
        while len(results) < 2:
            for rank, link in enumerate(self.links):
                if rank not in results and link.poll(0.01):
                    try:
                        results[rank] = link.recv()
                    except EOFError:
                        results[rank] = "crash", (self.folder / "output").read_text()[-3000:]
            crashes = [value for kind, value in results.values() if kind == "crash"]
            if crashes or time.monotonic() > deadline:
                self.stop()
                pytest.fail(
                    crashes[0] if crashes else "the ranks hang:\n" + (self.folder / "output").read_text()[-3000:]
                )
        assert results[0][0] == results[1][0]
        if results[0][0] == "failure":
            raise results[0][1]
        return [results[0][1], results[1][1]]

    def run(self, program, **flags):
        return self.call(run, program, **flags)[0]


def _serve(address):
    from common.world import join

    link = Client(address)
    link.send(join().rank)
    importlib.import_module("recipes.cpt_packed")
    gc.freeze()
    while True:
        function, args, options = link.recv()
        try:
            link.send(("result", function(*args, **options)))
        except Failure as failure:
            link.send(("failure", type(failure)(str(failure))))
        except BaseException:
            link.send(("crash", traceback.format_exc()))


if __name__ == "__main__":
    _serve(sys.argv[1])
