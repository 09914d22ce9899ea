"""Sudoku puzzles from files, and which of them are held out."""

import itertools
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from data_tools.puzzles.board import Grid, clash, side, solutions
from data_tools.rows import rows
from data_tools.rows.row import Row, counted, is_blank, row_of
from data_tools.sets.held_out import HeldOut, Split
from onepan.errors import UserError, require

_SIDES = (4, 9)
_TRIPLE = re.compile(r"\(\s*(\d)\s*,\s*(\d)\s*,\s*(\d)\s*\)")
_RULE = re.compile(r"(?=.*[-+=─━═])[\W_]*")  # a line with a stroke, and no letter or digit
_BETWEEN_CELLS = re.compile(r"""[\s|│┃║,;\[\]"']""")
COLUMNS = ("puzzle", "puzzles", "quizzes", "quiz", "grid", "board", "question", "sudoku", "prompt")
SOLUTION_COLUMNS = ("solution", "solutions", "answer")

Check = Callable[[Grid], None]  # it may refuse a grid with `require`, and the message then names the line


def _is_title(line: str) -> bool:
    """As in "Grid 01". A line of cells with a wrong mark for its blanks has one letter only, and is no title."""
    letters = set(re.findall(r"[^\W\d_]", line))
    return len(letters) > 1 and len(re.findall(r"[\d.]", line)) < 16


def _characters(text: str) -> str:
    return "".join(_BETWEEN_CELLS.sub("", line) for line in text.splitlines() if not _RULE.fullmatch(line))


def _listed_characters(values: list[Any], row: Row) -> str:
    """Of a list of cells, or of lines."""
    parts = []
    for value in values:
        if isinstance(value, list):
            parts.append(_listed_characters(value, row))
        elif is_blank(value):
            parts.append("0")
        elif isinstance(value, str):
            parts.append(_characters(value))
        elif not isinstance(value, bool) and value in range(10):
            parts.append(str(int(value)))
        else:
            raise row.error(f"{str(value)[:40]} is not a digit of a grid")
    if {len(part) for part in parts} not in ({1}, {len(parts)}, set()):
        raise row.error("a grid must be a list of its cells, or of as many lines as each line has cells")
    return "".join(parts)


def _from_triples(triples: list[tuple[int, ...]], row: Row) -> str:
    """The text around the grid may quote triples as examples, so take a run that lists every cell once."""
    for size, start in itertools.product((9, 4), range(min(len(triples), 200))):
        cells = sorted(triples[start : start + size**2])
        if [cell[:2] for cell in cells] == list(itertools.product(range(1, size + 1), repeat=2)):
            return "".join(str(cell[2]) for cell in cells)
    raise row.error(f"its {len(triples)} (row,col,value) triples do not list each cell of a 4x4 or 9x9 grid")


def _parse(value: Any, row: Row) -> Grid:
    """Read a grid as people write it: on one line, on several with rules, as a list or as triples."""
    if isinstance(value, list):
        text = _listed_characters(value, row)
    elif not isinstance(value, str):
        raise row.error("the puzzle must be text or a list; as a number it loses its leading zeros")
    elif triples := [tuple(map(int, triple)) for triple in _TRIPLE.findall(value)]:
        text = _from_triples(triples, row)
    elif number := re.search(r"\d[.,]\d+E\+\d+", value, re.IGNORECASE):
        raise row.error(f"a spreadsheet has turned the puzzle into the number {number[0]}; store the column as text")
    else:
        text = _characters(value)
    if len(text) not in (16, 81):
        raise row.error(f"a puzzle has 16 or 81 cells, not {len(text)}")
    if wrong := re.search("[^.0-4]" if len(text) == 16 else "[^.0-9]", text):
        raise row.error(f"{wrong[0]!r} is not a digit of this grid, nor a blank (0 or .)")
    return tuple(0 if character == "." else int(character) for character in text)


def _as_line(row: Row) -> str | None:
    """Return the row's cells, if it is one line of a grid."""
    if not isinstance(row.value, str | list):
        return None
    text = _characters(row.value) if isinstance(row.value, str) else _listed_characters(row.value, row)
    return text if len(text) in _SIDES else None


def _unfinished(first: Row, lines: list[str]) -> Exception:
    side = len(lines[0])
    return first.error(f"the grid that starts here stops after {len(lines)} of its {side} lines of {side} cells")


def _one_a_row(found: Iterator[Row], titles: list[str]) -> Iterator[Row]:
    """A file's rows, with the lines of each grid joined into one. Lines that are taken for titles go to `titles`."""
    first: Row | None = None
    lines: list[str] = []
    for row in found:
        text = row.value.strip() if isinstance(row.value, str) else None
        if text is not None and (text.startswith("#") or not _characters(text)):
            continue
        is_title = row.origin == "text" and _is_title(row.value)
        line = None if is_title else _as_line(row)
        if line is None and is_blank(row.value):
            continue
        if first and (line is None or len(line) != len(lines[0])):
            raise _unfinished(first, lines)
        if is_title:
            titles.append(row.value)
        elif line is None:
            yield row
        else:
            first = first or row
            lines.append(line)
            if len(lines) == len(line):
                yield row_of(first.where, "".join(lines), first.origin)
                first, lines = None, []
    if first:
        raise _unfinished(first, lines)


class Puzzle(NamedTuple):
    grid: Grid
    solution: Grid


def _given_solution(grid: Grid, row: Row) -> Grid | None:
    record = row.value if isinstance(row.value, dict) else {}
    if stated := next((record[name] for name in SOLUTION_COLUMNS if not is_blank(row.peek(name))), None):
        return _parse(stated, row)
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
    grid = _parse(value, row)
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


def read(
    specs: Sequence[str], limit: int = 0, check: Check | None = None, places: list[str] | None = None
) -> list[Puzzle]:
    """Read grids as text or lists, a table with a puzzle column, or JSONL whose prompt lists (row,col,value).

    Each puzzle's file and line is added to `places`.
    """
    puzzles: list[Puzzle] = []
    for spec, items in [(spec, rows.resolve(spec)) for spec in specs]:  # a wrong name fails before any solving
        before, titles, remarks = len(puzzles), list[str](), Counter[str]()
        found = (row for item in items for row in _one_a_row(rows.with_blanks(item, COLUMNS), titles))
        wanted = itertools.islice(found, limit - before if limit else None)
        with progress(iterable=wanted, desc="solving", unit=" puzzles", delay=1) as bar:
            for row in bar:
                puzzles.append(puzzle_of(row, check))
                remarks.update(row.remarks())
                if places is not None:
                    places.append(row.where)
        if titles:
            remarks[f"lines skipped as titles, such as {titles[0][:40]!r}"] = len(titles)
        if remarks:
            say(f"{spec}: {len(puzzles) - before:,} puzzles{counted(remarks)}")
    require(puzzles, f"{' '.join(specs)} holds no puzzle")
    return puzzles


def _train_and_held_out(split: Split, limit: int, check: Check | None) -> tuple[list[tuple[Puzzle, str]], HeldOut[Any]]:
    """Read the puzzles and split them. The first `limit` puzzles of all sources count as one source."""
    places: list[str] = []
    sources = [read(split.data, limit, check, places), *[[]] * (len(split.data) - 1)]
    sources += [read([spec], check=check) for spec in split.eval_data]
    keys = [np.array([zlib.crc32(bytes(puzzle.grid)) for puzzle in source], np.uint64) for source in sources]
    puzzles = list(itertools.chain(*sources))
    train, held = split.choose(keys, keys)
    evaluated = {puzzles[n].grid for n in held}  # which the old rules did not train on either
    held_out = HeldOut((puzzles[n] for n in held), held.sources)
    return [(puzzles[n], places[n]) for n in train if puzzles[n].grid not in evaluated], held_out


class PuzzleData(list[Puzzle]):
    """The puzzles to train on. `places` has the file and line of each, and `held_out` those to evaluate on."""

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
        train, self.held_out = join().on_main(lambda: _train_and_held_out(split, limit, check))
        super().__init__(puzzle for puzzle, _ in train)
        self.places = [place for _, place in train]
        self.sources = join().on_main(lambda: {spec: rows.signature(spec) for spec in split.data})
        self.fingerprints = {"data": rows.fingerprint(split.data), "eval_data": rows.fingerprint(split.eval_data)}
