"""A case's work, and its sides: a process for each setting of onepan or TRL, which runs one update at a time."""

import contextlib
import copy
import importlib
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from benchmarks import recipe_side, shapes, trl_side, workloads
from benchmarks.harness import ROOT, Record, loop_in_process, quietly, timed
from benchmarks.workloads import Case
from common import Source, cli, flag, join, require
from common.flags import Bounded
from onepan.weights.loading import compute_dtype

Setting = list[str] | Record  # onepan's flags, or the arguments of TRL's config

SETTINGS = ROOT / "benchmarks" / "settings.json"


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
    vision_model: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    max_image_size: int = 512
    """For the cases with pictures. SmolVLM makes one tile of 512, five of 1024, and by default 13 of 2048."""
    dtype: Literal["fp32", "bf16"] = "bf16"
    """Of both sides. A processor without bf16 instructions needs fp32."""
    scale: int = flag(1, at_least=1)
    """Multiplies the batches, which are sized for a CPU."""

    def chosen(self) -> list[str]:
        require(set(self.cases) <= set(workloads.CASES), f"--cases are {', '.join(workloads.CASES)}")
        names = [name for name in self.cases if getattr(self, workloads.CASES[name].data)]
        require(names, "give the file of at least one case: --text, --gsm8k, --sudoku or --llmbar")
        return names


class Race:
    """The data of a case: one update to warm up, and `updates` more."""

    def __init__(self, name: str, cfg: RaceFlags, updates: int, folder: Path, case: Case | None = None) -> None:
        self.name, self.case, self.folder = name, case or workloads.CASES[name], folder
        self.dtype = compute_dtype(cfg.dtype, join().device)
        case, data = self.case, getattr(cfg, self.case.data)
        with quietly():
            model = shapes.saved_qwen3_5(cfg.model, folder / "model") if case.hybrid else cfg.model
            model = cfg.vision_model if case.pictures else model
            self.words = workloads.flags_of(case, data, model, cfg.teacher, case.batch * cfg.scale, folder)
            self.words += ["--dtype", cfg.dtype, "--max-steps", str(1 + updates)]
            self.words += ["--max-image-size", str(cfg.max_image_size)] * case.pictures
            if self.dtype != torch.float32:  # TRL's rounding hides small updates, so the sides' weights would part
                self.words += ["--lr", "1e-9"]
            self.flags = cli.parse(importlib.import_module(f"recipes.{case.recipe}").Config, self.words)
            self.updates = workloads.updates_of(case, copy.copy(self.flags))  # TRL's process needs no processor
        student, teacher = (Source(name).config for name in (model, cfg.teacher))
        self.flops = [workloads.needed_flops(case, update, student, teacher) for update in self.updates]

    def matmul_rate(self) -> float:
        """Measure the floating-point operations a second in a large product, at its best."""
        size = 2048 if join().device.type == "cpu" else 8192
        x = torch.randn(size, size, device=join().device, dtype=self.dtype)
        return 2 * size**3 / min(timed(torch.matmul, x, x.T).seconds for _ in range(4))

    @contextlib.contextmanager
    def side(self, setting: Setting, checkout: Path = ROOT) -> Iterator[Callable[..., Record]]:
        """Start a side, and yield a function that runs its next update and returns the record, or saves to a folder."""
        if isinstance(setting, list):
            words = [*self.words, *setting, "--out", tempfile.mkdtemp(dir=self.folder)]
            process = loop_in_process(recipe_side.train, self.case.recipe, words, checkout=checkout)
        else:
            options = {"bf16": self.dtype == torch.bfloat16, **setting}
            process = loop_in_process(trl_side.train_alone, self.case.recipe, self.flags, self.updates, options)
        with process as turn:
            reference = turn()["reference"]  # DPO's pass over all the updates, of which each bears its share
            shares = (reference * flops / sum(self.flops) for flops in self.flops)

            def update(folder: str | None = None) -> Record:
                if folder:
                    return turn(folder)
                record, share = turn(), next(shares)
                return record | {name: record[name] + share for name in record.keys() & {"seconds", "inside"}}

            yield update

    def check_same_work(self, ours: list[Record], theirs: list[Record]) -> None:
        """Fail if the sides' losses or gradient norms differ. In GRPO, whose samplers differ, compare the tokens.

        bf16 can move one update's gradient norm 4% from fp32's on either side, so there the mean gap counts.
        """
        tolerance, combine = (2e-3, max) if self.dtype == torch.float32 else (0.05, statistics.mean)
        tolerances = {"tokens": 0.0} if self.case.recipe == "grpo" else dict.fromkeys(["loss", "grad_norm"], tolerance)
        for metric, allowed in tolerances.items():
            gaps = [abs(mine[metric] - other[metric]) / (abs(mine[metric]) or 1) for mine, other in zip(ours, theirs)]
            is_close = all(map(math.isfinite, gaps)) and combine(gaps) <= allowed
            require(is_close, f"{self.name}: the work differs: {metric} is off by {combine(gaps):.1%}")
