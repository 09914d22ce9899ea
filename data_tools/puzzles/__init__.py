"""Sudoku boards and their files, and what sudoku.py needs to run a recipe. The task itself is in the recipe."""
