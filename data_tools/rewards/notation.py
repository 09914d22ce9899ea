"""Notation that math-verify would misread: units, words, codes, dates, times, bases and e-notation."""

import re
from decimal import Decimal

_DECORATION = re.compile(
    r"""
      (?<!\\)\\[()\[\]!] | \\(?:left|right|displaystyle)(?![a-z]) | \\boxed(?=[ ])
    | \\?\$ | [€£`✅✓]
    """,
    re.VERBOSE,
)
_SPACE = re.compile(r"(?<!\\)\\[ ,;:]|\\q?quad|~")
_FONT = re.compile(r"\\(?:text\w*|math(?:rm|it|bf|sf)|mbox)\s*\{([^{}]*)\}")
_DEGREE = re.compile(r"\^\s*(?:\\circ|\{\\circ\})")

_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"(-?\d[\d,]*\.?\d*) ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_E_NOTATION = re.compile(r"(?<![\w.^])(?<![\w})][-+])(\d+\.?\d*|\.\d+)[eE]([-+]?\d{1,3})(?![\w^]|\.\d)")
_TIMES_TEN = re.compile(r"^(-?\d+\.?\d*) ?(?:\\times|\\cdot|[x*\u00d7]) ?10\^\{?([-+]?\d{1,3})\}?$")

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

# The names of one unit stand together; 2 and 3 are powers.
# Words that are not here, such as "apples", are not compared.
_NAMES = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    in inch inches | ft foot feet | yd yard | mi mile | mg milligram | g gram | kg kilogram | oz ounce | lb pound
    ml milliliter millilitre | l liter litre | gal gallon | dollar usd | cent | euro | rad radian | ° degree
    ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year | am | pm
    2 sq square squared | 3 cu cubic cubed
"""
_GROUPS = [group.split() for group in re.split(r"[|\n]", _NAMES)]
_UNITS = {name: group[0] for group in _GROUPS for name in group}
_FUNCTIONS = {"sin", "cos", "tan", "cot", "sec", "csc", "log", "exp", "sqrt", "and"}
_VALUE_AND_WORDS = re.compile(
    r"""
    (?P<value> .*? (?:[\d})]|\\pi) )
    (?P<words> [ ]? [a-zA-Z°] (?:[a-zA-Z°²³/. ]|\^\{?-?[23]\}?)* )
    """,
    re.VERBOSE,
)


def plain(text: str) -> str:
    """Strip an answer of delimiters, fonts, spacing and the full stop."""
    text = _DECORATION.sub("", re.sub(r"(?<=\d)(?:,\\!|\{,\})\s*(?=\d{3})", ",", text))  # 48,\! 213
    text = _SPACE.sub(" ", text)
    text = _FONT.sub(r" \1", text)
    text = _DEGREE.sub("°", text).replace(" OR ", " or ")
    text = re.sub(r"√(\d+)", r"\\sqrt{\1}", text)
    text = " ".join(text.replace("{,}", ",").split()).rstrip(". ")
    is_grouped = re.fullmatch(r"-?\d{1,3}(?: \d{3})+", text)  # 1 000 000
    return text.replace(" ", "") if is_grouped else text


def ends_in_text(text: str) -> bool:
    """Return whether the answer ends in a text font, as 5 \\text{ N} does, where N is not a variable."""
    return bool(re.search(_FONT.pattern + r"\W*$", text))


def _in_digits(found: re.Match[str]) -> str:
    exponent = _SCALES.get(found[2].lower(), found[2])
    return format(Decimal(f"{found[1].replace(',', '')}e{exponent}"), "f")


def written_out(text: str) -> str:
    """Write out scientific notation: 3.2e8 and 3.2 \\times 10^8 become 320000000."""
    return _TIMES_TEN.sub(_in_digits, _E_NOTATION.sub(_in_digits, text))


def _numbers(text: str) -> list[str]:
    return re.findall(r"0*(\d+)", text)


def verdict(answer: str, given: str) -> bool | None:
    """Compare two plain answers that need no arithmetic, such as words, codes or dates. Return None for others."""
    words = [text.strip("()\"' ") for text in (answer, given)]
    if all(map(_WORDS.fullmatch, words)) and not all(map(_PRODUCT.fullmatch, words)):
        return words[0].replace(" ", "").casefold() == words[1].replace(" ", "").casefold()
    if _CODE.fullmatch(answer) and _CODE.fullmatch(given):
        return answer == given
    if _SEQUENCE.fullmatch(answer) or (":" in given and _SEQUENCE.fullmatch(given)):
        return _numbers(answer) == _numbers(given)
    bases = [set(_BASE.findall(text)) for text in (answer, given)]
    if all(bases) and bases[0] != bases[1]:
        return False
    return None


def _words(text: str) -> list[str]:
    text = text.lower().replace(".", "").replace("²", "2").replace("³", "3").replace("mph", "mi/h")
    return re.findall(r"[a-z]+|[23°]", text)


def _unit(word: str) -> str | None:
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))


def split(written: str) -> tuple[str, str]:
    """Split an answer into a plain value and its unit, if any. 5m is a length, but 1 + 5m and 5m^4 are algebra."""
    text = _SCALED.sub(_in_digits, plain(written))
    found = _VALUE_AND_WORDS.fullmatch(text)
    if not found:
        return text, ""
    value, words = found["value"], found["words"]
    first = _words(words)[0]
    stands_apart = words.startswith(" ")
    follows_a_number = re.fullmatch(r"-?[\d.,:]+", value)
    is_unit = _unit(first) and (stands_apart or follows_a_number or first == "°")
    is_noun = stands_apart and len(first) > 2 and first not in _FUNCTIONS
    is_text = ends_in_text(written) and first not in ("e", "i")
    is_ordinal = words in ("st", "nd", "rd", "th")
    return (value, words) if is_unit or is_noun or is_text or is_ordinal else (text, "")


def differ(one: str, other: str) -> bool:
    """Return whether both texts name units, and not the same ones."""
    first, second = ({_unit(word) for word in _words(text)} - {None} for text in (one, other))
    return bool(first and second) and first != second
