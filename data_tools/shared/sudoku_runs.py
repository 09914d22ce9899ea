"""The two commands of sudoku.py that load a model."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.console import say
from common.flags import flag
from data_tools.rows.row import Row
from data_tools.rows.rows import for_evaluation
from data_tools.sets import puzzles
from data_tools.sets.sudoku_rules import Grid, clash, drawn
from data_tools.shared.candidates import Candidates
from data_tools.shared.inference import Sampler, SamplingFlags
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
class QuestionFlags(SamplingFlags):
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


def trained_with(model: str) -> dict[str, Any]:
    """The settings of the Sudoku run in this folder, or of the one that the GRPO run there started from."""
    seen = set()
    while model not in seen:
        seen.add(model)
        folder = Path(model)
        run = folder.parent if folder.name.startswith("checkpoint-") or folder.name == "merged" else folder
        if not (run / "train_config.json").is_file():
            break
        settings: dict[str, Any] = json.loads((run / "train_config.json").read_bytes())["settings"]
        if "stage" in settings:
            return settings
        model = settings["model"]
    return {}


def candidates_of(model: str, cfg: QuestionFlags) -> Candidates:
    sampler = Sampler(model, cfg)
    given = {name: getattr(cfg, name) for name in ("stage", "scratchpad", "total_empties_hint")}
    asked = trained_with(model) | {name: value for name, value in given.items() if value is not None}
    require("stage" in asked, f"found no Sudoku run behind {model}; give --stage, and --scratchpad if it has one")

    def complete(prompts: list[str]) -> list[str]:
        ids = [sampler.encoder.prompt(sampler.encoder.question(Row("a puzzle", prompt))) for prompt in prompts]
        return [sample.text(sampler.tokenizer) for sample in sampler.sample(ids)]

    return Candidates(complete, asked["stage"], asked.get("scratchpad", False), asked.get("total_empties_hint", 0))


def evaluate(cfg: Evaluate) -> None:
    waiting = [candidates_of(model, cfg) for model in cfg.models]  # a wrong name fails now, not after an hour
    held_out = puzzles.read(for_evaluation(cfg.data), max(one.stage for one in waiting), cfg.limit)
    records = []
    for model in cfg.models:
        candidates = waiting.pop(0)  # so that its weights are freed before the next model's load
        found = candidates.score([puzzles.cells_to_evaluate(puzzle, candidates.stage) for puzzle in held_out])
        shown = {column: found.get(name, "") for name, column in COLUMNS.items()}
        records.append({"model": model, "stage": candidates.stage, "puzzles": len(held_out), **shown})
    say(table(records))


def verdict(board: Grid) -> str:
    if where := clash(board):
        return f"wrong: {where} has a digit twice"
    return f"unfinished: the model settles none of the {board.count(0)} cells left" if 0 in board else "solved"


def solve(cfg: Solve) -> None:
    if cfg.puzzle is None:
        grids = [puzzle.grid for puzzle in puzzles.read(cfg.data, limit=cfg.limit)]
    else:
        grids = [puzzles.puzzle_of(Row("--puzzle", cfg.puzzle), stage=1).grid]
    candidates = candidates_of(cfg.model, cfg)
    boards = candidates.fill(grids)
    for grid, board in zip(grids[: cfg.show], boards):
        for given, filled in zip(drawn(grid), drawn(board)):
            say(f"{given}      {filled}")
        say(f"{verdict(board)}\n")
    solved = sum(verdict(board) == "solved" for board in boards)
    wrong = sum(bool(clash(board)) for board in boards)
    counts = f"{solved:,} solved, {wrong:,} wrong and {len(boards) - solved - wrong:,} unfinished"
    say(f"{cfg.model}, at stage {candidates.stage}{' with its scratchpad' * candidates.scratchpad}: {counts}")
