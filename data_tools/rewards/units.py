"""The unit after a value. An answer may leave it out, but may not give another."""

import re

from data_tools.rewards import notation

# The names of one unit stand together; 2 and 3 are powers.
# Words that are not here, such as "apples", are not compared.
_NAMES = """
    mm millimeter millimetre | cm centimeter centimetre | m meter metre | km kilometer kilometre
    in inch inches | ft foot feet | yd yard | mi mile | mg milligram | g gram | kg kilogram | oz ounce | lb pound
    ml milliliter millilitre | l liter litre | gal gallon | dollar usd | cent | euro | rad radian | ° degree
    ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year | am | pm
    2 sq square squared | 3 cu cubic cubed | thousand | million | billion | trillion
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


def _words(text: str) -> list[str]:
    text = text.lower().replace(".", "").replace("²", "2").replace("³", "3").replace("mph", "mi/h")
    return re.findall(r"[a-z]+|[23°]", text)


def _unit(word: str) -> str | None:
    return _UNITS.get(word) or _UNITS.get(word.removesuffix("s"))


def split(written: str) -> tuple[str, str]:
    """A plain value and its unit, which may be empty. 5m is a length, but 1 + 5m and 5m^4 are algebra."""
    text = notation.plain(written)
    found = _VALUE_AND_WORDS.fullmatch(text)
    if not found:
        return text, ""
    value, words = found["value"], found["words"]
    first = _words(words)[0]
    stands_apart = words.startswith(" ")
    follows_a_number = re.fullmatch(r"-?[\d.,:]+", value)
    is_unit = _unit(first) and (stands_apart or follows_a_number or first == "°")
    is_noun = stands_apart and len(first) > 2 and first not in _FUNCTIONS
    is_text = notation.ends_in_text(written) and first not in ("e", "i")
    is_ordinal = words in ("st", "nd", "rd", "th")
    return (value, words) if is_unit or is_noun or is_text or is_ordinal else (text, "")


def differ(one: str, other: str) -> bool:
    """Whether both texts name units, and not the same ones."""
    first, second = ({_unit(word) for word in _words(text)} - {None} for text in (one, other))
    return bool(first and second) and first != second
