"""Is this answer right? Maths goes through math-verify, with a bound on time."""

import logging
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from data_tools.reading.answers import final, reply
from data_tools.rewards import notation, results, units

SECONDS = 1  # for each parse and comparison; math-verify can keep time on the main thread only
MOST_TERMS = 6  # of a ratio; each is a comparison
_OPTION = re.compile(r"\(?([A-J])[).:]\s+([^-+=^].*)")


class _Value(NamedTuple):
    text: str
    unit: str
    parsed: list[Any] | None = None  # set where it was found in prose


@lru_cache(maxsize=4096)
def _parsed(text: str, is_prose: bool = False) -> list[Any]:
    """What math-verify reads in the text: an expression if it can, and then the string that it came from."""
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # it would print the whole text at each timeout
    if is_prose:
        return list(parse(notation.delimited(text), parsing_timeout=SECONDS))
    keep_units = replace(LatexExtractionConfig().normalization_config, units=False)  # or 12 + 10t would be 22
    config = LatexExtractionConfig(boxed_match_priority=0, normalization_config=keep_units)
    return list(parse(f"\\boxed{{{text}}}", [config], parsing_timeout=SECONDS))


def _bare(text: str) -> _Value:
    value, unit = units.split(notation.plain(text))
    signs = re.findall(r"\\\$|^\$(?=[^$]*$)|[£€%]", text)
    return _Value(value.strip(), " ".join([unit, *signs]))


def _in_prose(text: str) -> _Value:
    parsed = _parsed(text, is_prose=True)
    found = parsed[-1] if parsed and isinstance(parsed[-1], str) else ""
    following = text.rpartition(found)[2] if found and found in text else ""
    _, unit = units.split("0" + following.lstrip("$*").rstrip(". "))
    return _Value(notation.plain(found), unit if len(unit.split()) == 1 else "", parsed)


def _values(result: results.Result) -> list[_Value]:
    """The readings of a result. Most have one."""
    if result.is_prose:
        return [_in_prose(result.text)]
    if option := _OPTION.fullmatch(notation.unstyled(notation.plain(result.text))):
        return [_bare(option[1]), _bare(option[2])]
    value = _bare(result.text)
    has_one_number = len(re.findall(r"\d[\d.,]*", value.text)) == 1
    if has_one_number and not value.text.isascii() and not re.search(r"[\\√π^²³]", value.text):
        return [_bare(re.sub(r"[€£¥₹≈✅✓✔]", "", value.text))._replace(unit=value.unit)]
    return [value]


def _far_apart(expected: Any, found: Any) -> bool:
    """math-verify takes any two numbers that are close enough to zero for equal, such as 2^-99 and 2^-100."""
    from math_verify.errors import TimeoutException
    from math_verify.utils import timeout

    @timeout(SECONDS)
    def compare() -> bool:
        one, other = abs(expected.evalf()), abs(found.evalf())
        return bool(max(one, other) < 1e-6 and abs(one - other) > max(one, other) / 100)

    if not all(getattr(value, "is_number", False) for value in (expected, found)):
        return False
    try:
        return compare()
    except (TimeoutException, TypeError, ValueError, OverflowError):
        return False


def _verified(answer: _Value, given: _Value) -> bool:
    from math_verify import verify

    texts = [answer.text, given.text]
    if not any(map(notation.has_euler, texts)):
        texts = [notation.written_out(text) for text in texts]
    expected, found = (
        value.parsed if value.parsed is not None and text == value.text else _parsed(text)
        for value, text in zip((answer, given), texts)
    )
    if notation.is_tuple(given.text) and "," in answer.text and not re.search(r"[<>=]|\\[lg]e", answer.text):
        expected, found = found, expected  # math-verify minds the order only if the first of the two has one
    if not verify(expected, found, float_rounding=notation.decimal_places(*texts), timeout_seconds=SECONDS):
        return False
    return not _far_apart(expected[0], found[0])


def _same(answer: _Value, given: _Value) -> bool:
    if not answer.text or not given.text or units.differ(answer.unit, given.unit):
        return False
    if answer.text == given.text and answer.parsed is None and given.parsed is None:
        return True
    if re.fullmatch(r"-?\d+,\d\d?", given.text) and given.text.replace(",", ".") == answer.text:
        return True
    if notation.forms_differ(answer.text, given.text):
        return False
    if notation.goes_by_terms(answer.text, given.text):
        expected, found = notation.terms(answer.text), notation.terms(given.text)
        if not len(expected) == len(found) <= MOST_TERMS:
            return False
        return all(_verified(_bare(one), _bare(other)) for one, other in zip(expected, found))
    verdict = notation.same_text(*map(notation.written_out, (answer.text, given.text)))
    return _verified(answer, given) if verdict is None else verdict


def _phrases_differ(answer: results.Result, given: results.Result) -> bool:
    """Of "March 5, 2024" or "2 hours 30 minutes", math-verify sees one number. Two such phrases must agree in all."""
    texts = [result.text.removeprefix("Answer: ") for result in (answer, given)]
    if not answer.is_prose or any(len(text.split()) > 5 or re.search(r"[-+*=]", text) for text in texts):
        return False
    expected, found = (sorted(re.findall(r"\d+", text)) for text in texts)
    return units.differ(*texts) or (len(found) > 1 and len(expected) > 1 and expected != found)


def is_parsable(completion: str) -> bool:
    result = results.stated(reply(completion))
    if result.is_prose:
        return bool(_parsed(result.text, is_prose=True))
    is_talk = notation.is_phrase(result.text) and result.text == reply(completion)
    return bool(notation.plain(result.text)) and not is_talk


def is_exact(completion: str, answer: str) -> bool:
    given = final(completion).split()
    in_italics = f"*{answer}*"
    return answer.split() in (given, reply(completion).split()) or given == in_italics.split()


def is_right(completion: str, answer: str) -> bool:
    if is_exact(completion, answer):
        return True
    expected = results.stated(answer.strip(), several=True)
    is_list = not expected.is_prose and bool(re.search(r",(?!\d{3}\b|\\!|\})|\b(?:and|or)\b|\\pm", expected.text))
    found = results.stated(reply(completion), several=is_list)
    if found.text.split() == answer.split():
        return True
    if _phrases_differ(expected, found):
        return False
    return any(_same(one, other) for one in _values(expected) for other in _values(found))
