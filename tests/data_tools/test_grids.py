"""Sudoku grids as people write them."""

import json

import numpy as np
import pandas
import pytest

from data_tools.puzzles import puzzle_files
from onepan.errors import UserError

SOLVED = [[(3 * row + row // 3 + column) % 9 + 1 for column in range(9)] for row in range(9)]
NESTED = [[digit * (row > 0 and column != row) for column, digit in enumerate(SOLVED[row])] for row in range(9)]
FLAT = [digit for line in NESTED for digit in line]
LINES = ["".join(map(str, line)) for line in NESTED]
NINE = "\n".join(LINES) + "\n"
RULED = [" | ".join(" ".join(line[at : at + 3]) for at in (0, 3, 6)).replace("0", ".") for line in LINES]
WITH_NULLS = [[digit or None for digit in line] for line in NESTED]
TWICE = {
    "joined.txt": NINE * 2,
    "parted.txt": f"{NINE}\n{NINE}",
    "titled.txt": f"Grid 01\n{NINE}Grid 02\n{NINE}",
    "ruled.txt": "".join("\n".join([*RULED[at : at + 3], "------+-------+------\n"]) for at in (0, 3, 6)) * 2,
    "commas.txt": "".join(",".join(line) + "\n" for line in LINES) * 2,
    "numpy.txt": f"{np.array(NESTED)}\n" * 2,
    "lines.jsonl": f"{NESTED}\n{FLAT}\n",
    "array.json": json.dumps([NESTED, NESTED], indent=1),
    "columns.jsonl": f"{json.dumps({'puzzle': WITH_NULLS, 'solution': SOLVED})}\n{json.dumps({'grid': LINES})}",
    "cells.csv": pandas.DataFrame({"puzzle": [NINE, NESTED]}).to_csv(),
}


def grids(path, text):
    path.write_text(text)
    return [list(puzzle.grid) for puzzle in puzzle_files.read([str(path)])]


@pytest.mark.parametrize("name", TWICE)
def test_the_same_grids_however_written(name, tmp_path):
    assert grids(tmp_path / name, TWICE[name]) == [FLAT, FLAT]


@pytest.mark.parametrize("value", [NESTED, WITH_NULLS, FLAT, LINES, {"puzzle": NESTED}])
def test_a_json_file_of_one_grid(value, tmp_path):
    assert grids(tmp_path / "a.json", json.dumps(value)) == [FLAT]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NINE + NINE[10:], "line 10: the grid that starts here stops after 8"),
        (NINE[:-2], "line 1: the grid that starts here stops after 8"),
        (json.dumps({"puzzle": [FLAT[:8], FLAT[8:18], *NESTED[2:]]}), "as many lines as each line has cells"),
        (json.dumps({"puzzle": [10, *FLAT[2:]]}), "10 is not a digit"),
    ],
)
def test_a_grid_of_the_wrong_shape_is_refused(text, message, tmp_path):
    with pytest.raises(UserError, match=message):
        grids(tmp_path / ("a.jsonl" if text[0] == "{" else "a.txt"), text)


def test_unused_columns_and_titles_are_counted(tmp_path, capsys):
    line = "".join(LINES)
    grids(tmp_path / "a.csv", f"puzzle,level,empty\n{line},easy,\n{line},,\n{line},hard,\n")
    assert capsys.readouterr().out == f"{tmp_path / 'a.csv'}: 3 puzzles; 2 with an unused column 'level'\n"
    grids(tmp_path / "a.txt", TWICE["titled.txt"])
    assert "2 lines skipped as titles, such as 'Grid 01'" in capsys.readouterr().out
