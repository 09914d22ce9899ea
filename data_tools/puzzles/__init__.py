"""Sudoku boards and their files. The task itself is in the recipe."""
