"""Where the answer is, in a row and in a text."""

import re
from decimal import Decimal
from typing import Any

TAIL = 2000  # characters; an answer is at the end, and parsing more would only use up the time
COLUMNS = ["ground_truth", "answer", "final_answer", "expected_answer", "solution", "completion", "output"]
COLUMNS += ["response", "target"]


def opening(tokenizer: Any, prompt_ids: Any) -> str:
    """The <think> that some templates end the prompt with, and that belongs to the answer."""
    return "<think>" if tokenizer.decode(list(map(int, prompt_ids[-8:]))).rstrip().endswith("<think>") else ""


def final(text: str) -> str:
    """The part that holds the answer: after any reasoning, inside <answer>, or after GSM8K's ####."""
    text = text.rpartition("</think>")[2]
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if "<think>" in text:  # cut off while still thinking
        return ""
    marked = re.search(r"####[ \t]*(\S{1,40})\s*$", text[-TAIL:])  # higher up, #### is a Markdown heading
    return (marked[1] if marked else text).strip().strip("*")


def reference(row: Any) -> str | None:
    """The right answer that a row states, if any."""
    if not isinstance(row, dict):
        return None
    nested = row.get("reward_model")
    for value in [nested.get("ground_truth") if isinstance(nested, dict) else None, *map(row.get, COLUMNS)]:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, str | int | float) and str(value).strip() and value == value:  # a table's gap is NaN
            return final(format(Decimal(repr(value)), "f") if isinstance(value, float) else str(value))
    return None
