"""Is this answer right? Maths goes through math-verify, with a bound on time."""

import logging
import re
from functools import lru_cache
from typing import Any

SECONDS = 1  # for each parse and comparison; math-verify can keep time on the main thread only
TAIL = 2000  # characters; an answer is at the end, and parsing more would only use up the time

logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the whole text at each timeout


def final(text: str) -> str:
    """The part that holds the answer: after any reasoning, inside <answer>, or after GSM8K's ####."""
    text = text.rpartition("</think>")[2]
    if "<answer>" in text:
        return text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    marked = re.findall(r"####\s*(\S{1,40})[ \t]*(?:\n|$)", text[-TAIL:])
    return marked[-1] if marked else text.strip()


def reference(row: Any) -> str | None:
    """The right answer that a row states, if any."""
    if not isinstance(row, dict):
        return None
    nested = row.get("reward_model")
    candidates = [nested.get("ground_truth") if isinstance(nested, dict) else None]
    candidates += [
        row.get(name) for name in ("ground_truth", "answer", "final_answer", "solution", "completion", "output")
    ]
    for value in candidates:
        value = value[0] if isinstance(value, list) and len(value) == 1 else value
        if isinstance(value, str | int | float) and str(value).strip():
            return final(str(value))
    return None


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    return list(parse(text, parsing_timeout=SECONDS))


def _expression(text: str) -> list[Any]:
    """A bare answer such as \\frac{1}{2} is maths as a whole; in prose, math-verify finds the last result."""
    prose = re.search(r"\\boxed|\$.*\$|\\[(\[]|(?<![\\{a-zA-Z])[a-zA-Z]{2,}", text, re.DOTALL) or len(text) > 200
    return _parsed(text[-TAIL:] if prose else "$" + text.replace("$", "").rstrip(".") + "$") if text else []


def is_parsable(completion: str) -> bool:
    return bool(_expression(final(completion)))


def is_exact(completion: str, answer: str) -> bool:
    return final(completion).split() == answer.split()


def is_right(completion: str, answer: str) -> bool:
    from math_verify import verify

    if is_exact(completion, answer):
        return True
    return bool(verify(_expression(answer), _expression(final(completion)), timeout_seconds=SECONDS))
