"""Times each recipe from the end of its imports to its first evaluation: with an empty cache, and a second time.

python -m benchmarks.start_up --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json
"""

import contextlib
import importlib
import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks import workloads
from benchmarks.harness import Record, in_new_process, quietly, show, timed
from benchmarks.race import RaceFlags
from benchmarks.recipe_side import Stop, launch_recipe
from benchmarks.workloads import Case
from common import Run, launch

CASES = {name: workloads.CASES[name] for name in [*workloads.CORE, "sudoku", "reward-model"]}
CASES |= {"one-shot-em": Case("one_shot_em", "gsm8k", 8, ()), "seminat": Case("seminat_fsdp", "gsm8k", 8, ())}


def seconds_to_start(name: str, has_lora: bool, words: list[str]) -> float:
    """Time a recipe up to its first evaluation, or up to DPO's reference pass, which grows with the run."""
    from transformers import LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401

    if has_lora:  # PEFT would import this while it adds the adapter
        importlib.import_module("peft")
        with contextlib.suppress(ImportError):
            importlib.import_module("peft.tuners.lora.bnb")
    recipe = importlib.import_module(f"recipes.{name}")
    with (
        patch.object(Run, "resume", side_effect=Stop),
        patch.object(recipe, "reference_table", side_effect=Stop, create=True),
    ):
        return timed(launch_recipe, recipe, words).seconds


def measure(name: str, case: Case, cfg: RaceFlags) -> Record:
    record: Record = {"case": name}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, ONEPAN_CACHE=f"{folder}/cache"), quietly():
        words = workloads.flags_of(case, getattr(cfg, case.data), cfg.model, cfg.teacher, case.batch, Path(folder))
        for which in ("first", "second"):
            seconds = in_new_process(seconds_to_start, case.recipe, case.lora, [*words, "--out", f"{folder}/{which}"])
            record[f"{which} start, s"] = f"{seconds:.1f}"
    return record


def main(cfg: RaceFlags) -> None:
    show([measure(name, case, cfg) for name, case in CASES.items() if getattr(cfg, case.data)])


if __name__ == "__main__":
    launch(main, RaceFlags)
