"""Sudoku puzzles from files, and the question that each empty cell asks."""

import itertools
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from common.errors import UserError, require
from data_tools.reading import grids, rows, sources
from data_tools.reading.held_out import HeldOut, hold_out
from data_tools.reading.row import counted
from data_tools.reading.sudoku_rules import Grid, check_depth, clash, place, side, solutions, stage_sets

COLUMNS = ("puzzle", "puzzles", "quizzes", "quiz", "grid", "board", "question", "sudoku", "prompt")
SOLUTION_COLUMNS = ("solution", "solutions", "answer")


class Puzzle(NamedTuple):
    grid: Grid
    solution: Grid


def _given_solution(grid: Grid, row: rows.Row) -> Grid | None:
    record = row.value if isinstance(row.value, dict) else {}
    if stated := next((record[name] for name in SOLUTION_COLUMNS if not rows.is_blank(row.peek(name))), None):
        return grids.parse(stated, row)
    metadata, size, cells = row.peek("metadata"), side(grid), list(grid)
    triples = metadata.get("target_triples_1based") if isinstance(metadata, dict) else None
    if triples:
        record.get("metadata")  # which counts it as used
    for triple in triples if isinstance(triples, list) else ():
        if not (isinstance(triple, list) and len(triple) == 3 and all(n in range(1, size + 1) for n in triple)):
            raise row.error(f"target_triples_1based holds {triple}, not [row, col, digit]")
        cells[(triple[0] - 1) * size + triple[1] - 1] = triple[2]
    return tuple(cells) if triples else None


def puzzle_of(row: rows.Row, stage: int) -> Puzzle:
    value = row.value
    if isinstance(value, dict):
        name = next((name for name in COLUMNS if name in value), None)
        if name is None:
            raise row.error(f"no column named {' or '.join(COLUMNS[:3])}; found {', '.join(value)}")
        value = value[name]
    grid = grids.parse(value, row)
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


def _rows(spec: str, titles: list[str]) -> Iterator[rows.Row]:
    for item in rows.items([spec]):
        yield from grids.one_a_row(rows.with_blanks(item, COLUMNS), titles)


def _read_source(spec: str, stage: int, limit: int | None) -> list[Puzzle]:
    puzzles = []
    titles: list[str] = []
    remarks: Counter[str] = Counter()
    wanted = itertools.islice(_rows(spec, titles), limit)
    with progress(iterable=wanted, desc="solving", unit=" puzzles", delay=1) as bar:
        for row in bar:
            puzzles.append(puzzle_of(row, stage))
            remarks.update(row.remarks())
    if titles:
        remarks[f"lines skipped as titles, such as {titles[0][:40]!r}"] = len(titles)
    if remarks:
        say(f"{spec}: {len(puzzles):,} puzzles{counted(remarks)}")
    return puzzles


def read(specs: Sequence[str], stage: int = 1, limit: int = 0) -> list[Puzzle]:
    """Grids as text or lists, a table with a puzzle column, or JSONL whose prompt lists (row,col,value)."""
    rows.items(specs)  # a wrong name fails before any solving
    puzzles: list[Puzzle] = []
    for spec in specs:
        puzzles += _read_source(spec, stage, limit - len(puzzles) if limit else None)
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


def split(
    data: Sequence[str], eval_data: Sequence[str], stage: int, limit: int, eval_rows: int
) -> tuple[list[Puzzle], HeldOut[Puzzle]]:
    """Puzzles to train on, and held-out ones."""
    held_out = HeldOut.of(eval_data, [read([spec], stage, eval_rows) for spec in eval_data])
    puzzles = read(data, stage, limit)
    if not held_out:
        _, held = hold_out(np.array([zlib.crc32(bytes(puzzle.grid)) for puzzle in puzzles]), eval_rows)
        held_out = HeldOut(puzzles[n] for n in held)
    evaluated = {puzzle.grid for puzzle in held_out}
    train = [puzzle for puzzle in puzzles if puzzle.grid not in evaluated]
    if eval_data and len(train) < len(puzzles):
        say(f"{len(puzzles) - len(train):,} puzzles of --data are also evaluated on, and are not trained on")
    return train, held_out


class PuzzleData:
    """`data[row]` is the cells of a puzzle to train on, and `held_out` has those of each puzzle to evaluate on."""

    def __init__(
        self, data: Sequence[str], eval_data: Sequence[str], stage: int, limit: int, eval_rows: int, empties_hint: int
    ) -> None:
        from common.world import join  # the puzzle tool does without torch

        self._stage, self._hint = stage, empties_hint
        self._train, held_out = join().on_main(lambda: split(data, eval_data, stage, limit, eval_rows))
        self.held_out = HeldOut((list(cells(puzzle, stage, empties_hint)) for puzzle in held_out), held_out.sources)
        self.fingerprints = {"data": sources.fingerprint(data), "eval_data": sources.fingerprint(eval_data)}

    def __len__(self) -> int:
        return len(self._train)

    def __getitem__(self, row: int) -> list[dict[str, Any]]:
        return list(cells(self._train[row], self._stage, self._hint))
