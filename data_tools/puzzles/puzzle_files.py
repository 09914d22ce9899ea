"""Sudoku puzzles from files, and which of them are held out."""

import itertools
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from data_tools.puzzles import grids
from data_tools.puzzles.board import Grid, clash, side, solutions
from data_tools.rows import rows
from data_tools.rows.row import Row, counted, is_blank
from data_tools.sets.held_out import HeldOut, Split
from onepan.errors import UserError, require

COLUMNS = ("puzzle", "puzzles", "quizzes", "quiz", "grid", "board", "question", "sudoku", "prompt")
SOLUTION_COLUMNS = ("solution", "solutions", "answer")

Check = Callable[[Grid], None]  # it may refuse a grid with `require`, and the message then names the line


class Puzzle(NamedTuple):
    grid: Grid
    solution: Grid


def _given_solution(grid: Grid, row: Row) -> Grid | None:
    record = row.value if isinstance(row.value, dict) else {}
    if stated := next((record[name] for name in SOLUTION_COLUMNS if not is_blank(row.peek(name))), None):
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


def puzzle_of(row: Row, check: Check | None = None) -> Puzzle:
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
        if check:
            check(grid)
        solution = next(solutions(start), None)
    except UserError as error:
        raise row.error(str(error)) from None
    if solution is None:
        raise row.error("the puzzle is impossible: it has no solution")
    return Puzzle(grid, solution)


def _rows(spec: str, titles: list[str]) -> Iterator[Row]:
    for item in rows.items([spec]):
        yield from grids.one_a_row(rows.with_blanks(item, COLUMNS), titles)


def _read_source(spec: str, limit: int | None, check: Check | None) -> list[Puzzle]:
    puzzles = []
    titles: list[str] = []
    remarks: Counter[str] = Counter()
    wanted = itertools.islice(_rows(spec, titles), limit)
    with progress(iterable=wanted, desc="solving", unit=" puzzles", delay=1) as bar:
        for row in bar:
            puzzles.append(puzzle_of(row, check))
            remarks.update(row.remarks())
    if titles:
        remarks[f"lines skipped as titles, such as {titles[0][:40]!r}"] = len(titles)
    if remarks:
        say(f"{spec}: {len(puzzles):,} puzzles{counted(remarks)}")
    return puzzles


def read(specs: Sequence[str], limit: int = 0, check: Check | None = None) -> list[Puzzle]:
    """Read grids as text or lists, a table with a puzzle column, or JSONL whose prompt lists (row,col,value)."""
    rows.items(specs)  # a wrong name fails before any solving
    puzzles: list[Puzzle] = []
    for spec in specs:
        puzzles += _read_source(spec, limit - len(puzzles) if limit else None, check)
    require(puzzles, f"{' '.join(specs)} holds no puzzle")
    return puzzles


def _train_and_held_out(split: Split, limit: int, check: Check | None) -> tuple[list[Puzzle], HeldOut[Any]]:
    """Read the puzzles and split them. The first `limit` puzzles of all sources count as one source."""
    sources = [read(split.data, limit, check), *[[]] * (len(split.data) - 1)]
    sources += [read([spec], check=check) for spec in split.eval_data]
    keys = [np.array([zlib.crc32(bytes(puzzle.grid)) for puzzle in source], np.uint64) for source in sources]
    puzzles = list(itertools.chain(*sources))
    train, held = split.choose(keys, keys)
    evaluated = {puzzles[n].grid for n in held}  # which the old rules did not train on either
    held_out = HeldOut((puzzles[n] for n in held), held.sources)
    return [puzzles[n] for n in train if puzzles[n].grid not in evaluated], held_out


class PuzzleData:
    """`data[row]` is a puzzle to train on, and `held_out` lists those to evaluate on."""

    def __init__(
        self,
        data: Sequence[str],
        eval_data: Sequence[str],
        limit: int,
        eval_rows: int,
        check: Check | None = None,
        old_rules: bool = False,
    ) -> None:
        from common.world import join  # `sudoku.py make` does without torch

        split = Split(data, eval_data, eval_rows, old_rules)
        self._train, self.held_out = join().on_main(lambda: _train_and_held_out(split, limit, check))
        self.fingerprints = {"data": rows.fingerprint(split.data), "eval_data": rows.fingerprint(split.eval_data)}

    def __len__(self) -> int:
        return len(self._train)

    def __getitem__(self, row: int) -> Puzzle:
        return self._train[row]
