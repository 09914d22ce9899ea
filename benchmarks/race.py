"""Runs a case one update at a time, with a process for each setting of onepan or TRL."""

import contextlib
import importlib
import io
import math
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks import shapes, sides, workloads
from common import Source, cli
from common.flags import Bounded, flag
from common.world import join
from onepan.errors import Failure, require
from onepan.weights.loading import compute_dtype

Record = dict[str, Any]
Setting = list[str] | Record  # onepan's flags, or the arguments of TRL's config

ROOT = Path(__file__).parents[1]
SETTINGS = ROOT / "benchmarks" / "settings.json"
# A side's whole program. It runs in a checkout, and takes that checkout's `sides`.
PROGRAM = """
import sys
from multiprocessing.connection import Connection
from benchmarks import sides
link = Connection(int(sys.argv[1]))
name, *args = link.recv()
getattr(sides, name)(link, *args)
"""


@dataclass(kw_only=True)
class RaceFlags(Bounded):
    text: str | None = None
    gsm8k: str | None = None
    sudoku: str | None = None
    llmbar: str | None = None
    cases: list[str] = field(default_factory=lambda: list(workloads.CASES))
    """Of these, each runs whose file is given."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    """Of both sides. auto is fp32 on a CPU; on one with bf16 instructions, run both."""
    scale: int = flag(1, at_least=1)
    """Multiplies the batches, which are sized for a CPU."""

    def chosen(self) -> list[str]:
        require(set(self.cases) <= set(workloads.CASES), f"--cases are {', '.join(workloads.CASES)}")
        return [name for name in self.cases if getattr(self, workloads.CASES[name].data)]


def matmul_rate(dtype: str) -> float:
    """Floating-point operations a second in a large product, at its best."""
    device = join().device
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=compute_dtype(dtype, device))

    def seconds() -> float:
        start = sides.now()
        x @ x.T
        return sides.now() - start

    return 2 * size**3 / min(seconds() for _ in range(4))


class Race:
    """The data of a case: one update to warm up, and `timed` more."""

    def __init__(self, name: str, cfg: RaceFlags, timed: int, folder: Path) -> None:
        self.name, self.case, self.folder = name, workloads.CASES[name], folder
        case, data = self.case, getattr(cfg, self.case.data)
        with contextlib.redirect_stdout(io.StringIO()):
            model = shapes.saved_qwen3_5(cfg.model, folder / "model") if case.hybrid else cfg.model
            self.words = workloads.flags_of(case, data, model, cfg.teacher, case.batch * cfg.scale, folder)
            self.words += ["--dtype", cfg.dtype, "--max-steps", str(1 + timed)]
            self.flags = cli.parse(importlib.import_module(f"recipes.{case.recipe}").Config, self.words)
            self.flags.max_steps += 1  # onepan plans one more, so that it never comes to its last save
            planned = workloads.updates_of(case, self.flags)
        student, teacher = (Source(name).config for name in (model, cfg.teacher))
        self.planned_flops = [workloads.needed_flops(case, update, student, teacher) for update in planned]
        self.updates, self.flops = planned[:-1], self.planned_flops[:-1]

    @contextlib.contextmanager
    def side(self, setting: Setting, checkout: Path = ROOT) -> Iterator["Side"]:
        """A process that is ready for its first update."""
        job: tuple = ("peer", self.case, self.flags, self.updates, setting)
        planned = self.flops
        if isinstance(setting, list):
            job = ("onepan", self.case, [*self.words, *setting, "--out", tempfile.mkdtemp(dir=self.folder)])
            planned = self.planned_flops
        link, far_end = multiprocessing.Pipe()
        command = [sys.executable, "-c", PROGRAM, str(far_end.fileno())]
        with subprocess.Popen(command, cwd=checkout, pass_fds=[far_end.fileno()]) as process:
            try:
                far_end.close()
                link.send(job)
                yield Side(f"{self.name} with {setting}", link, planned)
            finally:
                process.kill()

    def check_same_work(self, ours: list[Record], theirs: list[Record]) -> None:
        """The two samplers draw different tokens, so in GRPO only their number can be compared."""
        is_half = compute_dtype(self.flags.dtype, join().device) != torch.float32
        tolerances = dict.fromkeys(["loss", "grad_norm"], 0.05 if is_half else 2e-3)
        for figure, tolerance in ({"tokens": 0.0} if self.case.recipe == "grpo" else tolerances).items():
            for mine, other in zip(ours, theirs):
                if not math.isclose(mine[figure], other[figure], rel_tol=tolerance):
                    raise Failure(f"{self.name}: the work differs: {figure} is {mine[figure]} and {other[figure]}")


class Side:
    """`records` has the figures of each update so far."""

    def __init__(self, name: str, link: Any, planned_flops: list[float]) -> None:
        self.records: list[Record] = []
        self._name, self._link = name, link
        reference = self._receive()["reference"]  # DPO's pass over all the updates, of which each bears its share
        self._shares = [reference * flops / sum(planned_flops) for flops in planned_flops]

    def _receive(self) -> Record:
        try:
            return self._link.recv()
        except (EOFError, ConnectionError):
            raise Failure(f"{self._name} has died") from None

    def update(self) -> Record:
        self._link.send("go")
        record = self._receive()
        for name in record.keys() & {"seconds", "inside"}:
            record[name] += self._shares[len(self.records)]
        self.records.append(record)
        return record
