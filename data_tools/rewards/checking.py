"""Checking whether an answer is right. Maths goes through math-verify, with a time limit."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from data_tools.rewards import notation, results
from data_tools.sets.answers import TAIL, final, reply

SECONDS = 5  # for one completion; math-verify can keep time on the main thread only


class _Value(NamedTuple):
    text: str
    unit: str
    parsed: list[Any]  # from math-verify: an expression if it found one, then the text that it came from


@lru_cache(maxsize=4096)
def _value(written: str) -> _Value:
    """Parse an answer into its value and unit. A timeout passes through as a BaseException, so it is not cached."""
    from math_verify import LatexExtractionConfig, parse

    text, unit = notation.split(written)
    text = notation.written_out(text).replace("°", "^\\circ")
    keep_letters = replace(LatexExtractionConfig().normalization_config, units=False)  # or 12 + 10t would be 22
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_letters)
    with suppress(Exception):
        options = {"extraction_mode": "first_match", "parsing_timeout": None, "raise_on_error": True}
        return _Value(text, unit, parse(f"\\boxed{{{text}}}", [config], **options))
    return _Value(text, unit, [])


def _decimal_places(answer: str, given: str) -> int:
    """Return how many decimals must agree: six, or as many as both wrote, up to the twelve that a float keeps."""
    written = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (answer, given)]
    return max(6, min(*written, 12))


def _tiny_and_apart(answer: Any, given: Any) -> bool:
    """Return whether two numbers are tiny but different, such as 2^-99 and 2^-100, which math-verify calls equal."""
    with suppress(AttributeError, TypeError, OverflowError):  # no number, or too large to work out
        one, other = answer.evalf(), given.evalf()
        larger = max(abs(one), abs(other))
        return bool(larger < 1e-4 and abs(one - other) > larger / 1000)
    return False


def _same_value(answer: _Value, given: _Value) -> bool:
    from math_verify import verify

    if not answer.text or not given.text or notation.differ(answer.unit, given.unit):
        return False
    verdict = notation.verdict(answer.text, given.text)
    if verdict is not None:
        return verdict
    with suppress(Exception):  # sympy cannot compare everything
        places = _decimal_places(answer.text, given.text)
        is_equal = verify(answer.parsed, given.parsed, places, timeout_seconds=None, raise_on_error=True)
        return is_equal and not _tiny_and_apart(answer.parsed[0], given.parsed[0])
    return False


def _spelling(text: str) -> str:
    return re.sub(r" ?([-+=]) ?|,(?= )", r"\1", notation.plain(text)).casefold()


def is_exact(completion: str, answer: str) -> bool:
    """Return whether the final answer is the same text, apart from white space and italics."""
    given = final(completion)
    is_same = given.split() in (answer.split(), f"*{answer}*".split())
    return is_same and not (given and results.takes_back(given, reply(completion).rpartition(given)[2][:TAIL]))


def is_right(completion: str, answer: str) -> bool:
    """Return whether the final answer has the same value. This has no time limit; `grade` adds one."""
    statement, expected = results.stated(reply(completion)), results.expected(answer)
    is_spelled_alike = statement and statement.text and _spelling(statement.text) == _spelling(expected)
    if is_exact(completion, answer) or is_spelled_alike:
        return True
    given = results.readings(statement.value) if statement and statement.value else []
    return any(_same_value(_value(one), _value(other)) for one in results.readings(expected) for other in given)


def is_parsable(completion: str) -> bool:
    """Return whether the completion states one number, expression or option, or boxes one answer."""
    statement = results.stated(reply(completion))
    return bool(statement and re.search(r"\w", statement.value))


def grade(check: Callable[[str, Any], bool], completion: str, answers: Sequence[str]) -> bool | None:
    """Return whether the completion passes the check against any of the answers, or None if time runs out."""
    if check is not is_right:
        return any(check(completion, answer) for answer in answers)
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would warn that its own time limits are off
    with suppress(TimeoutException):
        return bool(timeout(SECONDS)(lambda: any(check(completion, answer) for answer in answers))())
    return None
