"""Notation that math-verify would take for arithmetic: words, codes, dates, times, bases and e-notation."""

import re
from decimal import Decimal

from data_tools.rewards import units

LONGEST = 200  # characters of bare maths
_FONT = re.compile(r"\\(?:text\w*|math(?:rm|it|bf|sf)|mbox)\s*\{([^{}]*)\}")
_LAYOUT = re.compile(r"(?<!\\)\\[()\[\]!]|\\?\$|\\(?:left|right|displaystyle)(?![a-z])")
_SPACE = re.compile(r"(?<!\\)\\[ ,;:]|\\q?quad|~")
_WORD = re.compile(r"(?<![\\\w])(?!(?:and|or|pi|ln|sin|cos|tan|log)\b|[xyz]+\b|\w\w [-+=^])[^\W\d_]{2,}(?:[:,]? |:|\))")
_LETTERS = re.compile(r"[^\W\d_]+(?:['-]?[^\W\d_]| [^\W\d_])*")
_PRODUCT = re.compile(r"[a-df-hj-np-z]{2}|[w-z]+")  # xy is yx, but e, i and o name no variables: "no" is not "on"
_CODE = re.compile(r"[A-Z\d]*(?:[A-Z]\d|\d[A-Z])[A-Z\d]*")
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?|\d\d?([-/])\d\d?\1\d{4}|\d+(?:\.\d+){2,}")  # or a version
_RANGE = re.compile(r"\d+(?:-\d+)+")
_E_NOTATION = r"(?<![\w.^])(\d+\.?\d*|\.\d+)[eE]([-+]?\d{1,3})(?![\w^]|\.\d)"
_TIMES_TEN = r"(?:^|(?<=[(\[,=])|(?<=[,=] ))(-?\d+\.?\d*)\s*(?:\\times|\\cdot|[x*\u00d7])\s*10\^\{?([-+]?\d{1,3})\}?"
_SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALED = re.compile(rf"(?<![\d.,])(\d+\.?\d*)\s*(?:\\text\{{\s*)?({'|'.join(_SCALES)})\b(?:\s*\}})?(?![^{{]*\}})")
_UNDELIMITED = re.compile(
    r"""
    \$\$.+?\$\$ | \$[^$\n]+\$ | \\\(.+?\\\) | \\\[.+?\\\]
    | (?<![^\s=]) ( -?\d[\d.]* (?:\\(?:sqrt|pi|d?frac)|:\d|_[{\d]|[eE][-+]?\d) \S*? ) (?=[.,;]?(?:\s|\Z))
    """,
    re.VERBOSE | re.DOTALL,
)


def plain(text: str) -> str:
    """A bare answer without delimiters, emphasis, spacing and the full stop."""
    text = _SPACE.sub(" ", _LAYOUT.sub("", text)).replace("{,}", ",")
    text = re.sub(r"(?<!\S)(\*{1,3})([^*]+)\1(?![\w(])", r"\2", text)
    text = " ".join(text.split()).rstrip(". ")
    text = _SCALED.sub(lambda found: _decimal(found[1], _SCALES[found[2]]), text)
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+(?:\.\d+)?", text):
        return text.replace(" ", "")
    return text


def unstyled(text: str) -> str:
    return _FONT.sub(r"\1", text).strip()


def is_phrase(text: str) -> bool:
    """Several words, and no maths."""
    text = plain(text)
    return bool(_LETTERS.fullmatch(text)) and " " in text


def is_bare(text: str) -> bool:
    """Whether the text is one answer as a whole, as 2xy + 1, 5 km and New York are, and not prose around one."""
    if not 0 < len(text) <= LONGEST:
        return False
    if is_phrase(text):
        return True
    outside = re.sub(r"\$\$.+?\$\$|\\\[.+?\\\]|\\begin.+\\end", "", text, flags=re.DOTALL)
    if "\n" in outside.strip(". \n") or re.search(r"\. +\S|[$)] +\((?!.*,)", outside):
        return False
    value, _ = units.split(plain(text))
    return not _WORD.search(re.sub(r"\\\w+\s*\{[^{}]*\}", "", value))


def delimited(prose: str) -> str:
    """Puts 2\\sqrt{5}, 4:20 and 3e8 in maths delimiters. Without them, math-verify reads only the first digits."""
    return _UNDELIMITED.sub(lambda found: rf"\({found[1]}\)" if found[1] else found[0], prose)


def _decimal(mantissa: str, exponent: int | str) -> str:
    return format(Decimal(f"{mantissa}e{exponent}"), "f")


def has_euler(text: str) -> bool:
    """Whether an e in the text is surely the constant."""
    return bool(re.search(r"(?<![a-zA-Z\\])e(?![a-zA-Z])", re.sub(_E_NOTATION, "", text)))


def written_out(text: str) -> str:
    """3.2e8 and 3.2 \\times 10^8 as 320000000."""
    for pattern in (_E_NOTATION, _TIMES_TEN + r"(?=\s*(?:[,)\]]|$))"):
        text = re.sub(pattern, lambda found: _decimal(found[1], found[2]), text)
    return text


def _word(text: str) -> str | None:
    text = unstyled(text).strip("()\"'")
    return text if _LETTERS.fullmatch(text) else None


def same_text(answer: str, given: str) -> bool | None:
    """The verdict on words, codes and dates, whose order matters. None for anything else."""
    one, other = _word(answer), _word(given)
    if one and other and not (_PRODUCT.fullmatch(one) and _PRODUCT.fullmatch(other)):
        return one.replace(" ", "").casefold() == other.replace(" ", "").casefold()
    answer, given = unstyled(answer), unstyled(given)
    if _CODE.fullmatch(answer) and _CODE.fullmatch(given):
        return answer == given
    if _DATE.fullmatch(answer) or _DATE.fullmatch(given) or _RANGE.fullmatch(answer):
        return re.findall(r"0*(\d+)", answer) == re.findall(r"0*(\d+)", given)
    return None


def terms(text: str) -> list[str]:
    """The terms of a time, a ratio or a simple fraction."""
    fraction = re.fullmatch(r"(\d+)/(\d+)|\\[dt]?frac\s*\{(\d+)\}\s*\{(\d+)\}", text)
    return [term for term in fraction.groups() if term] if fraction else text.split(":")


def goes_by_terms(answer: str, given: str) -> bool:
    """1:2 is a half, but 4:20 is not 2:10, and neither is 0.2."""
    is_time = any(re.fullmatch(r"\d\d?:[0-5]\d", text) for text in (answer, given))
    return is_time or (":" in answer and ":" in given)


def _bases(text: str) -> list[str]:
    return re.findall(r"(?:\d[A-F]*|^[A-F]{2,})[)}]?_\{?\(?(\w+)", unstyled(text).replace(" ", ""))


def _brackets(text: str) -> str:
    """Those around one pair, interval, tuple or set."""
    found = re.fullmatch(r"(\(|\[|\\\{)([^\[\]]+,[^\[\]]+)(\)|\]|\\\})", text)
    if not found or re.match(r"[^(]*\)", found[2]):
        return ""
    is_list = found[1] == "[" and found[2].count(",") > 1
    return "()" if is_list else found[1] + found[3]


def forms_differ(answer: str, given: str) -> bool:
    """Whether both name a base, or both have brackets, and not the same ones."""
    return any(form(answer) and form(given) and form(answer) != form(given) for form in (_bases, _brackets))


def is_tuple(text: str) -> bool:
    return _brackets(text) == "()"


def decimal_places(answer: str, given: str) -> int:
    """How many must agree: six, or all that both wrote, and enough for three digits of the smallest number."""
    decimals = [re.findall(r"\.(\d+)", text) for text in (answer, given)]
    both_wrote = min(max(map(len, found), default=0) for found in decimals)
    zeros = max(map(len, re.findall(r"(?<![1-9])0?\.(0+)[1-9]", f"{answer} {given}")), default=0)
    return max(6, min(both_wrote, zeros + 12), zeros + 3)  # past twelve digits, a float holds noise
