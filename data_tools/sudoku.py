"""The Sudoku task: puzzle files, one question per empty cell, scoring, and a reward for recipes/grpo.py.

python data_tools/sudoku.py make --size 4 --empties 11 --count 1000 --seed 0 --out puzzles.txt
python data_tools/sudoku.py cells --data puzzles.txt --stage 1 --out cells.jsonl
"""

import itertools
import json
import random
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from common import cli, files, rows
from common.messages import UserError, progress, require, say
from data_tools.sudoku_rules import Grid, check_depth, clash, generate, place, side, solutions, stage_sets

COLUMNS = ("puzzle", "puzzles", "quizzes", "quiz", "grid", "board", "question", "sudoku", "prompt")
SOLUTION_COLUMNS = ("solution", "solutions", "answer")
_TRIPLE = re.compile(r"\(\s*(\d)\s*,\s*(\d)\s*,\s*(\d)\s*\)")


class Puzzle(NamedTuple):
    grid: Grid
    solution: Grid


def _grid(value: Any, row: rows.Row) -> Grid:
    if not isinstance(value, str):
        raise row.error("the puzzle must be text; as a number it loses its leading zeros")
    if triples := [tuple(map(int, triple)) for triple in _TRIPLE.findall(value)]:
        # The text around the grid may quote triples as examples, so take a run that lists every cell once.
        for size, start in itertools.product((9, 4), range(min(len(triples), 200))):
            cells = sorted(triples[start : start + size**2])
            if [cell[:2] for cell in cells] == list(itertools.product(range(1, size + 1), repeat=2)):
                return _grid("".join(str(cell[2]) for cell in cells), row)
        raise row.error(f"its {len(triples)} (row,col,value) triples do not list each cell of a 4x4 or 9x9 grid")
    text = re.sub(r"\s", "", value).strip("\"'")
    if re.fullmatch(r"\d[.,]\d+E\+\d+", text, re.IGNORECASE):
        raise row.error(f"a spreadsheet has turned the puzzle into the number {text}; store the column as text")
    if len(text) not in (16, 81):
        raise row.error(f"a puzzle has 16 or 81 cells, not {len(text)}")
    if wrong := re.search("[^.0-4]" if len(text) == 16 else "[^.0-9]", text):
        raise row.error(f"{wrong[0]!r} is not a digit of this grid, nor a blank (0 or .)")
    return tuple(0 if character == "." else int(character) for character in text)


def _given_solution(grid: Grid, row: rows.Row) -> Grid | None:
    record = row.value if isinstance(row.value, dict) else {}
    if stated := next((record[name] for name in SOLUTION_COLUMNS if not rows.is_blank(record.get(name))), None):
        return _grid(stated, row)
    metadata, size, cells = record.get("metadata"), side(grid), list(grid)
    triples = metadata.get("target_triples_1based") if isinstance(metadata, dict) else None
    for triple in triples if isinstance(triples, list) else ():
        if not (isinstance(triple, list) and len(triple) == 3 and all(n in range(1, size + 1) for n in triple)):
            raise row.error(f"target_triples_1based holds {triple}, not [row, col, digit]")
        cells[(triple[0] - 1) * size + triple[1] - 1] = triple[2]
    return tuple(cells) if triples else None


def _puzzle(row: rows.Row, stage: int) -> Puzzle:
    value = row.value
    if isinstance(value, dict):
        name = next((name for name in COLUMNS if name in value), None)
        if name is None:
            raise row.error(f"no column named {' or '.join(COLUMNS[:3])}; found {', '.join(value)}")
        value = value[name]
    grid = _grid(value, row)
    if where := clash(grid):
        raise row.error(f"the puzzle is impossible: {where} has a digit twice")
    if 0 not in grid:
        raise row.error("the puzzle has no empty cell")
    start = _given_solution(grid, row) or grid
    if len(start) != len(grid) or any(given and given != digit for given, digit in zip(grid, start)) or clash(start):
        raise row.error("the stated solution does not fit the puzzle")
    try:
        check_depth(side(grid), grid.count(0), stage)
        solution = next(solutions(start), None)
    except UserError as error:
        raise row.error(str(error)) from None
    if solution is None:
        raise row.error("the puzzle is impossible: it has no solution")
    return Puzzle(grid, solution)


def read(specs: Sequence[str], stage: int = 1, limit: int = 0) -> list[Puzzle]:
    """Lines of 16 or 81 characters, CSV with a puzzle column, or JSONL whose prompt lists (row,col,value)."""
    lines = (row for row in rows.read(specs, COLUMNS) if not (isinstance(row.value, str) and row.value[:1] == "#"))
    with progress(iterable=itertools.islice(lines, limit or None), desc="solving", unit=" puzzles", delay=1) as bar:
        puzzles = [_puzzle(row, stage) for row in bar]
    require(puzzles, f"{' '.join(specs)} holds no puzzle")
    return puzzles


def _label(cell: int, size: int) -> str:
    """Rows, columns and boxes have letters of their own, so that seeing a shared one is matching one token."""
    row, column, box = place(cell, size)
    return f"{'ABCDEFGHI'[row]} {'abcdefghi'[column]} {'RSTUVWXYZ'[box]}"


def cells(puzzle: Puzzle, stage: int, empties_hint: int = 0) -> Iterator[dict[str, Any]]:
    """A row per empty cell. The cell comes last in its prompt, so a puzzle's prompts share all the rest."""
    size = side(puzzle.grid)
    givens = ", ".join(f"{_label(cell, size)}={digit}" for cell, digit in enumerate(puzzle.grid) if digit)
    hint = f", about {empties_hint} empty cells" if empties_hint else ""
    board = f"Sudoku {size}x{size}{hint}. Givens (row column box=digit): {givens}. Stage {stage} candidates for"
    for cell, values in stage_sets(puzzle.grid, stage).items():
        yield {
            "prompt": f"{board} {_label(cell, size)}",
            "completion": serialise(values),
            "cell": [cell // size + 1, cell % size + 1],
            "values": values,
            "solution": puzzle.solution[cell],
            "stage": stage,
            "size": size,
        }


def serialise(values: Sequence[int]) -> str:
    return json.dumps({"values": list(values)}, separators=(",", ":"))


def parse(text: str, size: int) -> list[int] | None:
    """The digits, if the whole text is {"values": [distinct digits in range]}."""
    try:
        found = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    match found:
        case tuple([("values", list(values))]) if all(type(v) is int and 1 <= v <= size for v in values):
            return values if len(set(values)) == len(values) else None
    return None


def score(text: str, cell: dict[str, Any]) -> dict[str, float]:
    """One prediction's part in each logged mean, and its reward."""
    text = re.sub(r"^<think>\s*</think>\s*", "", text)  # Qwen3's template puts this before every answer
    values, target = parse(text, cell["size"]), set(cell["values"])
    predicted = set(values or ())
    good, bad = len(predicted & target), len(predicted - target)
    too_sure = cell["stage"] == 1 and len(predicted) == 1 and len(target) > 1
    return {
        "parse_rate": values is not None,
        "strict_canonical_rate": values is not None and text == serialise(values),
        "exact_set_match_rate": values is not None and predicted == target,
        "includes_ground_truth_rate": cell.get("solution") in predicted,
        "value_precision": good / max(1, len(predicted)),
        "value_recall": good / max(1, len(target)),
        "avg_predicted_set_size": len(predicted),
        "avg_num_i_consistent_values": good,
        "avg_num_non_i_consistent_values": bad,
        "reward": -4 if values is None else good * (good + 1) / 2 - 1.75 * bad - 0.5 * (not predicted) - 1.5 * too_sure,
    }


def reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    values: Sequence[list[int]],
    stage: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float]:
    """For `grpo.py --reward data_tools/sudoku.py:reward`, on the rows that `cells` writes."""
    scores = []
    for n, completion in enumerate(completions):
        cell = {"values": values[n], "stage": stage[n] if stage else 1, "size": size[n] if size else 9}
        scores.append(score(completion if isinstance(completion, str) else completion[-1]["content"], cell))
    for name in ("parse_rate", "exact_set_match_rate", "value_precision", "value_recall") if log_metric else ():
        log_metric(name, sum(one[name] for one in scores) / len(scores))  # type: ignore[misc]
    return [float(one["reward"]) for one in scores]


@dataclass(kw_only=True)
class Make:
    out: str
    size: Literal[4, 9] = 4
    empties: int = 11
    count: int = 1000
    seed: int = 0
    unique: bool = False
    """Only puzzles with one solution."""
    needs_stage: int = 0
    """Only puzzles in which this stage rules out a digit that the stage before allows."""
    exclude: list[str] = field(default_factory=list)
    """Puzzle files to stay disjoint from, such as the evaluation set."""


@dataclass(kw_only=True)
class Cells:
    data: list[str]
    out: str
    stage: int = 1
    total_empties_hint: int = 0
    limit: int = 0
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
    cli.at_least(cfg, 1, "count")
    cli.between(cfg, 1, cfg.size**2 - (cfg.unique and {4: 4, 9: 17}[cfg.size]), "empties")
    require(cfg.needs_stage in (0, *range(2, 82)), "--needs-stage is 0, or at least 2")
    check_depth(cfg.size, cfg.empties, cfg.needs_stage or 1)
    seen = {puzzle.grid for puzzle in read(cfg.exclude)} if cfg.exclude else set()
    shuffle, misses = random.Random(cfg.seed), 0
    lines: list[str] = []
    header = ["puzzle,solution"] * cfg.out.lower().endswith(".csv")
    with progress(total=cfg.count, unit=" puzzles", delay=1) as bar:
        while len(lines) < cfg.count:
            misses += 1
            require(misses < 20000 // cfg.size**2, f"found only {len(lines)} such puzzles; change --empties or --count")
            made, stage = generate(cfg.size, cfg.empties, shuffle, cfg.unique), cfg.needs_stage
            if (
                made
                and made[0] not in seen
                and not (stage and stage_sets(made[0], stage) == stage_sets(made[0], stage - 1))
            ):
                seen.add(made[0])
                lines.append(_line(Puzzle(*made), cfg.out))
                misses = 0
                bar.update()
    _write(cfg.out, header + lines)


def _line(puzzle: Puzzle, out: str) -> str:
    """In the format that the file's name promises."""
    grid, solution = ("".join(map(str, digits)) for digits in puzzle)
    formats = {".csv": f"{grid},{solution}"} | dict.fromkeys(
        (".jsonl", ".json"), json.dumps({"puzzle": grid, "solution": solution})
    )
    return formats.get(Path(out).suffix.lower(), grid)


def write_cells(cfg: Cells) -> None:
    cli.at_least(cfg, 0, "limit", "total_empties_hint")
    taken = {puzzle.grid for puzzle in read(cfg.exclude)} if cfg.exclude else set()
    kept = [puzzle for puzzle in read(cfg.data, cfg.stage, cfg.limit) if puzzle.grid not in taken]
    with progress(iterable=kept, unit=" puzzles", delay=1) as puzzles:
        _write(
            cfg.out, [json.dumps(row) for puzzle in puzzles for row in cells(puzzle, cfg.stage, cfg.total_empties_hint)]
        )


def main(argv: Sequence[str]) -> None:
    if argv[:1] == ["make"]:
        make(cli.parse(Make, argv[1:]))
    elif argv[:1] == ["cells"]:
        write_cells(cli.parse(Cells, argv[1:]))
    else:
        require(argv[:1] in (["-h"], ["--help"]), "the first word must be make or cells")
        say(__doc__)


if __name__ == "__main__":
    cli.tool(lambda: main(sys.argv[1:]))
