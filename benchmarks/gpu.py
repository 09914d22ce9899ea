"""Measures tokens a second, MFU and peak memory of four recipes on one GPU, beside transformers and any TRL.

python -m benchmarks.gpu

Without a GPU it runs the same code on a small model. launch/gpu_check.sh calls it.
"""

import contextlib
import gc
import io
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from benchmarks import gpu_cases, hf_side, recipe_side, trl_side
from benchmarks.gpu_cases import Case, random_model
from benchmarks.harness import Record, Turns, now, quietly, reset_peak, show, table
from benchmarks.recipe_flags import GROUP
from common import Example, Plan, cli, join, launch, say
from onepan.errors import first_line, is_out_of_memory
from onepan.model.cost import peak_flops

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


def run_onepan(turns: Turns, recipe: Any, cfg: Any) -> None:
    """Run the recipe's own `main` on random weights. It is in this process, to spare each row the imports."""

    def model_metrics(engine: Any) -> Record:
        flops, engine.model.flops = engine.model.flops, 0.0
        return {"flops": flops, "attention": "varlen" if engine.model.varlen else "SDPA"}

    with (
        patch("onepan.weights.loading.lazy_model", lambda source, *_, **__: random_model(source.name, False)),
        patch("common.engine.engine.changed_base_weights", lambda *_: set()),  # random weights have no files
        recipe_side.in_turns(recipe, turns, model_metrics),
    ):
        recipe.main(cfg)


def run_trl(turns: Turns, case: Case, cfg: Any, updates: list[list[Example]]) -> None:
    fitting = max(1, case.padded_tokens // max(example.n_tokens for update in updates for example in update))
    options = {"per_device_train_batch_size": 2 ** (fitting.bit_length() - 1), "gradient_checkpointing": False}
    trl_side.train(turns, case.recipe, cfg, updates, options | {"bf16": torch.cuda.is_available()}, random_model)


def attempt(side: Callable[[Turns], None]) -> list[Record] | str:
    """Run a side, and return the record of each update, or what went wrong. DPO's updates share its reference pass."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
        reset_peak()
    records: list[Record] = []
    try:
        with quietly(), contextlib.redirect_stderr(io.StringIO()):
            side(Turns(records.append))
    except Exception as error:  # the other rows are still worth having
        return "out of memory" if is_out_of_memory(error) else f"failed: {first_line(error)[:120]}"
    ready, *updates = records
    return [record | {"seconds": record["seconds"] + ready["reference"] / len(updates)} for record in updates]


def rate(amounts: list[float], records: list[Record]) -> float:
    return statistics.median([amount / record["seconds"] for amount, record in zip(amounts, records)][WARM_UP:])


def compare(case: Case, cfg: Config, model: Path, folder: Path, deadline: float) -> Iterator[Record]:
    count = WARM_UP + cfg.updates
    examples = gpu_cases.examples_of(case, count * case.rows)
    recipe, words = gpu_cases.recipe_of(case, examples, model, folder, count)
    flags = cli.parse(recipe.Config, words)
    plan, copies = Plan(flags, 1, [len(examples)]), GROUP if case.recipe == "grpo" else 1
    updates = [[examples[row] for row in plan.rows(n + 1) for _ in range(copies)] for n in range(count)]
    sides: dict[str, Callable[[Turns], None]] = {"onepan": partial(run_onepan, recipe=recipe, cfg=flags)}
    if case.is_compared:
        work = (case.recipe, flags, updates, case.padded_tokens, random_model)
        sides["transformers"] = lambda turns: hf_side.train(turns, *work)
    if case.is_compared and find_spec("trl"):
        sides["TRL"] = partial(run_trl, case=case, cfg=flags, updates=updates)

    tokens = [float(sum(example.n_tokens for example in update)) for update in updates]
    peak, ours = peak_flops(join().device), None
    for name, side in sides.items():
        row: Record = {"method": case.method, "model": case.shape + " LoRA" * case.lora, "side": name}
        records = attempt(side) if now() < deadline else LATE
        if isinstance(records, str):
            yield row | {"tokens/s": records}
            continue
        ours = records if name == "onepan" else ours
        row["tokens/s"] = f"{rate(tokens, records):,.0f}"
        row["MFU"] = f"{rate([record['flops'] for record in ours], records) / peak:.1%}" if ours and peak else "-"
        row["peak GiB"] = f"{records[-1]['megabytes'] / 2**10:.1f}" if torch.cuda.is_available() else "-"
        row["onepan's lead"] = f"{rate(tokens, ours) / rate(tokens, records):.2f}" if ours else "-"
        yield row | {"first loss": records[0]["loss"], "attention": records[0].get("attention", "SDPA")}


def main(cfg: Config) -> None:
    deadline, device = now() + cfg.seconds, join().device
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
                    Path(cfg.out).write_text(f"{title}\n\n{table(rows)}\n")
    show(rows, title)
    ours = [row["tokens/s"] for row in rows if row["side"] == "onepan"]
    if ours[0] == LATE or any(not cell[0].isdigit() and cell != LATE for cell in ours):
        raise SystemExit("a recipe could not be timed")
    if late := sum(row["tokens/s"] == LATE for row in rows):
        say(f"{late} rows were left out for time; raise LIMIT, or --seconds, to have them")


if __name__ == "__main__":
    launch(main, Config)
