"""Telling the user what was left out or assumed, once, however often a source is listed and read."""

from collections.abc import Sequence
from functools import cache

from common.console import say

say_once = cache(say)


def some(names: Sequence[object], most: int = 5) -> str:
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"
