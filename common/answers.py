"""Is this answer right? Maths goes through math-verify, with a bound on time."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

SECONDS = 1  # for each parse and comparison; math-verify can keep time on the main thread only
TAIL = 2000  # characters; an answer is at the end, and parsing more would only use up the time
COLUMNS = ["ground_truth", "answer", "final_answer", "expected_answer", "solution", "completion", "output"]
COLUMNS += ["response", "target"]

logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the whole text at each timeout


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


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=SECONDS))


def _expression(text: str) -> list[Any]:
    """A bare answer such as 2xy + 1 is maths as a whole; in prose, math-verify finds the last result."""
    words = re.search(r"(?<![\\\w])[a-zA-Z]{2,}[:,]? ", re.sub(r"\\\w+\s*\{[^{}]*\}", "", text[-TAIL:]))
    if words or len(text) > 200 or re.search(r"\\boxed|\$.*\$|\\[(\[]", text, re.DOTALL):
        return _parsed(text[-TAIL:])
    return _parsed("\\boxed{" + text.replace("\\$", "").replace("$", "").rstrip(".") + "}") if text else []


def is_parsable(completion: str) -> bool:
    return bool(_expression(final(completion)))


def is_exact(completion: str, answer: str) -> bool:
    return final(completion).split() == answer.split()


def is_right(completion: str, answer: str) -> bool:
    from math_verify import verify

    last_box = "".join(final(completion).rpartition("\\boxed{")[2].split()) if "\\boxed{" in completion else ""
    if is_exact(completion, answer) or last_box.startswith("".join(answer.split()) + "}"):
        return True
    return bool(verify(_expression(answer), _expression(final(completion)), timeout_seconds=SECONDS))
