"""Make Sudoku puzzles, turn them into one question per empty cell, or put them to a model. This is also their reward.

python data_tools/sudoku.py make --size 4 --empties 11 --count 1000 --seed 0 --out puzzles.txt
python data_tools/sudoku.py cells --data puzzles.txt --stage 1 --out cells.jsonl
python data_tools/sudoku.py evaluate --models runs/sft2 runs/grpo2 --data held_out.txt
python data_tools/sudoku.py solve --model runs/grpo3 --puzzle 0000301220030300

The rule, the prompt and the answer format are those of recipes/sft_lora_sudoku.py, or of the copy that --recipe names.
"""

import json
import random
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal

from common import cli, process
from common.console import progress, say
from common.fingerprint import digest
from common.flags import Bounded, flag
from common.launching import tool
from common.stored_run import CONFIG
from data_tools.puzzles import puzzle_files
from data_tools.puzzles.board import Grid, clash, drawn, generate
from data_tools.rewards import user_code
from data_tools.rows.row import Row
from data_tools.rows.rows import for_evaluation
from data_tools.shared.flags import SamplingFlags
from data_tools.shared.table import table
from onepan import files
from onepan.errors import require

SHIPPED = "recipes/sft_lora_sudoku.py"
COLUMNS = {
    "exact_set_match_rate": "exact",
    "stage_before_exact_set_match_rate": "the stage before",
    "changed_exact_set_match_rate": "exact where they differ",
    "scratchpad_exact_set_match_rate": "scratchpad exact",
    "solve_rate": "all sets exact",
}


@dataclass(kw_only=True)
class RecipeFlags(Bounded):
    recipe: str | None = None
    """A copy of recipes/sft_lora_sudoku.py, whose rule, prompt and answer format to use. By default that file."""


class RecipeFile:
    """The recipe whose task a command follows. It is run when a function is first asked for, which imports torch."""

    def __init__(self, named: str | None = None) -> None:
        self.is_named = named is not None
        self.path = Path(__file__).parents[1] / SHIPPED if named is None else Path(named)

    def function(self, name: str) -> Any:
        return user_code.load(f"{self.path}:{name}", "--recipe", f"a copy of {SHIPPED}")

    def task(self, settings: dict[str, Any]) -> Any:
        """Make the recipe's TaskFlags from those of the settings that it has."""
        flags = self.function("TaskFlags")
        return flags(**{field.name: settings[field.name] for field in fields(flags) if field.name in settings})

    def check_trained(self, model: str, record: dict[str, Any]) -> None:
        """Refuse a model that another file trained, unless --recipe is given. `record` is its train_config.json."""
        if record.get("recipe_file") == digest(self.path.read_bytes().hex()):
            return
        program = next((word for word in shlex.split(record["command"]) if word.endswith(".py")), "another program")
        is_shipped = program == SHIPPED and record.get("onepan", True)  # which is null outside onepan's own folder
        require(
            is_shipped or self.is_named,
            f"{model} was trained by a copy of the recipe ({program}), whose prompt, format or rule may differ. "
            "Name the file with --recipe; the Sudoku run keeps a copy in its source/ folder",
        )
        if "onepan" in record:  # an older run has no source/
            advice = "if its task was another, give --recipe the file in the Sudoku run's source/ folder"
            print(f"note: the file that trained {model} differs from {self.path}; {advice}", file=sys.stderr)


@dataclass(kw_only=True)
class Make(RecipeFlags):
    out: str
    """A new .txt, .csv or .jsonl file."""
    size: Literal[4, 9] = 4
    """The side of the grid."""
    empties: int = 11
    """Empty cells in each puzzle."""
    count: int = flag(1000, at_least=1)
    """How many puzzles to make."""
    seed: int = 0
    """Seeds the puzzles."""
    unique: bool = False
    """Only puzzles with one solution."""
    needs_stage: int = 0
    """Only puzzles in which this stage rules out a digit that the stage before allows."""
    exclude: list[str] = field(default_factory=list)
    """Puzzle files to stay disjoint from, such as the evaluation set."""


@dataclass(kw_only=True)
class Cells(RecipeFlags):
    data: list[str]
    """Puzzle files."""
    out: str
    """A new JSONL file."""
    stage: int = flag(1, at_least=1)
    """The curriculum's stage."""
    total_empties_hint: int = flag(0, at_least=0)
    """A rough number of empty cells to state in the prompt."""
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

    seen = {puzzle.grid for puzzle in puzzle_files.read(cfg.exclude)} if cfg.exclude else set()
    shuffle, misses = random.Random(cfg.seed), 0
    lines: list[str] = []
    suffix = Path(cfg.out).suffix.lower()
    with progress(total=cfg.count, unit=" puzzles", delay=1) as bar:
        while len(lines) < cfg.count:
            misses += 1
            require(misses < 20000 // cfg.size**2, f"found only {len(lines)} such puzzles; change --empties or --count")
            made = generate(cfg.size, cfg.empties, shuffle, cfg.unique)
            if made and made[0] not in seen and is_hard_enough(made[0]):
                seen.add(made[0])
                lines.append(_line(*made, suffix))
                misses = 0
                bar.update()
    _write(cfg.out, ["puzzle,solution", *lines] if suffix == ".csv" else lines)


def _line(grid: Grid, solution: Grid, suffix: str) -> str:
    """Write the puzzle in the format that the file's suffix promises."""
    given, solved = "".join(map(str, grid)), "".join(map(str, solution))
    if suffix in (".jsonl", ".json"):
        return json.dumps({"puzzle": given, "solution": solved})
    return f"{given},{solved}" if suffix == ".csv" else given


def write_cells(cfg: Cells) -> None:
    recipe = RecipeFile(cfg.recipe)
    task, cells_of = recipe.task(vars(cfg)), recipe.function("cells_of")
    check = partial(recipe.function("check_depth"), stage=cfg.stage)
    taken = {puzzle.grid for puzzle in puzzle_files.read(cfg.exclude)} if cfg.exclude else set()
    kept = [puzzle for puzzle in puzzle_files.read(cfg.data, cfg.limit, check) if puzzle.grid not in taken]
    with progress(iterable=kept, unit=" puzzles", delay=1) as puzzles:
        rows = [row for puzzle in puzzles for row in cells_of(puzzle, cfg.stage, task)]
    _write(cfg.out, [json.dumps(row) for row in rows])


def reward(*arguments: Any, **columns: Any) -> list[float]:
    """Call the shipped recipe's reward, for `grpo.py --reward data_tools/sudoku.py:reward`."""
    return RecipeFile().function("reward")(*arguments, **columns)


@dataclass(kw_only=True)
class QuestionFlags(RecipeFlags, SamplingFlags):
    stage: int | None = flag(None, at_least=1)
    """The curriculum's stage. By default that of the model's last sft_lora_sudoku.py run."""
    scratchpad: bool | None = None
    """Whether prompts list the sets of the stage before. By default as in that run."""
    total_empties_hint: int | None = flag(None, at_least=0)
    """A rough number of empty cells to state in the prompt. By default as in that run."""
    max_new_tokens: int = 32
    limit: int = flag(0, at_least=0)
    """Read only this many puzzles (0: all)."""


@dataclass(kw_only=True)
class Evaluate(QuestionFlags):
    models: list[str]
    """Hub names, folders or adapters."""
    data: list[str]
    """Puzzle files."""


@dataclass(kw_only=True)
class Solve(QuestionFlags):
    model: str
    """A hub name, or the folder of a model or an adapter."""
    puzzle: str | None = None
    """16 or 81 characters, with 0 or . for a blank."""
    data: list[str] = field(default_factory=list)
    """Puzzle files, in place of --puzzle."""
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
        if not (run / CONFIG).is_file():
            break
        record: dict[str, Any] = json.loads((run / CONFIG).read_bytes())
        if "stage" in record["settings"]:
            return record
        model = record["settings"]["model"]
    return {}


def prepare(model: str, recipe: RecipeFile, cfg: QuestionFlags) -> tuple[Callable[..., list[str]], Any]:
    """Return a function from prompts to the model's answers, and the TaskFlags to ask it with."""
    from data_tools.shared.inference import Responder  # it needs torch, which `make` does without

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


def main(argv: Sequence[str]) -> None:
    if argv[:1] == ["make"]:
        make(cli.parse(Make, argv[1:]))
    elif argv[:1] == ["cells"]:
        write_cells(cli.parse(Cells, argv[1:]))
    elif argv[:1] == ["evaluate"]:
        process.configure()
        evaluate(cli.parse(Evaluate, argv[1:]))
    elif argv[:1] == ["solve"]:
        process.configure()
        solve(cli.parse(Solve, argv[1:]))
    else:
        require(argv[:1] in (["-h"], ["--help"]), "the first word must be make, cells, evaluate or solve")
        say(__doc__)


if __name__ == "__main__":
    tool(lambda: main(sys.argv[1:]))
