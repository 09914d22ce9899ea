"""Asking a model for Sudoku candidates: to score it, and to fill a board. No prompt here holds a solver's set."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from common.console import say
from data_tools.rewards.sudoku import parse, score_cell, without_empty_reasoning
from data_tools.sets.puzzles import Cell, Sets, prompts
from data_tools.sets.sudoku_rules import Grid, clash, side


@dataclass
class Candidates:
    """A model's candidate sets. `complete` gives its answer to each of a list of prompts."""

    complete: Callable[[list[str]], list[str]]
    stage: int
    scratchpad: bool = False
    empties_hint: int = 0

    def sets(self, grids: Sequence[Grid], stage: int) -> list[Sets]:
        """An answer that does not parse counts as the empty set."""
        pads = self._scratchpads(grids, stage)
        asked = [prompts(grid, stage, self.empties_hint, pad) for grid, pad in zip(grids, pads)]
        texts = map(without_empty_reasoning, self.complete([prompt for one in asked for prompt in one.values()]))
        return [{cell: sorted(parse(next(texts), side(grid)) or ()) for cell in one} for grid, one in zip(grids, asked)]

    def _scratchpads(self, grids: Sequence[Grid], stage: int) -> list[Sets]:
        return self.sets(grids, stage - 1) if self.scratchpad and stage > 1 else [{} for _ in grids]

    def score(self, puzzles: Sequence[Sequence[Cell]], show: int = 0) -> dict[str, float]:
        """Means over the cells of puzzles to evaluate. The first `show` answers are printed."""
        cells = [cell for puzzle in puzzles for cell in puzzle]
        grids = [puzzle[0]["grid"] for puzzle in puzzles]
        pads = dict(zip(grids, self._scratchpads(grids, self.stage)))
        asked = {grid: prompts(grid, self.stage, self.empties_hint, pad) for grid, pad in pads.items()}
        texts = self.complete([asked[cell["grid"]][cell["index"]] for cell in cells])
        for cell, text in zip(cells[:show], texts):
            say(f"cell {cell['cell']}: expected {cell['completion']}, got {text}")

        scores = [score_cell(text, cell) for text, cell in zip(texts, cells)]
        found = {name: float(np.mean([score[name] for score in scores])) for name in scores[0]}
        is_exact = np.array([score["exact_set_match_rate"] for score in scores])
        has_several = np.array([len(cell["values"]) > 1 for cell in cells])
        if has_several.any():
            found["multi_value_exact_set_match_rate"] = float(is_exact[has_several].mean())
        by_puzzle = np.split(is_exact, np.cumsum([len(puzzle) for puzzle in puzzles])[:-1])
        found["solve_rate"] = float(np.mean([marks.all() for marks in by_puzzle]))
        if self.stage == 1:
            return found

        is_changed = np.array([cell["values"] != cell["before"] for cell in cells])
        found["stage_before_exact_set_match_rate"] = float(np.mean(~is_changed))
        if is_changed.any():
            found["changed_exact_set_match_rate"] = float(is_exact[is_changed].mean())
        if self.scratchpad:
            is_noted_right = [pads[cell["grid"]][cell["index"]] == cell["before"] for cell in cells]
            found["scratchpad_exact_set_match_rate"] = float(np.mean(is_noted_right))
        return found

    def fill(self, grids: Sequence[Grid]) -> list[Grid]:
        """Write in each cell that the model leaves one candidate, and ask again, for as long as that adds a digit."""
        boards = list(grids)
        going = list(range(len(boards)))
        while going:
            before = boards.copy()
            for n, sets in zip(going, self.sets([boards[n] for n in going], self.stage)):
                settled = {cell: values[0] for cell, values in sets.items() if len(values) == 1}
                boards[n] = tuple(settled.get(cell, digit) for cell, digit in enumerate(boards[n]))
            going = [n for n in going if boards[n] != before[n] and 0 in boards[n] and not clash(boards[n])]
        return boards
