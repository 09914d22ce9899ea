"""Is this answer right? Maths goes through math-verify, with a bound on time."""

import logging
import re
from functools import lru_cache
from typing import Any

from data_tools.reading.answers import TAIL, final

SECONDS = 1  # for each parse and comparison; math-verify can keep time on the main thread only


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the whole text at each timeout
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
