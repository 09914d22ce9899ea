"""Is this answer right? Maths goes through math-verify, with a bound on time."""

import gc
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from data_tools.reading.answers import final, reply
from data_tools.rewards import notation, results
from data_tools.rewards.results import Result

SECONDS = 1  # for each parse and comparison; math-verify can keep time on the main thread only
_SHORT_PHRASE = re.compile(r"\w+(?:,? \w+){1,4}")


class _Value(NamedTuple):
    text: str
    unit: str
    parsed: list[Any]  # from math-verify: an expression if it found one, then the text that it came from


@contextmanager
def _without_collections() -> Iterator[None]:
    """In a large process, one full garbage collection can use up the time, and a right answer would count as wrong."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@lru_cache(maxsize=4096)
def _value(result: Result) -> _Value:
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the whole text at each timeout
    if result.is_prose:
        found = parse(result.label + notation.written_out(result.text), parsing_timeout=SECONDS)
        return _value(Result(str(found[-1]) if found else ""))
    text, unit = notation.split(result.text)
    text = notation.written_out(text).replace("°", "^\\circ")
    keep_letters = replace(LatexExtractionConfig().normalization_config, units=False)  # or 12 + 10t would be 22
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_letters)
    return _Value(text, unit, parse(f"\\boxed{{{text}}}", [config], parsing_timeout=SECONDS) if text else [])


def _decimal_places(answer: str, given: str) -> int:
    """How many must agree: six, or as many as both wrote. Past twelve, a float holds noise."""
    written = [max(map(len, re.findall(r"\.(\d+)", text)), default=0) for text in (answer, given)]
    return max(6, min(*written, 12))


def _tiny_and_apart(answer: Any, given: Any) -> bool:
    """math-verify takes any two numbers that are close enough to zero for equal, such as 2^-99 and 2^-100."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    @timeout(SECONDS)
    def compare() -> bool:
        one, other = answer.evalf(), given.evalf()
        larger = max(abs(one), abs(other))
        return bool(larger < 1e-4 and abs(one - other) > larger / 1000)

    are_numbers = all(getattr(value, "is_number", False) for value in (answer, given))
    try:
        return are_numbers and compare()
    except (TimeoutException, TypeError, OverflowError):  # too large to work out, so not tiny
        return False


def _same_value(answer: _Value, given: _Value) -> bool:
    from math_verify import verify

    if not answer.text or not given.text or notation.differ(answer.unit, given.unit):
        return False
    verdict = notation.verdict(answer.text, given.text)
    if verdict is not None:
        return verdict
    places = _decimal_places(answer.text, given.text)
    if not verify(answer.parsed, given.parsed, float_rounding=places, timeout_seconds=SECONDS):
        return False
    return not _tiny_and_apart(answer.parsed[0], given.parsed[0])


def _same(answer: Result, given: Result) -> bool:
    texts = [notation.plain(result.text).casefold() for result in (answer, given)]
    if texts[0] and texts[0] == texts[1]:
        return True
    if answer.is_prose and _SHORT_PHRASE.fullmatch(answer.text) and _SHORT_PHRASE.fullmatch(texts[1]):
        # Of "March 5, 2024" or "2 hours 30 minutes", math-verify would see one number.
        return texts[0].replace(",", "") == texts[1].replace(",", "")
    return _same_value(_value(answer), _value(given))


@_without_collections()
def is_parsable(completion: str) -> bool:
    return any(_value(result).parsed for result in results.stated(reply(completion)))


def is_exact(completion: str, answer: str) -> bool:
    given = final(completion).split()
    in_italics = f"*{answer}*"
    return given in (answer.split(), in_italics.split())


@_without_collections()
def is_right(completion: str, answer: str) -> bool:
    if is_exact(completion, answer):
        return True
    expected = results.readings(results.expected(answer))
    found = [reading for result in results.stated(reply(completion)) for reading in results.readings(result)]
    return any(_same(one, other) for one in expected for other in found)
