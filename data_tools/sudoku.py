"""Make Sudoku puzzles, turn them into one question per empty cell, or put them to a model. This is also their reward.

python data_tools/sudoku.py make --size 4 --empties 11 --count 1000 --seed 0 --out puzzles.txt
python data_tools/sudoku.py cells --data puzzles.txt --stage 1 --out cells.jsonl
python data_tools/sudoku.py evaluate --models runs/sft2 runs/grpo2 --data held_out.txt
python data_tools/sudoku.py solve --model runs/grpo3 --puzzle 0000301220030300

The rule, the prompt and the answer format are those of recipes/sft_lora_sudoku.py, or of the copy that --recipe names.
"""

import json
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from common import cli, process
from common.console import progress, say
from common.flags import flag
from common.launching import tool
from data_tools.puzzles.board import Grid, generate
from data_tools.puzzles.puzzle_files import Puzzle, read
from data_tools.puzzles.recipe_file import RecipeFile, RecipeFlags
from onepan import files
from onepan.errors import require


@dataclass(kw_only=True)
class Make(RecipeFlags):
    out: str
    size: Literal[4, 9] = 4
    empties: int = 11
    count: int = flag(1000, at_least=1)
    seed: int = 0
    unique: bool = False
    """Only puzzles with one solution."""
    needs_stage: int = 0
    """Only puzzles in which this stage rules out a digit that the stage before allows."""
    exclude: list[str] = field(default_factory=list)
    """Puzzle files to stay disjoint from, such as the evaluation set."""


@dataclass(kw_only=True)
class Cells(RecipeFlags):
    data: list[str]
    out: str
    stage: int = flag(1, at_least=1)
    total_empties_hint: int = flag(0, at_least=0)
    scratchpad: bool = False
    """List every empty cell's true set at the stage before in the prompt."""
    limit: int = flag(0, at_least=0)
    """Read only this many puzzles."""
    exclude: list[str] = field(default_factory=list)
    """Leave out the puzzles that these files hold."""


def _write(out: str, lines: Sequence[str]) -> None:
    path, text = Path(out), "".join(f"{line}\n" for line in lines)
    require(not path.exists() or (path.is_file() and path.read_bytes() == text.encode()), f"--out {out} already exists")
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write_text(path, text)
    say(f"wrote {len(lines):,} lines to {out}")


def make(cfg: Make) -> None:
    fewest_givens = {4: 4, 9: 17}[cfg.size] if cfg.unique else 0
    most = cfg.size**2 - fewest_givens
    require(1 <= cfg.empties <= most, f"--empties must be from 1 to {most}, not {cfg.empties}")
    require(cfg.needs_stage in (0, *range(2, 82)), "--needs-stage is 0, or at least 2")
    stage_sets = RecipeFile(cfg.recipe).function("stage_sets") if cfg.needs_stage else None

    def is_hard_enough(grid: Grid) -> bool:
        return not stage_sets or stage_sets(grid, cfg.needs_stage) != stage_sets(grid, cfg.needs_stage - 1)

    seen = {puzzle.grid for puzzle in read(cfg.exclude)} if cfg.exclude else set()
    shuffle, misses = random.Random(cfg.seed), 0
    lines: list[str] = []
    header = ["puzzle,solution"] * cfg.out.lower().endswith(".csv")
    with progress(total=cfg.count, unit=" puzzles", delay=1) as bar:
        while len(lines) < cfg.count:
            misses += 1
            require(misses < 20000 // cfg.size**2, f"found only {len(lines)} such puzzles; change --empties or --count")
            made = generate(cfg.size, cfg.empties, shuffle, cfg.unique)
            if made and made[0] not in seen and is_hard_enough(made[0]):
                seen.add(made[0])
                lines.append(_line(Puzzle(*made), cfg.out))
                misses = 0
                bar.update()
    _write(cfg.out, header + lines)


def _line(puzzle: Puzzle, out: str) -> str:
    """Write the puzzle in the format that the file's name promises."""
    grid, solution = ("".join(map(str, digits)) for digits in puzzle)
    formats = {".csv": f"{grid},{solution}"} | dict.fromkeys(
        (".jsonl", ".json"), json.dumps({"puzzle": grid, "solution": solution})
    )
    return formats.get(Path(out).suffix.lower(), grid)


def write_cells(cfg: Cells) -> None:
    recipe = RecipeFile(cfg.recipe)
    task, cells_of = recipe.task(vars(cfg)), recipe.function("cells_of")
    check = partial(recipe.function("check_depth"), stage=cfg.stage)
    taken = {puzzle.grid for puzzle in read(cfg.exclude)} if cfg.exclude else set()
    kept = [puzzle for puzzle in read(cfg.data, cfg.limit, check) if puzzle.grid not in taken]
    with progress(iterable=kept, unit=" puzzles", delay=1) as puzzles:
        rows = [row for puzzle in puzzles for row in cells_of(puzzle, cfg.stage, task)]
    _write(cfg.out, [json.dumps(row) for row in rows])


def reward(*arguments: Any, **columns: Any) -> list[float]:
    """Call the shipped recipe's reward, for `grpo.py --reward data_tools/sudoku.py:reward`."""
    return RecipeFile().function("reward")(*arguments, **columns)


def main(argv: Sequence[str]) -> None:
    if argv[:1] == ["make"]:
        make(cli.parse(Make, argv[1:]))
    elif argv[:1] == ["cells"]:
        write_cells(cli.parse(Cells, argv[1:]))
    elif argv[:1] in (["evaluate"], ["solve"]):
        from data_tools.puzzles import model_commands  # it needs torch, which `make` does without

        process.configure()
        if argv[0] == "evaluate":
            model_commands.evaluate(cli.parse(model_commands.Evaluate, argv[1:]))
        else:
            model_commands.solve(cli.parse(model_commands.Solve, argv[1:]))
    else:
        require(argv[:1] in (["-h"], ["--help"]), "the first word must be make, cells, evaluate or solve")
        say(__doc__)


if __name__ == "__main__":
    tool(lambda: main(sys.argv[1:]))
