"""Tokens a second, MFU and peak memory of four recipes on one GPU, beside stock transformers, and TRL if it is there.

python -m benchmarks.gpu

Without a GPU it runs the same code on a small model. launch/gpu_check.sh calls it.
"""

import contextlib
import gc
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import gpu_cases, stock
from benchmarks.gpu_cases import Case
from common import Example, Model, Plan, Run, Source, cli, join
from common.console import say
from data_tools.shared.table import table
from onepan import files
from onepan.errors import first_line, is_out_of_memory
from onepan.model.cost import peak_flops
from onepan.weights import loading

LATE = "left out for time"
WARM_UP = 1  # updates that are not timed


@dataclass
class Config:
    updates: int = 3
    """That are timed, for each side. The table has their median."""
    seconds: float = 300
    """Whatever has not begun in time is left out."""
    out: str | None = None
    """Also write the table to this file."""


@dataclass
class Timing:
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    flops: list[float] = field(default_factory=list)
    attention: str = "SDPA"


class _Enough(Exception):
    pass


def now() -> float:
    if join().device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def load(folder: str, frozen: bool) -> Any:
    device = join().device
    return gpu_cases.random_model(folder, torch.bfloat16 if frozen and device.type == "cuda" else torch.float32, device)


def time_onepan(recipe: Any, cfg: Any) -> Timing:
    """The recipe's own `main`, until just before its last save. Each of DPO's updates bears its reference pass."""
    timing, models, started, before = Timing(), [], [0.0], [0.0]
    load_model, log, steps = Model.load, Run.log, Run.remaining_steps
    reference_table = getattr(recipe, "reference_table", None)

    def loaded(*args: Any, **options: Any) -> Model:
        models.append(load_model(*args, **options))
        return models[0]

    def timed_reference(engine: Any, data: Any, *args: Any) -> Any:
        assert reference_table
        for batch in engine.evaluate(data[:1]):  # a warm-up
            engine(batch)
        start = now()
        found = reference_table(engine, data, *args)
        before[0] = (now() - start) / cfg.max_steps
        return found

    def timed_steps(run: Run) -> Iterator[int]:
        for step in steps(run):
            started[0], models[0].flops = now(), 0.0
            yield step

    def logged(run: Run, **metrics: Any) -> None:
        timing.seconds.append(now() - started[0] + before[0])
        timing.losses.append(metrics["loss"])
        timing.attention = "varlen" if models[0].varlen else "SDPA"
        timing.flops.append(models[0].flops)
        log(run, **metrics)
        if run.step == cfg.max_steps:
            raise _Enough

    def random_weights(source: Source, needs_head: bool = True) -> Any:
        return gpu_cases.random_model(source.name, torch.float32, join().device)

    recipe.reference_table = timed_reference
    with (
        patch.object(loading, "lazy_model", random_weights),
        patch("common.engine.engine.changed_base_weights", lambda *_: set()),  # random weights have no files
        patch.object(Model, "load", loaded),
        patch.multiple(Run, log=logged, remaining_steps=timed_steps),
        contextlib.suppress(_Enough),
    ):
        try:
            recipe.main(cfg)
        finally:
            if Run._open:  # it would hold the model's memory
                Run._open.close()
    return timing


def time_stock(case: Case, cfg: Any, updates: list[list[Example]]) -> Timing:
    timing, start = Timing(), now()
    for loss in stock.train(case.recipe, load, cfg, updates, case.padded_tokens):
        timing.seconds.append(now() - start)
        timing.losses.append(loss)
        start = now()
    return timing


def time_trl(case: Case, cfg: Any, updates: list[list[Example]]) -> Timing:
    from benchmarks import sides

    reports: list[dict[str, float]] = []
    link: Any = SimpleNamespace(send=reports.append, recv=lambda: None)
    fitting = max(1, case.padded_tokens // max(example.n_tokens for update in updates for example in update))
    options = {"per_device_train_batch_size": 2 ** (fitting.bit_length() - 1), "gradient_checkpointing": False}
    sides.peer(link, case, cfg, updates, options, load)  # type: ignore[arg-type]
    return Timing([report["seconds"] for report in reports[1:]], [report["loss"] for report in reports[1:]])


def attempt(side: Callable[[], Timing]) -> tuple[Timing | str, str]:
    """Its timing or what went wrong, and its peak memory."""
    is_gpu = join().device.type == "cuda"
    gc.collect()
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return side(), f"{torch.cuda.max_memory_allocated() / 2**30:.1f}" if is_gpu else "-"
    except Exception as error:  # the other rows are still worth having
        return "out of memory" if is_out_of_memory(error) else f"failed: {first_line(error)[:120]}", "-"


def compare(case: Case, cfg: Config, model: Path, folder: Path, deadline: float) -> Iterator[dict[str, Any]]:
    count = WARM_UP + cfg.updates
    examples = gpu_cases.examples_of(case, count * case.rows)
    recipe, words = gpu_cases.recipe_of(case, examples, model, folder, count)
    flags = cli.parse(recipe.Config, words)
    plan, copies = Plan(flags, 1, [len(examples)]), gpu_cases.GROUP if case.recipe == "grpo" else 1
    updates = [[examples[row] for row in plan.rows(n + 1) for _ in range(copies)] for n in range(count)]
    sides = {"onepan": partial(time_onepan, recipe, flags)}
    if not case.flags:
        sides["transformers"] = partial(time_stock, case, flags, updates)
    if not case.flags and find_spec("trl"):
        sides["TRL"] = partial(time_trl, case, flags, updates)

    def rate(amounts: list[float], timing: Timing) -> float:
        return statistics.median([amount / seconds for amount, seconds in zip(amounts, timing.seconds)][WARM_UP:])

    tokens = [float(sum(example.n_tokens for example in update)) for update in updates]
    peak, ours = peak_flops(join().device), None
    for name, side in sides.items():
        row: dict[str, Any] = {"method": case.method, "model": case.shape + " LoRA" * case.lora, "side": name}
        timing, memory = attempt(side) if time.monotonic() < deadline else (LATE, "-")
        if isinstance(timing, str):
            yield row | {"tokens/s": timing}
            continue
        ours = timing if name == "onepan" else ours
        row["tokens/s"] = f"{rate(tokens, timing):,.0f}"
        row["MFU"] = f"{rate(ours.flops, timing) / peak:.1%}" if ours and peak else "-"
        row["peak GiB"] = memory
        row["onepan's lead"] = f"{rate(tokens, ours) / rate(tokens, timing):.2f}" if ours else "-"
        yield row | {"first loss": timing.losses[0], "attention": timing.attention}


def main(cfg: Config) -> None:
    deadline, device = time.monotonic() + cfg.seconds, join().device
    cases = gpu_cases.CASES
    if device.type == "cuda":
        title = f"On one {torch.cuda.get_device_name(device)}, in bf16, with torch {torch.__version__}."
    else:
        title = "There is no GPU here. This ran on the CPU with a small model, and says nothing about a GPU's speed."
        small = {"shape": "small", "shrink": 32, "micro_tokens": 512, "padded_tokens": 256}
        cases = [replace(case, rows=min(case.rows, 4), **small) for case in cases if not case.flags]  # type: ignore[arg-type]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for shape in dict.fromkeys(case.shape for case in cases):
            gpu_cases.save_shape(shape, Path(scratch, shape))
        for n, case in enumerate(cases):
            (folder := Path(scratch, str(n))).mkdir()
            for row in compare(case, cfg, Path(scratch, case.shape), folder, deadline):
                rows.append(row)
                say(f"{row['method']}, {row['model']}, {row['side']}: {row['tokens/s']}")
                if cfg.out:  # at once, in case the time runs out
                    files.write_text(Path(cfg.out), f"{title}\n\n{table(rows)}\n")
    say(f"\n{title}\n\n{table(rows)}")
    ours = [row["tokens/s"] for row in rows if row["side"] == "onepan"]
    if ours[0] == LATE or any(not rate[0].isdigit() and rate != LATE for rate in ours):
        raise SystemExit("a recipe could not be timed")
    if late := sum(row["tokens/s"] == LATE for row in rows):
        say(f"{late} rows were left out for time; raise LIMIT, or --seconds, to have them")


if __name__ == "__main__":
    cli.launch(main, Config)
