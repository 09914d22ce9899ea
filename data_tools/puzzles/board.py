"""The board of 4x4 and 9x9 Sudoku: its geometry, a solver and a generator.

A grid is a tuple of digits in row-major order, with 0 for an empty cell. Digit sets are bit masks inside.
"""

import math
import random
from collections.abc import Iterator
from functools import cache

from onepan.errors import require

Grid = tuple[int, ...]


def side(grid: Grid) -> int:
    return math.isqrt(len(grid))


def place(cell: int, size: int) -> tuple[int, int, int]:
    """Return the cell's row, column and box, from 0."""
    row, column, root = cell // size, cell % size, math.isqrt(size)
    return row, column, row // root * root + column // root


@cache
def units(size: int) -> list[list[int]]:
    cells = range(size * size)
    return [[cell for cell in cells if place(cell, size)[kind] == n] for kind in range(3) for n in range(size)]


@cache
def peers(size: int) -> list[list[int]]:
    """List, for each cell, the others in its row, column and box."""
    return [sorted({p for unit in units(size) if cell in unit for p in unit} - {cell}) for cell in range(size * size)]


@cache
def _digits(mask: int) -> tuple[int, ...]:
    return tuple(digit for digit in range(1, 10) if mask >> digit & 1)


def clash(grid: Grid) -> str | None:
    """Where a digit is given twice, if anywhere."""
    size = side(grid)
    for number, unit in enumerate(units(size)):
        given = [grid[cell] for cell in unit if grid[cell]]
        if len(set(given)) < len(given):
            return f"{('row', 'column', 'box')[number // size]} {number % size + 1}"
    return None


def drawn(grid: Grid) -> list[str]:
    """The board as lines of text, which read back as the same grid."""
    size = side(grid)
    root = math.isqrt(size)
    symbols = [str(digit or ".") for digit in grid]
    lines = []
    for row in range(size):
        if row and row % root == 0:
            lines.append("-+-".join(["-" * (2 * root - 1)] * root))
        boxes = range(row * size, (row + 1) * size, root)
        lines.append(" | ".join(" ".join(symbols[start : start + root]) for start in boxes))
    return lines


def _open_cells(grid: Grid) -> dict[int, int]:
    """Find the digits that each empty cell can take."""
    size = side(grid)
    masks = {cell: 2 ** (size + 1) - 2 for cell, digit in enumerate(grid) if not digit}
    for cell in masks:
        for peer in peers(size)[cell]:
            masks[cell] &= ~(1 << grid[peer])
    return masks


def _written(masks: dict[int, int], cell: int, digit: int, size: int) -> dict[int, int]:
    after, others = masks.copy(), ~(1 << digit)
    del after[cell]
    for peer in peers(size)[cell]:
        if peer in after:
            after[peer] &= others
    return after


def _tightest(masks: dict[int, int], size: int) -> list[tuple[int, int]]:
    """The fewest (cell, digit) moves of which one must hold: a cell's digits, or a digit's one place in a unit."""
    cell = min(masks, key=lambda c: masks[c].bit_count())
    for unit in units(size) if masks[cell].bit_count() > 1 else ():
        once = twice = count = 0
        for member in unit:
            if member in masks:
                once, twice, count = once | masks[member], twice | once & masks[member], count + 1
        if once.bit_count() < count:
            return []
        if single := once & ~twice:
            digit = _digits(single)[0]
            return [(next(member for member in unit if masks.get(member, 0) >> digit & 1), digit)]
    return [(cell, digit) for digit in _digits(masks[cell])]


def solutions(grid: Grid, shuffle: random.Random | None = None) -> Iterator[Grid]:
    size, cells, budget = side(grid), list(grid), 200_000

    def search(masks: dict[int, int]) -> Iterator[Grid]:
        nonlocal budget
        budget -= 1
        require(budget, "the puzzle takes too long to solve, and probably has no solution")
        if not masks:
            yield tuple(cells)
            return
        moves = _tightest(masks, size)
        if shuffle:
            shuffle.shuffle(moves)
        for cell, digit in moves:
            cells[cell] = digit
            yield from search(_written(masks, cell, digit, size))

    return iter(()) if clash(grid) else search(_open_cells(grid))


def is_unique(grid: Grid) -> bool:
    found = solutions(grid)
    return next(found, None) is not None and next(found, None) is None


def generate(size: int, empties: int, shuffle: random.Random, unique: bool = False) -> tuple[Grid, Grid] | None:
    """A puzzle and a solution of it; None if this attempt could not empty that many cells and stay unique."""
    solution = next(solutions((0,) * size**2, shuffle))
    cells = list(solution)
    for cell in shuffle.sample(range(size**2), size**2):
        if cells.count(0) < empties:
            cells[cell] = 0
            if unique and not is_unique(tuple(cells)):
                cells[cell] = solution[cell]
    return (tuple(cells), solution) if cells.count(0) == empties else None
