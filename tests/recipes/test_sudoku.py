import json
import random
import re
import sys
from functools import partial

import pytest

from common import cli
from data_tools import Puzzle, sudoku
from data_tools.puzzles import board, puzzle_files
from data_tools.sudoku import RecipeFile, fill, verdict
from helpers.runs import ROOT, column, jsonl, log, run, samples, weights
from onepan.errors import UserError
from recipes import sft_lora_sudoku as recipe
from recipes.sft_lora_sudoku import TaskFlags, score_cell

TEXT = "0000301220030300"
GRID = tuple(map(int, TEXT))


def naive(grid, cell, stage):
    size = 4 if len(grid) == 16 else 9
    root, (row, col) = int(size**0.5), divmod(cell, size)
    near = [
        n
        for n in range(len(grid))
        if n // size == row or n % size == col or (n // size // root, n % size // root) == (row // root, col // root)
    ]
    for digit in set(range(1, size + 1)) - {grid[n] for n in near}:
        after = (*grid[:cell], digit, *grid[cell + 1 :])
        if stage == 1 or all(any(naive(after, d, stage - 1)) for d in range(len(grid)) if not after[d]):
            yield digit


@pytest.mark.parametrize(
    ("stage", "expected"),
    [(1, "14 124 34 4 4 14 4 14 24 14"), (2, "1 12 3 4 4 1 4 14 2 1"), (3, "1 2 3 4 4 1 4 4 2 1")],
)
def test_the_worked_example(stage, expected):
    assert " ".join("".join(map(str, v)) for v in recipe.stage_sets(GRID, stage).values()) == expected


@pytest.mark.parametrize(
    ("size", "empties", "stage", "count"), [(4, 11, 2, 20), (4, 11, 3, 8), (4, 8, 4, 3), (9, 40, 2, 1)]
)
def test_stage_sets_equal_the_definition(size, empties, stage, count):
    for seed in range(count):
        grid, solution = board.generate(size, empties, random.Random(seed))
        sets = recipe.stage_sets(grid, stage)
        assert sets == {cell: sorted(naive(grid, cell, stage)) for cell in range(size**2) if not grid[cell]}
        assert all(solution[cell] in values for cell, values in sets.items())


def test_the_deepest_stage_leaves_the_digits_that_some_solution_has():
    for empties in (12, 14, 16):
        grid, _ = board.generate(4, empties, random.Random(0))
        solved = list(board.solutions(grid))
        for cell, values in recipe.stage_sets(grid, 16).items():
            assert values == sorted({solution[cell] for solution in solved})


def test_the_solver_finds_all_288_small_grids():
    grids = set(board.solutions((0,) * 16))
    assert len(grids) == 288 and not any(board.clash(grid) or 0 in grid for grid in grids)


def test_rewards_and_parsing():
    answers = {"1,2,4": 6, "1,2": 3, "1,2,3,4": 4.25, "2": -0.5, "3": -3.25, "1,1": -4, "": -0.5, "5": -4, "true": -4}
    texts = [f'{{"values":[{answer}]}}' for answer in answers]
    assert sudoku.reward(texts, texts, [[1, 2, 4]] * 9, [1] * 9, [4] * 9) == list(answers.values())
    cell = dict(values=[1, 2, 4], stage=1, size=4, solution=4)
    for text in (
        '{"values":[1],"x":1}',
        '{"values":[1]} ok',
        '[["values",[1]]]',
        '{"values":[1],"values":[2]}',
        "[" * 9999,
    ):
        assert not any(value for name, value in score_cell(text, cell).items() if name != "reward")
    assert score_cell('{"values":[4,1,2]}', cell)["strict_canonical_rate"]
    assert score_cell('<think>\n\n</think>\n\n{"values":[1,2,4]}', cell)["exact_set_match_rate"]
    spaced = score_cell('{"values": [1, 3]}', cell)
    assert list(spaced.values()) == [True, False, False, False, 0.5, pytest.approx(1 / 3), 2, 1, 1, -0.75]


TRIPLES = " ".join(f"({n // 4 + 1},{n % 4 + 1},{digit})" for n, digit in enumerate(GRID))
FILES = {
    "dots.txt": f"# a comment\r\n{TEXT.replace('0', '.')} \r\n\r\n",
    "a.csv": f"My puzzles\nid;Puzzle\n1;{TEXT}\n",
    "a.jsonl": json.dumps(
        {"prompt": f"Cells look like (1,1,0). Grid: {TRIPLES} Go!", "metadata": {"target_triples_1based": [[1, 1, 1]]}}
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_puzzle_files(name, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding="utf-16")
    assert puzzle_files.read([str(tmp_path / name)]) == [(GRID, tuple(map(int, "1234341221434321")))]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (TEXT[1:], "16 or 81 cells, not 15"),
        (TEXT[1:] + "5", "'5' is not a digit"),
        ("11" + "0" * 14, "row 1 has a digit twice"),
        ("1200003000400000", "no solution"),
        ("3.01220E+11", "a spreadsheet"),
        ("0" * 60 + "000" + "456789123123456789", "stage 9 is too deep"),
    ],
)
def test_a_bad_puzzle_is_named_by_line(line, message, tmp_path):
    (tmp_path / "a.txt").write_text(f"{TEXT}\n{line}\n")
    with pytest.raises(UserError, match=f"a.txt, line 2: .*{message}"):
        puzzle_files.read([str(tmp_path / "a.txt")], check=partial(recipe.check_depth, stage=9))


def test_make_and_cells(tmp_path):
    a, b, cells = (str(tmp_path / name) for name in ("a.txt", "b.csv", "cells.jsonl"))
    sudoku.main(["make", "--count", "200", "--empties", "1", "--out", a])
    sudoku.main(["make", "--count", "200", "--empties", "1", "--out", b, "--exclude", a])
    assert len({*puzzle_files.read([a, b])}) == 400
    sudoku.main(["make", "--count", "5", "--unique", "--needs-stage", "3", "--out", a + "2.txt"])
    for grid, _ in puzzle_files.read([a + "2.txt"]):
        assert grid.count(0) == 11 and len(list(board.solutions(grid))) == 1
        assert recipe.stage_sets(grid, 3) != recipe.stage_sets(grid, 2)
    (tmp_path / "one.txt").write_text(TEXT)
    sudoku.main(["cells", "--data", str(tmp_path / "one.txt"), "--stage", "2", "--out", cells])
    second = json.loads((tmp_path / "cells.jsonl").read_text().splitlines()[1])
    assert (second["cell"], second["values"], second["completion"]) == ([1, 2], [1, 2], '{"values":[1,2]}')
    with pytest.raises(UserError, match="already exists"):
        sudoku.main(["make", "--out", a])
    with pytest.raises(UserError, match="found only"):
        sudoku.main(["make", "--empties", "16", "--out", a + "3"])


@pytest.mark.parametrize(
    ("stops", "expected"),
    [
        ({}, False),
        ({"exact_set_match": 0.5}, True),
        ({"solve_rate": 0.5}, False),
        ({"value_precision": 0.9}, True),
        ({"value_recall": 0.6}, True),
        ({"value_precision": 0.9, "value_recall": 0.9}, False),
        ({"value_recall": 0.9, "solve_rate": 0.1}, True),
    ],
)
def test_stop_rules(stops, expected):
    cfg = recipe.Config(model="m", data=["d"], out="o", **{f"eval_{name}_stop": bar for name, bar in stops.items()})
    assert (
        recipe.reached(cfg, dict(exact_set_match_rate=0.5, solve_rate=0.1, value_precision=0.95, value_recall=0.7))
        == expected
    )


@pytest.fixture
def flags(saved, tmp_path):
    data = jsonl(tmp_path / "a.jsonl", [{"puzzle": "0234341221434321"}, {"puzzle": TEXT}])
    held = jsonl(tmp_path / "b.jsonl", [{"puzzle": "1234340221434321"}])
    return dict(model=saved(sharp=1.0), data=data, eval_data=held, out=tmp_path / "out", max_completion_length=16)


def test_it_learns_stops_on_its_threshold_and_the_adapter_goes_on(flags, tmp_path):
    flags |= dict(train_target_size_max=1, lora_dropout=0, lr=2e-2, eval_steps=20, max_steps=200)
    flags |= dict(data=jsonl(tmp_path / "c.jsonl", [{"puzzle": "0234341221434321"}, {"puzzle": "1234341220434321"}]))
    run("sft_lora_sudoku", **flags, eval_solve_rate_stop=1, min_steps_before_stop=70)
    final = log(flags["out"], "final_eval")[0]
    assert (final["step"], final["solve_rate"], final["strict_canonical_rate"]) == (80, 1, 1)
    assert "is finished" in run("sft_lora_sudoku", **flags)
    run(
        "sft_lora_sudoku",
        **flags | dict(out=tmp_path / "next"),
        init_adapter_dir=flags["out"],
        max_wall_clock_seconds=1e-9,
    )
    assert column(tmp_path / "next", "loss", "initial_eval") == pytest.approx([final["loss"]], rel=1e-4)
    assert (
        column(tmp_path / "next", "step") == [1] and weights(tmp_path / "next").keys() == weights(flags["out"]).keys()
    )


def test_the_published_command_line(flags, tmp_path):
    line = """--seed 0 --gpu_id 0 --stage_i 2 --total_empties_hint 10 --per_device_train_batch_size 1
        --gradient_accumulation_steps 2 --num_epochs 1.0 --learning_rate 2e-4 --weight_decay 0 --max_grad_norm 1
        --enable_gradient_checkpointing --logging_steps 1 --save_steps 1 --eval_steps 1 --eval_rows 20 --lora_r 16
        --max_completion_length 4 --lora_alpha 32 --lora_dropout 0.05 --wandb_entity e --wandb_project p
        --wandb_run_name r --wandb_mode offline --debug_print_limit 1 --limit_train_rows 5 --max_steps 0
        --eval_exact_set_match_stop 0 --eval_value_precision_stop 0.98 --eval_value_recall_stop 0.98
        --eval_solve_rate_stop 0 --min_steps_before_stop 50 --max_wall_clock_seconds 0 --train_target_size_min 2
        --train_target_size_max 0 --eval_target_size_min 0 --eval_target_size_max 0""".split()  # noqa: SIM905
    paths = dict(
        model_name=flags["model"], train_jsonl=flags["data"], eval_jsonl=flags["eval_data"], cache_dir=tmp_path
    )
    for factor in (1, 3):
        printed = run(
            "sft_lora_sudoku", *line, **paths, output_dir=tmp_path / str(factor), multi_value_oversample_factor=factor
        )
    assert 'cell [2, 3]: expected {"values":[1]}' in printed
    assert column(tmp_path / "3", "tokens") == [3 * column(tmp_path / "1", "tokens")[0]]
    cfg = cli.parse(recipe.Config, ["--use_wandb", "--model_name", "m", "--data", "d", "--out", "o"], recipe.ALIASES)
    assert cfg.use_wandb and (cfg.lora_r, cfg.lr, cfg.schedule) == (16, 2e-4, "constant")


def noted_sets(prompt):
    """The givens and the scratchpad of a prompt, and the stage and cell that it asks about."""

    def cells(text):
        found = re.findall(r"([A-D]) ([a-d]) [R-U][=?](\d*)", text)
        return {4 * "ABCD".index(r) + "abcd".index(c): list(map(int, digits)) for r, c, digits in found}

    board, _, before = prompt.partition("Before:")
    stage, asked = re.search(r"Stage (\d) candidates for (.*)", prompt).groups()
    return tuple(cells(board).get(n, [0])[0] for n in range(16)), cells(before), int(stage), *cells(asked + "=")


def oracle(prompts, lag=0):
    """A model that knows the rules, and answers for `lag` stages too early."""
    asked = map(noted_sets, prompts)
    return [recipe.write_answer(sorted(naive(grid, cell, max(1, stage - lag)))) for grid, _, stage, cell in asked]


PUZZLE = Puzzle(GRID, tuple(map(int, "1234341221434321")))


def test_answering_with_the_stage_before_scores_the_baseline_and_nothing_where_they_differ():
    task = TaskFlags(stage=2)
    held_out = [recipe.cells_to_evaluate(PUZZLE, task)]
    lazy, right = (recipe.score_model(partial(oracle, lag=lag), held_out, task) for lag in (1, 0))
    assert lazy["exact_set_match_rate"] == lazy["stage_before_exact_set_match_rate"] == 0.4  # see the worked example
    assert (lazy["changed_exact_set_match_rate"], right["changed_exact_set_match_rate"]) == (0, 1)
    assert right["stage_before_exact_set_match_rate"] == 0.4


def test_the_scratchpad_has_true_sets_in_training_and_the_models_own_in_evaluation():
    task = TaskFlags(stage=3, scratchpad=True)
    first = recipe.cells_of(PUZZLE, 2, task)[0]["prompt"]
    assert "Before: A a R?14, A b R?124, A c S?34, A d S=4, " in first
    assert recipe.cells_of(PUZZLE, 1, task) == recipe.cells_of(PUZZLE, 1, TaskFlags())
    seen = []

    def complete(prompts):
        seen.append(noted_sets(prompts[0])[1])
        return [['{"values":[3,2]}', '{"values":[4]}', "no"][len(seen) - 1]] * len(prompts)

    found = recipe.score_model(complete, [recipe.cells_to_evaluate(PUZZLE, task)], task)
    assert [set(map(tuple, pad.values())) for pad in seen] == [set(), {(2, 3)}, {(4,)}]
    assert (found["scratchpad_exact_set_match_rate"], found["parse_rate"]) == (0.3, 0)


def test_a_board_is_filled_from_the_models_sets_alone():
    def filled(ask, grids, **flags):
        task = TaskFlags(**flags)
        return fill(grids, partial(recipe.predicted_sets, ask, stage=task.stage, task=task))

    solved, unfinished = filled(oracle, [GRID, (1,) + (0,) * 15])
    assert solved == PUZZLE.solution and verdict(solved) == "solved"
    assert verdict(unfinished).startswith("unfinished")
    (wrong,) = filled(lambda prompts: ['{"values":[1]}'] * len(prompts), [GRID])
    assert verdict(wrong) == "wrong: row 1 has a digit twice"
    assert filled(lambda prompts: ["?"] * len(prompts), [GRID], stage=2, scratchpad=True) == [GRID]


@pytest.mark.parametrize("size", [4, 9])
def test_a_drawn_board_reads_back(size, tmp_path):
    grid, _ = board.generate(size, 9, random.Random(0))
    (tmp_path / "a.txt").write_text("\n".join(board.drawn(grid)))
    assert puzzle_files.read([str(tmp_path / "a.txt")])[0].grid == grid


def test_a_scratchpad_run_keeps_its_earlier_stage_and_the_tool_asks_as_it_was_trained(flags, tmp_path, capsys):
    one = jsonl(tmp_path / "c.jsonl", [{"puzzle": "0234341221434321"}, {"puzzle": "1234341220434321"}])
    flags |= dict(data=one, stage=2, scratchpad=True, lora_dropout=0, lr=2e-2, max_steps=80)
    run("sft_lora_sudoku", **flags, rehearsal=1)
    (final,) = log(flags["out"], "final_eval")
    assert final["scratchpad_exact_set_match_rate"] == final["exact_set_match_rate"] == 1
    run("sft_lora_sudoku", **flags | dict(out=tmp_path / "alone", max_steps=1), rehearsal=0)
    assert column(tmp_path / "alone", "tokens")[0] < 0.6 * column(flags["out"], "tokens")[0]

    cells = str(tmp_path / "cells.jsonl")
    sudoku.main(["cells", "--data", str(one), "--stage", "2", "--scratchpad", "--out", cells])
    rl = dict(data=cells, reward=f"{sudoku.__file__}:reward", max_new_tokens=4, max_steps=1, global_batch=1, lr=0)
    run("grpo", model=flags["out"], **rl, max_idle_rollouts=0, out=tmp_path / "rl")
    capsys.readouterr()
    sudoku.main(["solve", "--model", str(tmp_path / "rl"), "--puzzle", "123434.221434321"])
    printed = capsys.readouterr().out
    assert "3 4 | . 2      3 4 | 1 2" in printed and "stage 2 with its scratchpad: 1 solved, 0 wrong" in printed
    sudoku.main(["evaluate", "--models", str(flags["out"]), "--data", str(flags["eval_data"])])
    assert capsys.readouterr().out.splitlines()[-1].replace(" ", "").endswith("|2|1|1.0000|1.0000||1.0000|1.0000|")
    for message, words in {
        "found no Sudoku run behind": ["--puzzle", TEXT],
        "either --puzzle or --data": [],
        "--puzzle.*16 or 81 cells": ["--puzzle", "123", "--stage", "1"],
    }.items():
        with pytest.raises(UserError, match=message):
            sudoku.main(["solve", "--model", str(flags["model"]), *words])


EDITS = {
    # The rule: the digits that the cell's row has already.
    "sorted(digits - {grid[peer] for peer in peers(size)[cell]})": (
        "sorted(digits & {grid[peer] for peer in peers(size)[cell] if peer // size == cell // size})"
    ),
    # The prompt, with a flag of the copy's own.
    "{board} Stage {stage} candidates for {label(cell, size)}": "{task.word} {label(cell, size)}",
    "    scratchpad: bool = False\n": '    word: str = "Beside"\n    scratchpad: bool = False\n',
    # The answer's format: <234>.
    'json.dumps({"values": list(values)}, separators=(",", ":"))': '"<" + "".join(map(str, values)) + ">"',
    "    try:\n        found = json.loads": (
        '    return list(map(int, text[1:-1])) if re.fullmatch("<[1-9]*>", text) else None\n'
        "    try:\n        found = json.loads"
    ),
}


@pytest.fixture
def copy(tmp_path):
    text = (ROOT / "recipes" / "sft_lora_sudoku.py").read_text()
    for old, new in EDITS.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    (tmp_path / "my_sudoku.py").write_text(text)
    return tmp_path / "my_sudoku.py"


def test_a_copy_changes_the_rule_the_prompt_and_the_format_everywhere(copy, flags, tmp_path, capsys):
    # Both have the same one question, for which the shipped rule gives [1].
    data = jsonl(tmp_path / "c.jsonl", [{"puzzle": "0234341221434321"}])
    held_out = jsonl(tmp_path / "d.jsonl", [{"puzzle": "0234341243212143"}])
    flags |= dict(data=data, eval_data=held_out, lora_dropout=0, lr=2e-2, max_steps=60, global_batch=1)
    printed = run(copy, **flags, debug_print_limit=1)
    assert "expected <234>, got <234>" in printed
    (final,) = log(flags["out"], "final_eval")
    assert (final["strict_canonical_rate"], final["exact_set_match_rate"], final["reward"]) == (1, 1, 6)

    cells = tmp_path / "cells.jsonl"
    sudoku.main(["cells", "--recipe", str(copy), "--data", str(data), "--out", str(cells)])
    row = json.loads(cells.read_text())
    assert (row["prompt"], row["completion"], row["values"]) == ("Beside A a R", "<234>", [2, 3, 4])

    rl = dict(data=cells, reward=f"{copy}:reward", max_new_tokens=8, max_steps=1, global_batch=1, lr=0)
    run("grpo", model=flags["out"], **rl, temperature=0.01, max_idle_rollouts=0, out=tmp_path / "rl")
    assert {(sample["completion"], sample["reward"]) for sample in samples(tmp_path / "rl")} == {("<234>", 6)}

    evaluate = ["evaluate", "--models", str(tmp_path / "rl"), "--data", str(held_out)]
    solve = ["solve", "--model", str(flags["out"]), "--data", str(held_out)]
    capsys.readouterr()
    sudoku.main([*evaluate, "--recipe", str(flags["out"] / "source" / copy.name)])
    assert capsys.readouterr().out.splitlines()[-1].replace(" ", "").endswith("|1|1|1.0000||||1.0000|")
    sudoku.main([*solve, "--recipe", str(copy)])
    printed = capsys.readouterr()
    assert "0 solved, 0 wrong and 1 unfinished" in printed.out and "note:" not in printed.err
    for command in (evaluate, solve):
        with pytest.raises(UserError, match=r"a copy of the recipe \(my_sudoku.py\).* --recipe"):
            sudoku.main(command)
    sudoku.main([*evaluate, "--recipe", recipe.__file__])
    assert "note: the file that trained" in capsys.readouterr().err


def test_a_copys_own_task_flag_is_taken_from_the_run(copy, flags, monkeypatch):
    run(copy, **flags, word="Near", max_steps=1)
    asked = []

    def answers_to(prompts, sampler, encoder):
        asked.extend(prompts)
        return ["<1>"] * len(prompts)

    monkeypatch.setattr(sys.modules[copy.stem], "answers_to", answers_to)
    command = ["solve", "--model", str(flags["out"]), "--puzzle", "0234341221434321", "--recipe", str(copy)]
    sudoku.main(command)
    assert asked == ["Near A a R"]


def test_make_follows_a_copys_rule(copy, tmp_path):
    text = copy.read_text()
    copy.write_text(text.replace("    check_depth(grid, stage)\n", "    return first_sets(grid)\n"))
    with pytest.raises(UserError, match="found only 0"):  # no stage differs from the first any more
        sudoku.main(["make", "--recipe", str(copy), "--needs-stage", "2", "--out", str(tmp_path / "a.txt")])


@pytest.mark.parametrize("run_folder", ["format1/sft_lora_sudoku", "format2/sudoku"])
def test_a_stored_run_of_the_shipped_recipe_needs_no_recipe_flag(run_folder, capsys):
    record = json.loads((ROOT / "tests" / "compat" / run_folder / "train_config.json").read_text())
    RecipeFile().check_trained("a model", record)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("name", "message"), [("no.py", "there is no file"), ("empty.py", "has no function")])
def test_a_wrong_recipe_is_refused(name, message, tmp_path):
    (tmp_path / "empty.py").touch()
    with pytest.raises(UserError, match=f"--recipe .*{message}"):
        sudoku.main(["cells", "--recipe", str(tmp_path / name), "--data", "a.txt", "--out", str(tmp_path / "b")])
