"""Notation that math-verify would misread: words, codes, dates, times, bases and e-notation."""

import re
from decimal import Decimal

_DELIMITER = re.compile(r"(?<!\\)\\[()\[\]!]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])|[€£]")
_SPACE = re.compile(r"(?<!\\)\\[ ,;:]|\\q?quad|~")
_FONT = re.compile(r"\\(?:text\w*|math(?:rm|it|bf|sf)|mbox)\s*\{([^{}]*)\}")
_DEGREE = re.compile(r"\^\s*(?:\\circ|\{\\circ\})")

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_MANTISSA = r"(?<![\w.^])(?<!\d,)(\d+\.?\d*|\.\d+)"
_E_NOTATION = re.compile(_MANTISSA + r"[eE]([-+]?\d{1,3})(?![\w^]|\.\d)")
_TIMES_TEN = re.compile(r"^(-?\d+\.?\d*) ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?([-+]?\d{1,3})\}?$")
_SCALED = re.compile(_MANTISSA + rf" ?({'|'.join(_SCALES)})\b")

_WORDS = re.compile(r"[^\W\d_]+(?:[' -][^\W\d_]+)*")
_PRODUCT = re.compile(r"[a-df-hj-np-z]{2}|[w-z]+")  # xy is yx, but e, i and o name no variables: "no" is not "on"
_CODE = re.compile(r"(?=.*[A-Z])[A-Z\d]+")  # 1A2B
_SEQUENCE = re.compile(
    r"""
      \d\d?:[0-5]\d | \d+(?::\d+){2,}      # a time, or a ratio of three
    | \d+(?:-\d+)+  | \d\d?/\d\d?/\d{4}    # a date, a score or a range
    | \d+(?:\.\d+){2,}                     # a version
    """,
    re.VERBOSE,
)
_BASE = re.compile(r"[\dA-F][)}]?_\{?\(?(\d+)")


def plain(text: str) -> str:
    """A bare answer without delimiters, fonts, spacing and the full stop."""
    text = _DELIMITER.sub("", text)
    text = _SPACE.sub(" ", text)
    text = _FONT.sub(r" \1", text)
    text = _DEGREE.sub("°", text).replace(" OR ", " or ")
    text = " ".join(text.replace("{,}", ",").split()).rstrip(". ")
    is_grouped = re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text)  # 1 000 000
    return text.replace(" ", "") if is_grouped else text


def _in_digits(found: re.Match[str]) -> str:
    exponent = _SCALES.get(found[2], found[2])
    return format(Decimal(f"{found[1]}e{exponent}"), "f")


def written_out(text: str) -> str:
    """3.2e8, 3.2 \\times 10^8 and 320 million as 320000000."""
    for pattern in (_E_NOTATION, _TIMES_TEN, _SCALED):
        text = pattern.sub(_in_digits, text)
    return text


def is_words(text: str) -> bool:
    """Letters only, and not a product or a difference of variables."""
    return bool(_WORDS.fullmatch(text)) and not _PRODUCT.fullmatch(text)


def _numbers(text: str) -> list[str]:
    return re.findall(r"0*(\d+)", text)


def verdict(answer: str, given: str) -> bool | None:
    """Whether two plain answers are equal, where that is not a matter of arithmetic. Otherwise None."""
    words = [text.strip("()\"' ") for text in (answer, given)]
    if all(map(_WORDS.fullmatch, words)) and any(map(is_words, words)):
        return words[0].replace(" ", "").casefold() == words[1].replace(" ", "").casefold()
    if _CODE.fullmatch(answer) and _CODE.fullmatch(given):
        return answer == given
    if _SEQUENCE.fullmatch(answer) or _SEQUENCE.fullmatch(given):
        return _numbers(answer) == _numbers(given)
    bases = [set(_BASE.findall(text)) for text in (answer, given)]
    if all(bases) and bases[0] != bases[1]:
        return False
    return None
