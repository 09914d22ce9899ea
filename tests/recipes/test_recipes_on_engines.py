"""Every recipe gives one result on any engine, and resumes exactly."""

import pytest

from helpers import cases
from helpers.ranks import kill_at_step
from helpers.runs import assert_identical, assert_same_log, column, samples

ENGINES, SAMPLING = cases.ENGINES, cases.SAMPLING
RECIPES = cases.RECIPES[1:]  # cpt_packed has test_engines.py


@pytest.mark.parametrize(("recipe", "engine"), cases.rotated(RECIPES, ENGINES, start=1))
def test_two_ranks_equal_one_process(ranks, flags_of, alone, recipe, engine, tmp_path):
    """Small micro-batches, a short last update that leaves a rank without targets, and a second epoch."""
    ranks.run(recipe, **flags_of(recipe, engine=engine), micro_tokens=120 if "sudoku" in recipe else 48, out=tmp_path)
    assert_same_log(tmp_path, alone(recipe))
    assert min(column(tmp_path, "grad_norm")) > 0
    if recipe in SAMPLING:
        assert samples(tmp_path) == samples(alone(recipe))


VARIANTS = {
    "seminat_fsdp": dict(decoder_window=8, cut_rate=0.3, passes=2, confidence=0.5),
    "sft_lora_sudoku": dict(stage=2, scratchpad=True),
}


@pytest.mark.parametrize(
    ("recipe", "engine"), [*(("seminat_fsdp", e) for e in ("fsdp", "zero3")), ("sft_lora_sudoku", "fsdp")]
)
def test_examples_that_are_drawn_at_random_are_the_same_on_two_ranks(ranks, flags_of, alone, recipe, engine, tmp_path):
    more = VARIANTS[recipe]
    ranks.run(recipe, **flags_of(recipe, engine=engine, **more), micro_tokens=48, out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, **more))


@pytest.mark.parametrize(("recipe", "engine"), cases.rotated(cases.RECIPES, ENGINES, start=2))
def test_an_extended_run_equals_an_unbroken_one(ranks, flags_of, alone, recipe, engine, tmp_path):
    """Batches so small that the new steps have new rows, for which DPO needs the starting model once more."""
    changes = dict(schedule="constant", warmup_ratio=0, global_batch=2, lr=1e-3)
    for steps in (2, 4):
        ranks.run(recipe, **flags_of(recipe, engine=engine, max_steps=steps, **changes), out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, max_steps=4, **changes), rel=1e-3)


@pytest.mark.parametrize("recipe", [recipe for recipe in RECIPES if recipe != "seminat_fsdp"])
def test_a_mixture_of_experts_has_its_balance_loss_in_every_recipe(ranks, flags_of, alone, saved, recipe, tmp_path):
    family = "mixtral" if recipe == "reward_model" else "moe"  # Ernie has no class for sequence classification
    changes = dict(model=saved(family), balance_coef=0.5, max_steps=2)
    changes |= dict(max_idle_rollouts=0) if recipe == "grpo" else {}
    ranks.run(recipe, **flags_of(recipe, engine="fsdp", **changes), out=tmp_path / "two")
    assert_same_log(tmp_path / "two", alone(recipe, **changes), ("loss", "grad_norm", "balance_loss"))
    without = alone(recipe, **changes | dict(balance_coef=0, max_steps=1))
    added = column(tmp_path / "two", "loss")[0] - column(without, "loss")[0]
    assert added == pytest.approx(0.5 * column(without, "balance_loss")[0], rel=1e-3) and added > 0.9
    assert column(tmp_path / "two", "loss", "initial_eval") == pytest.approx(
        column(without, "loss", "initial_eval"), rel=1e-4
    )


@pytest.mark.parametrize(
    ("recipe", "engine"),
    list(
        zip(RECIPES, ["zero2", "zero3", "fsdp", "zero1", "fsdp", "ddp", "zero3", "zero2", "zero1", "fsdp"], strict=True)
    ),
)
def test_resume_is_exact_with_dropout(ranks, flags_of, saved, recipe, engine, tmp_path):
    """Step 3 is in the second epoch, or in GRPO between the updates of one rollout."""
    dropout = dict(lora_dropout=0.1) if "sudoku" in recipe else {}
    flags = flags_of(recipe, model=saved("dropout"), engine=engine, max_steps=5, eval_steps=2, **dropout)
    ranks.run(recipe, **flags, out=tmp_path / "whole")
    ranks.run_until(3, recipe, **flags, out=tmp_path / "broken")
    assert "checkpoint-3" in ranks.run(recipe, **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    if recipe in SAMPLING:
        assert samples(tmp_path / "whole") == samples(tmp_path / "broken")


def test_kill_9_between_the_updates_of_a_rollout(ranks, flags_of, tmp_path):
    flags = flags_of("grpo", updates_per_rollout=4, max_steps=24, save_steps=5)
    kill_at_step(11, "grpo", **flags, out=tmp_path / "killed")
    assert "resuming from" in ranks.run("grpo", **flags, out=tmp_path / "killed")
    ranks.run("grpo", **flags, out=tmp_path / "whole")
    assert_identical(tmp_path / "whole", tmp_path / "killed")
    assert samples(tmp_path / "whole") == samples(tmp_path / "killed")


@pytest.mark.parametrize(
    ("recipe", "changes", "engine"),
    [
        ("grpo", dict(lora_r=2, gradient_checkpointing=True), "fsdp"),
        ("seminat_fsdp", dict(use_lora=True, gradient_checkpointing=True, new_parts_lr=1e-3), "zero3"),
        ("distill", dict(student_samples=True, reverse_kl=True, max_new_tokens=4, sample_sharded=True), "fsdp"),
    ],
)
def test_options_under_sharding(ranks, flags_of, alone, recipe, changes, engine, tmp_path):
    ranks.run(recipe, **flags_of(recipe, engine=engine, **changes), out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, **changes))
