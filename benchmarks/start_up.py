"""Each recipe's seconds from the end of its imports to its first evaluation: with an empty cache, and a second time.

python -m benchmarks.start_up --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json
"""

import contextlib
import importlib
import io
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.race import RaceFlags
from benchmarks.workloads import Case
from common import Run, cli
from common.console import say
from data_tools.shared.table import table

CASES = {name: workloads.CASES[name] for name in [*workloads.CORE, "reward-model"]}
CASES |= {"one-shot-em": Case("one_shot_em", "gsm8k", 8, ()), "seminat": Case("seminat_fsdp", "gsm8k", 8, ())}


class _Started(Exception):
    pass


def seconds_to_start(case: Case, words: list[str]) -> float:
    """DPO's reference pass grows with the run, so the clock stops before it."""
    from transformers import LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401

    if case.lora:  # PEFT would import this while it adds the adapter
        importlib.import_module("peft")
        with contextlib.suppress(ImportError):
            importlib.import_module("peft.tuners.lora.bnb")
    recipe: Any = importlib.import_module(f"recipes.{case.recipe}")
    start = time.perf_counter()
    with (
        patch.object(Run, "resume", side_effect=_Started),
        patch.object(recipe, "reference_table", side_effect=_Started, create=True),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Started),
    ):
        recipe.main(cli.parse(recipe.Config, words))
    return time.perf_counter() - start


def main(cfg: RaceFlags) -> None:
    lines = []
    for name, case in CASES.items():
        if not (data := getattr(cfg, case.data)):
            continue
        line = {"case": name}
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONEPAN_CACHE"] = f"{folder}/cache"
            with contextlib.redirect_stdout(io.StringIO()):
                words = workloads.flags_of(case, data, cfg.model, cfg.teacher, case.batch, Path(folder))
            for start in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds = pool.submit(seconds_to_start, case, [*words, "--out", f"{folder}/{start}"]).result()
                line[f"{start} start, s"] = f"{seconds:.1f}"
        lines.append(line)
    say(table(lines))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(RaceFlags)))
