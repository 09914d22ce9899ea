"""Scoring a predicted set of candidates for a Sudoku cell."""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from data_tools.sets.puzzles import serialise


def parse(text: str, size: int) -> list[int] | None:
    """The digits, if the whole text is {"values": [distinct digits in range]}."""
    try:
        found = json.loads(text, object_pairs_hook=tuple)
    except (ValueError, RecursionError):
        return None
    match found:
        case tuple([("values", list(values))]) if all(type(v) is int and 1 <= v <= size for v in values):
            return values if len(set(values)) == len(values) else None
    return None


def without_empty_reasoning(text: str) -> str:
    """Qwen3's template puts one before every answer."""
    return re.sub(r"^<think>\s*</think>\s*", "", text)


def score_cell(text: str, cell: dict[str, Any]) -> dict[str, float]:
    """One prediction's part in each logged mean, and its reward."""
    text = without_empty_reasoning(text)
    values, target = parse(text, cell["size"]), set(cell["values"])
    predicted = set(values or ())
    good, bad = len(predicted & target), len(predicted - target)
    too_sure = cell["stage"] == 1 and len(predicted) == 1 and len(target) > 1
    return {
        "parse_rate": values is not None,
        "strict_canonical_rate": values is not None and text == serialise(values),
        "exact_set_match_rate": values is not None and predicted == target,
        "includes_ground_truth_rate": cell.get("solution") in predicted,
        "value_precision": good / max(1, len(predicted)),
        "value_recall": good / max(1, len(target)),
        "avg_predicted_set_size": len(predicted),
        "avg_num_i_consistent_values": good,
        "avg_num_non_i_consistent_values": bad,
        "reward": -4 if values is None else good * (good + 1) / 2 - 1.75 * bad - 0.5 * (not predicted) - 1.5 * too_sure,
    }


def reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    values: Sequence[list[int]],
    stage: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float]:
    """For `grpo.py --reward data_tools/sudoku.py:reward`, on the rows that `cells` writes."""
    scores = []
    for n, completion in enumerate(completions):
        cell = {"values": values[n], "stage": stage[n] if stage else 1, "size": size[n] if size else 9}
        scores.append(score_cell(completion if isinstance(completion, str) else completion[-1]["content"], cell))
    for name in ("parse_rate", "exact_set_match_rate", "value_precision", "value_recall") if log_metric else ():
        log_metric(name, sum(one[name] for one in scores) / len(scores))  # type: ignore[misc]
    return [float(one["reward"]) for one in scores]
