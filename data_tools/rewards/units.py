"""The unit after a value. An answer may leave it out, but may not give another."""

import re

# Each line holds the names of one thing. Words that are not here, such as "apples", are not compared.
_NAMES = """
    mm millimeter millimetre | cm centimeter centimetre | dm decimeter | m meter metre | km kilometer kilometre
    in inch inche | ft foot feet | yd yard | mi mile | acre | ha hectare
    mg milligram | g gm gram | kg kilogram | ton tonne | oz ounce | lb pound £
    ml milliliter millilitre | l liter litre | gal gallon | cup | pint | quart
    ms millisecond | s sec second | min minute | h hr hour | day | week | month | yr year | am | pm
    $ dollar usd | cent ¢ | € euro | % percent | ° circ deg degree | rad radian | c celsius | f fahrenheit | k kelvin
    j joule | kj kilojoule | w watt | kw kilowatt | hz hertz | khz | mhz | kb | mb | gb
    2 ² sq square squared | 3 ³ cu cubic cubed
    north | south | east | west | increase more gain profit | decrease less fewer loss | bc bce | ad ce
    january | february | march | april | may | june | july | august | september | october | november | december
"""
_GROUPS = [group.split() for group in re.split(r"[|\n]", _NAMES)]
_UNITS = {name: group[0] for group in _GROUPS for name in group}
_COMPOUND = {"mph": "mi h", "kph": "km h", "kmh": "km h", "kmph": "km h", "cc": "cm 3"}
_SHORT = "[mcdk]?m|[mk]?g|m?[lL]|m?s|hr?s?|in|ft|yd|mi|oz|lbs?|sq|cu|cc|min|sec|mph|[ap]\\.?m|[AP]\\.?M|st|nd|rd|th"
_SYMBOL = "[CFKJNVW]|k[JW]|[kM]?Hz|[KMG]B|BC|AD"
_FUNCTION = r"(?:sin|cos|tan|log|exp|sqrt|and)\b"
_REST = r"(?:[a-zA-Z\s/.()²³°-]|\^\{?-?[123]\}?)*"
_TEXT = r"\\(?:text\w*|mathrm|mbox)\s*\{(?!\s*[ei]\s*\})[^{}\d]*\}(?:\^\{?-?[123]\}?)?"
_AFTER_A_VALUE = re.compile(
    rf"""
    (?: (?<=[\d}})]) | (?<=\\pi) ) \s*
    (?: (?:\^\s*\{{?\\circ\}}?|°) (?:\s*(?:{_TEXT}|[CF]))?
      | (?:{_TEXT}[\s/]*)+
      | (?<=\s) \(? (?!{_FUNCTION}) (?:[a-zA-Z]{{3,}}|(?:{_SHORT}|{_SYMBOL})\b) {_REST}
    )\Z
    """,
    re.VERBOSE,
)
_ON_A_NUMBER = re.compile(rf"[-\d.,:]+((?:{_SHORT})\b{_REST})")  # 5m is a length, but 1 + 5m is algebra


def split(text: str) -> tuple[str, str]:
    """A value and its unit, which may be empty."""
    if unit := _AFTER_A_VALUE.search(text):
        return text[: unit.start()], unit[0]
    if attached := _ON_A_NUMBER.fullmatch(text):
        return text[: attached.start(1)], attached[1]
    return text, ""


def _known(text: str) -> list[str]:
    words = re.findall(r"[a-z]+|(?<=\^)[23]|(?<=\^\{)[23]|[$£€¢%°²³]", text.lower().replace(".", ""))
    words = [part for word in words for part in _COMPOUND.get(word, word).split()]
    units = [_UNITS.get(word) or _UNITS.get(word.removesuffix("s")) for word in words]
    return sorted({unit for unit in units if unit})


def differ(one: str, other: str) -> bool:
    """Whether two texts both name units, and not the same ones."""
    fewer, more = sorted([_known(one), _known(other)], key=len)
    if fewer in (["$"], ["°"]):  # dollars an hour, degrees Celsius
        return fewer[0] not in more
    return bool(fewer) and fewer != more
