"""A user's copy of a released recipe still runs, stops and resumes, and gives what today's recipe gives."""

from pathlib import Path

import pytest

from helpers.runs import assert_same_log, run, run_until


@pytest.mark.parametrize("recipe", ["sft", "grpo"])
def test_a_copy_of_a_released_recipe(flags_of, alone, saved, recipe, tmp_path):
    copy, changes = Path(__file__).parent / "released" / f"{recipe}.py", dict(model=saved("moe"), balance_coef=0.5)
    changes |= dict(temperature=10) if recipe == "grpo" else {}  # so that rewards differ
    flags = flags_of(recipe, **changes, out=tmp_path)
    assert "updates of" in run(copy, **flags, dry_run=True)
    run_until(1, copy, **flags)
    assert "checkpoint-1" in run(copy, **flags)
    assert_same_log(tmp_path, alone(recipe, **changes), ("loss", "grad_norm", "tokens", "balance_loss"))
