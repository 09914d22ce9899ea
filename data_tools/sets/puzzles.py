"""Sudoku puzzles from files, and the question that each empty cell asks."""

import itertools
import json
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from data_tools.rows import rows
from data_tools.rows.row import Row, counted, is_blank
from data_tools.sets import grids
from data_tools.sets.held_out import HeldOut, Split
from data_tools.sets.sudoku_rules import Grid, check_depth, clash, place, side, solutions, stage_sets
from onepan.errors import UserError, require

COLUMNS = ("puzzle", "puzzles", "quizzes", "quiz", "grid", "board", "question", "sudoku", "prompt")
SOLUTION_COLUMNS = ("solution", "solutions", "answer")

Cell = dict[str, Any]
Sets = dict[int, list[int]]  # each empty cell's candidates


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


def puzzle_of(row: Row, stage: int) -> Puzzle:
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


def _rows(spec: str, titles: list[str]) -> Iterator[Row]:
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


def _noted(cell: int, values: Sequence[int], size: int) -> str:
    """A settled cell looks like a given, so that what is learned about givens holds for it too."""
    return _label(cell, size) + ("=" if len(values) == 1 else "?") + "".join(map(str, values))


def prompts(grid: Grid, stage: int, empties_hint: int = 0, scratchpad: Sets | None = None) -> dict[int, str]:
    """For each empty cell. The cell comes last in its prompt, so a puzzle's prompts share all the rest."""
    size = side(grid)
    givens = ", ".join(_noted(cell, [digit], size) for cell, digit in enumerate(grid) if digit)
    hint = f", about {empties_hint} empty cells" if empties_hint else ""
    board = f"Sudoku {size}x{size}{hint}. Givens (row column box=digit): {givens}."
    if scratchpad:
        board += f" Before: {', '.join(_noted(cell, values, size) for cell, values in scratchpad.items())}."
    empty = [cell for cell, digit in enumerate(grid) if not digit]
    return {cell: f"{board} Stage {stage} candidates for {_label(cell, size)}" for cell in empty}


def cells(puzzle: Puzzle, stage: int, empties_hint: int = 0, scratchpad: bool = False) -> Iterator[Cell]:
    """A row per empty cell. With `scratchpad`, its prompt lists the true sets of the stage before."""
    size = side(puzzle.grid)
    before = stage_sets(puzzle.grid, stage - 1) if scratchpad and stage > 1 else None
    asked = prompts(puzzle.grid, stage, empties_hint, before)
    for cell, values in stage_sets(puzzle.grid, stage).items():
        yield {
            "prompt": asked[cell],
            "completion": serialise(values),
            "cell": [cell // size + 1, cell % size + 1],
            "values": values,
            "solution": puzzle.solution[cell],
            "stage": stage,
            "size": size,
        }


def cells_to_evaluate(puzzle: Puzzle, stage: int, empties_hint: int = 0, scratchpad: bool = False) -> list[Cell]:
    """`cells`, each also with its `grid`, its `index` there and, after stage 1, its set at the stage `before`."""
    empty = [index for index, digit in enumerate(puzzle.grid) if not digit]
    before = stage_sets(puzzle.grid, stage - 1) if stage > 1 else {}
    return [
        cell | {"grid": puzzle.grid, "index": index, "before": before.get(index)}
        for index, cell in zip(empty, cells(puzzle, stage, empties_hint, scratchpad))
    ]


def serialise(values: Sequence[int]) -> str:
    return json.dumps({"values": list(values)}, separators=(",", ":"))


def _chosen(split: Split, stage: int, limit: int) -> tuple[list[Puzzle], HeldOut[Puzzle]]:
    """Puzzles to train on, and held-out ones. The first `limit` puzzles of all sources count as one source."""
    sources = [read(split.data, stage, limit), *[[]] * (len(split.data) - 1)]
    sources += [read([spec], stage) for spec in split.eval_data]
    keys = [np.array([zlib.crc32(bytes(puzzle.grid)) for puzzle in source], np.uint64) for source in sources]
    puzzles, (train, held) = list(itertools.chain(*sources)), split.choose(keys, keys)
    evaluated = {puzzles[n].grid for n in held}  # which the old rules did not train on either
    return [puzzles[n] for n in train if puzzles[n].grid not in evaluated], HeldOut(
        (puzzles[n] for n in held), held.sources
    )


class PuzzleData:
    """`data[row]` is the cells of a puzzle to train on, and `held_out` has those of each puzzle to evaluate on."""

    def __init__(
        self,
        data: Sequence[str],
        eval_data: Sequence[str],
        stage: int,
        limit: int,
        eval_rows: int,
        empties_hint: int,
        scratchpad: bool = False,
        old_rules: bool = False,
    ) -> None:
        from common.world import join  # the puzzle tool does without torch

        self._stage, self._hint, self._scratchpad = stage, empties_hint, scratchpad
        split = Split(data, eval_data, eval_rows, old_rules)
        self._train, held_out = join().on_main(lambda: _chosen(split, stage, limit))
        evaluated = (cells_to_evaluate(puzzle, stage, empties_hint, scratchpad) for puzzle in held_out)
        self.held_out = HeldOut(evaluated, held_out.sources)
        self.fingerprints = {"data": rows.fingerprint(split.data), "eval_data": rows.fingerprint(split.eval_data)}

    def __len__(self) -> int:
        return len(self._train)

    def __getitem__(self, row: int) -> list[Cell]:
        return self.at_stage(row, self._stage)

    def at_stage(self, row: int, stage: int) -> list[Cell]:
        return list(cells(self._train[row], stage, self._hint, self._scratchpad))
