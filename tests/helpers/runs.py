"""Running a recipe or tool in this process, and reading what it left."""

import contextlib
import importlib
import importlib.util
import io
import json
import os
import signal
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from common import Run, cli
from common.flags import spelled, with_flags
from common.run import checkpointer, curves
from onepan.errors import Failure

ROOT = Path(__file__).parents[2]


def words(**flags):
    argv = []
    for name, value in flags.items():
        if value is not None:
            argv += [spelled(name), *map(str, value if isinstance(value, list | tuple) else [value])]
    return argv


def module_of(program):
    """A recipe by its name, any module by its dotted name, or a copy of a recipe by its path."""
    if isinstance(program, ModuleType):
        return program
    if isinstance(program, Path):
        spec = importlib.util.spec_from_file_location(program.stem, program)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return importlib.import_module(program if "." in program else f"recipes.{program}")


def run(program, *argv, draw=False, **flags):
    """Run a recipe or tool in this process, and return what it printed.

    Drawing curves.png would be three quarters of a tiny run's time, so a recipe does so only with `draw`.
    """
    module = module_of(program)
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.MonkeyPatch.context() as patch:
        if not draw and not module.__name__.startswith("data_tools."):
            patch.setattr(curves, "plot", lambda *_: None)
        # Reading the flags' docstrings would be a sixth of the rest.
        patch.setattr("tyro._docstrings.get_field_docstring", lambda *_, **__: None)
        try:
            module.main(cli.parse(module.Config, [*map(str, argv), *words(**flags)], getattr(module, "ALIASES", None)))
        except SystemExit as stop:
            if stop.code:
                raise
        except Failure as failure:  # as `launch` prints it
            failure.args = (with_flags(str(failure)),)
            raise
    return printed.getvalue()


def at_step(step, action):
    """Run.save_due, but the last rank first calls `action` at the end of `step`."""
    save_due = Run.save_due

    def patched(run):
        if run.step == step:
            run.wait_for_save()
        if run.step == step and run.world.rank == run.world.size - 1:
            action()
        return save_due(run)

    return patched


def track_runs(monkeypatch):
    """A list that gets each Run that is made from now on."""
    made, init = [], Run.__init__

    def tracked(run, *args):
        init(run, *args)
        made.append(run)

    monkeypatch.setattr(Run, "__init__", tracked)
    return made


def each_step_takes(seconds, monkeypatch):
    """Make the clock that decides when to save follow the steps of the latest Run."""
    made = track_runs(monkeypatch)
    clock = SimpleNamespace(monotonic=lambda: seconds * (made[-1].step if made else 0))
    monkeypatch.setattr(checkpointer, "time", clock)


def run_until(step, program, **flags):
    """Run a recipe and stop it as a scheduler would, with SIGUSR1 to the last rank during `step`."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        patch.setattr(Run, "save_due", at_step(step, lambda: os.kill(os.getpid(), signal.SIGUSR1)))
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


def samples(out, name="samples.jsonl"):
    return [json.loads(line) for line in (Path(out) / name).read_text().splitlines()]


def assert_same_log(a, b, names=("loss", "grad_norm", "lr"), rel=1e-4):
    assert len(log(a)) == len(log(b)) > 0
    for name in names:
        assert column(a, name) == pytest.approx(column(b, name), rel=rel, abs=1e-6), name
    assert column(a, "loss", "final_eval") == pytest.approx(column(b, "loss", "final_eval"), rel=rel, abs=1e-6)


def is_measured(name):
    """Whether a log's field is about the machine."""
    return name.endswith("_sec") or name in ("mfu", "peak_memory_gib")


def assert_identical(a, b):
    """The same weights bit for bit, and the same log but for the clock."""
    ours, theirs = weights(a), weights(b)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not torch.equal(ours[name], theirs[name])] == []
    first, second = ([{k: v for k, v in line.items() if not is_measured(k)} for line in log(x, None)] for x in (a, b))
    assert first == second


def gradients(out, step=1):
    """The gradient of a one-step run without clipping, read back from Adam's first moment."""
    tensors = weights(Path(out, f"checkpoint-{step}", "training"))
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
