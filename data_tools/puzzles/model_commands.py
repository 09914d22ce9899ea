"""The two commands of sudoku.py that load a model."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from common.console import say
from common.flags import flag
from data_tools.puzzles import puzzle_files
from data_tools.puzzles.board import Grid, clash, drawn
from data_tools.puzzles.recipe_file import RecipeFile, RecipeFlags
from data_tools.rows.row import Row
from data_tools.rows.rows import for_evaluation
from data_tools.shared.inference import Responder, SamplingFlags
from data_tools.shared.table import table
from onepan.errors import require

COLUMNS = {
    "exact_set_match_rate": "exact",
    "stage_before_exact_set_match_rate": "the stage before",
    "changed_exact_set_match_rate": "exact where they differ",
    "scratchpad_exact_set_match_rate": "scratchpad exact",
    "solve_rate": "all sets exact",
}


@dataclass(kw_only=True)
class QuestionFlags(RecipeFlags, SamplingFlags):
    stage: int | None = flag(None, at_least=1)
    """By default that of the model's last sft_lora_sudoku.py run; likewise the next two."""
    scratchpad: bool | None = None
    total_empties_hint: int | None = flag(None, at_least=0)
    max_new_tokens: int = 32
    limit: int = flag(0, at_least=0)
    """Read only this many puzzles (0: all)."""


@dataclass(kw_only=True)
class Evaluate(QuestionFlags):
    models: list[str]
    data: list[str]


@dataclass(kw_only=True)
class Solve(QuestionFlags):
    model: str
    puzzle: str | None = None
    """16 or 81 characters, with 0 or . for a blank."""
    data: list[str] = field(default_factory=list)
    show: int = flag(3, at_least=0)
    """Print this many boards."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require((self.puzzle is None) != (not self.data), "give either --puzzle or --data")


def sudoku_run(model: str) -> dict[str, Any]:
    """Read the record of the Sudoku run in this folder, or of the one that the GRPO run there started from."""
    seen = set()
    while model not in seen:
        seen.add(model)
        folder = Path(model)
        run = folder.parent if folder.name.startswith("checkpoint-") or folder.name == "merged" else folder
        if not (run / "train_config.json").is_file():
            break
        record: dict[str, Any] = json.loads((run / "train_config.json").read_bytes())
        if "stage" in record["settings"]:
            return record
        model = record["settings"]["model"]
    return {}


def prepare(model: str, recipe: RecipeFile, cfg: QuestionFlags) -> tuple[Callable[..., list[str]], Any]:
    """Return a function from prompts to the model's answers, and the TaskFlags to ask it with."""
    responder = Responder(model, cfg)
    ask = partial(recipe.function("answers_to"), sampler=responder, encoder=responder.encoder)
    record = sudoku_run(model)
    if record:
        recipe.check_trained(model, record)
    given = {"stage": cfg.stage, "scratchpad": cfg.scratchpad, "total_empties_hint": cfg.total_empties_hint}
    settings = record.get("settings", {}) | {name: value for name, value in given.items() if value is not None}
    advice = "give --stage, --scratchpad if it has one, and --recipe if a copy of the recipe trained it"
    require("stage" in settings, f"found no Sudoku run behind {model}; {advice}")
    return ask, recipe.task(settings)


def evaluate(cfg: Evaluate) -> None:
    recipe = RecipeFile(cfg.recipe)
    waiting = [prepare(model, recipe, cfg) for model in cfg.models]  # a wrong name fails now, not after an hour
    check = partial(recipe.function("check_depth"), stage=max(task.stage for _, task in waiting))
    held_out = puzzle_files.read(for_evaluation(cfg.data), cfg.limit, check)
    cells_to_evaluate, score_model = recipe.function("cells_to_evaluate"), recipe.function("score_model")
    records = []
    for model in cfg.models:
        ask, task = waiting.pop(0)  # so that its weights are freed before the next model's load
        found = score_model(ask, [cells_to_evaluate(puzzle, task) for puzzle in held_out], task)
        shown = {column: found.get(name, "") for name, column in COLUMNS.items()}
        records.append({"model": model, "stage": task.stage, "puzzles": len(held_out), **shown})
    say(table(records))


def fill(grids: Sequence[Grid], predict: Callable[[list[Grid]], list[dict[int, list[int]]]]) -> list[Grid]:
    """Write in each cell that `predict` leaves one candidate, and ask again, for as long as that adds a digit."""
    boards = list(grids)
    going = list(range(len(boards)))
    while going:
        before = boards.copy()
        for n, sets in zip(going, predict([boards[n] for n in going])):
            settled = {cell: values[0] for cell, values in sets.items() if len(values) == 1}
            boards[n] = tuple(settled.get(cell, digit) for cell, digit in enumerate(boards[n]))
        going = [n for n in going if boards[n] != before[n] and 0 in boards[n] and not clash(boards[n])]
    return boards


def verdict(board: Grid) -> str:
    if where := clash(board):
        return f"wrong: {where} has a digit twice"
    return f"unfinished: the model settles none of the {board.count(0)} cells left" if 0 in board else "solved"


def solve(cfg: Solve) -> None:
    if cfg.puzzle is None:
        grids = [puzzle.grid for puzzle in puzzle_files.read(cfg.data, cfg.limit)]
    else:
        grids = [puzzle_files.puzzle_of(Row("--puzzle", cfg.puzzle)).grid]
    recipe = RecipeFile(cfg.recipe)
    ask, task = prepare(cfg.model, recipe, cfg)
    boards = fill(grids, partial(recipe.function("predicted_sets"), ask, stage=task.stage, task=task))
    for grid, board in zip(grids[: cfg.show], boards):
        for given, filled in zip(drawn(grid), drawn(board)):
            say(f"{given}      {filled}")
        say(f"{verdict(board)}\n")
    solved = sum(verdict(board) == "solved" for board in boards)
    wrong = sum(bool(clash(board)) for board in boards)
    counts = f"{solved:,} solved, {wrong:,} wrong and {len(boards) - solved - wrong:,} unfinished"
    say(f"{cfg.model}, at stage {task.stage}{' with its scratchpad' * task.scratchpad}: {counts}")
