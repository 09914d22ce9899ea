"""Keeping the best checkpoint, stopping early, saving by time, and evaluating several sources."""

import numpy as np
import pytest

from benchmarks import in_memory
from common.run.best import Best
from helpers import cases
from helpers.runs import assert_identical, column, each_step_takes, jsonl, log, run, run_until
from onepan.errors import UserError


@pytest.fixture
def flags(flags_of, tmp_path):
    """A run that overfits."""
    rows = [{"prompt": "Say:", "completion": " ".join(cases.ROWS[6]["completion"].split()[::-1])}]
    changes = dict(eval_data=jsonl(tmp_path / "held.jsonl", rows), lr=3e-2, schedule="constant", max_steps=30)
    return flags_of("sft", **changes, eval_steps=2, keep=1, out=tmp_path / "out")


def evaluations(out, name="loss"):
    return {line["step"]: line[name] for line in log(out, None) if line["event"] in ("eval", "final_eval")}


def checkpoints(out):
    return sorted(int(path.name.split("-")[1]) for path in out.glob("checkpoint-*"))


def test_the_best_checkpoint_is_kept_named_and_reported(flags, tmp_path):
    printed, out = run("sft", **flags, keep_best="loss"), flags["out"]
    losses = evaluations(out)
    best = min(losses, key=losses.get)
    assert 2 < best < 26 and checkpoints(out) == [best, 30]
    assert (
        str((out / "best").readlink()) == f"checkpoint-{best}" and f"checkpoint-{best} has the lowest loss" in printed
    )
    run("sft", **flags | dict(model=out / "best", max_steps=1, out=tmp_path / "next"))
    assert column(tmp_path / "next", "loss", "initial_eval") == pytest.approx([losses[best]])
    row = next(line for line in run("data_tools.report", out, plot="").splitlines() if "| loss" in line)
    assert [cell.strip() for cell in row.split("|")[-3:-1]] == [f"{losses[best]:.4f}", str(best)]


def test_the_last_step_may_be_the_best(flags):
    run("sft", **flags | dict(max_steps=3), keep_best="ppl")
    assert str((flags["out"] / "best").readlink()) == "checkpoint-3"
    run("sft", **flags | dict(max_steps=4, lr=0.5), keep_best="ppl", allow_change="lr")
    assert checkpoints(flags["out"]) == [3, 4] and str((flags["out"] / "best").readlink()) == "checkpoint-3"


@pytest.mark.parametrize("size", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_patience_ends_a_run_at_the_same_step_after_a_resume(flags, size, request, tmp_path):
    runner = request.getfixturevalue("ranks").run if size == 2 else run
    assert "no better loss in 2 evaluations" in runner("sft", **flags, patience=2)
    losses = evaluations(flags["out"])
    best = min(losses, key=losses.get)
    assert log(flags["out"])[-1]["step"] == best + 4 < 30 and checkpoints(flags["out"]) == [best, best + 4]
    assert "is finished" in runner("sft", **flags, patience=2)
    if size == 1:
        run_until(best + 3, "sft", **flags | dict(out=tmp_path / "broken"), patience=2)
        run("sft", **flags | dict(out=tmp_path / "broken"), patience=2)
        assert_identical(flags["out"], tmp_path / "broken")
        assert checkpoints(tmp_path / "broken") == [best, best + 4]


def test_a_folder_called_best_is_left_alone(flags):
    (flags["out"] / "best").mkdir(parents=True)
    run("sft", **flags | dict(max_steps=3), keep_best="loss")
    assert not (flags["out"] / "best").is_symlink()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(keep_best="los"), "has only loss, ppl"),
        (dict(patience=1, eval_steps=0), "need --eval-steps"),
        (dict(keep_best="loss", eval_data=None), "need held-out data"),
    ],
)
def test_what_cannot_be_compared_is_refused_before_training(flags, changes, message):
    with pytest.raises(UserError, match=message):
        run("sft", **flags | changes)
    assert not checkpoints(flags["out"])


def test_which_way_a_figure_is_better():
    lower = ["loss", "ppl", "bits_per_byte", "nat_loss", "nll_bound", "kl", "cross_entropy", "math/loss", "min:length"]
    higher = ["accuracy", "reward", "margin", "solve_rate", "exact_match", "loss_set/accuracy", "max:loss"]
    assert [Best(name).is_lowest for name in lower + higher] == [True] * len(lower) + [False] * len(higher)
    best = Best("loss")
    for step, value in enumerate([3.0, None, 2.0, 2.0, float("nan")]):
        best.note(step, {"loss": value})
    assert (best.step, best.waited) == (2, 2)


def test_saving_by_time(flags, monkeypatch):
    each_step_takes(60, monkeypatch)
    run("sft", **flags | dict(max_steps=8, keep=9), save_minutes=2.5)
    assert checkpoints(flags["out"]) == [3, 6, 8]


@pytest.mark.parametrize("recipe", cases.RECIPES)
def test_each_source_has_the_metrics_that_it_has_alone(flags_of, recipe, tmp_path):
    if recipe == "cpt_packed":
        blocks = np.random.RandomState(0).randint(0, 60, (2, 3, 16))
        sources = [in_memory.packed(some, tmp_path / name, held_out=3) for some, name in zip(blocks, "ab")]
    elif recipe == "sft_lora_sudoku":
        sources = [tmp_path / "a.txt", tmp_path / "b.txt"]
        for path, puzzle in zip(sources, ["0004341221434321", "1234341221434000"]):
            path.write_text(puzzle)
    else:  # the first has as many rows as --eval-rows allows
        sources = [jsonl(tmp_path / "a.jsonl", cases.ROWS[:4]), jsonl(tmp_path / "b.jsonl", cases.ROWS[4:])]
        sources = [cases.reworded(path).replace(path) for path in sources]
    lines = []
    for n, some in enumerate([sources, sources[:1], sources[1:]]):
        run(recipe, **flags_of(recipe, eval_data=some, max_steps=1), out=tmp_path / str(n))
        lines += log(tmp_path / str(n), "final_eval")
    both, *singles = lines
    for name, single in zip("ab", singles):
        figures = {f"{name}/{key}": value for key, value in single.items() if key not in ("event", "step")}
        assert {key: both[key] for key in figures} == pytest.approx(figures, rel=1e-4, abs=1e-6)
    assert both["a/loss"] != both["b/loss"] and "loss" in both


def test_a_resume_without_the_flag_spares_the_best_and_a_wrong_name_costs_no_step(flags):
    run("sft", **flags | dict(max_steps=2), keep_best="loss")
    with pytest.raises(UserError, match="--keep-best los"):
        run("sft", **flags | dict(max_steps=5), keep_best="los")
    assert len(log(flags["out"])) == 2
    run("sft", **flags | dict(max_steps=5), keep_best="")
    assert checkpoints(flags["out"]) == [2, 5]
