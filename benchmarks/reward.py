"""GRPO's reward in the benchmarks. It imports nothing of onepan, so that any checkout can load it."""

from typing import Any


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Score samples so that none tie. onepan would skip tied groups, and the two sides' work would differ."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
