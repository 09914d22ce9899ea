"""GRPO's reward in the benchmarks. It imports nothing of onepan, so that any checkout can load it."""

from typing import Any


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Never ties. With a real reward, onepan would skip the tied groups, and the two sides' work would differ."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]
