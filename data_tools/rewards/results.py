"""Which result a reply states: on its closing line, in its last box, or somewhere in its prose."""

import re
from typing import NamedTuple

from data_tools.reading.answers import TAIL, closing_line
from data_tools.rewards import notation

LONGEST = 200  # characters of maths without a box
MOST_BOXES = 10
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_BRACE = re.compile(r"\\.|[{}]")
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\b(?:and|or|pi|ln|log|sin|cos|tan)\b")
_PROSE = re.compile(r"(?<!\w)[^\W\d_]{2,}(?::|,? (?![-+=^*/<>]))|\. ")  # a word that is no operand, or a full stop
_ANSWER_IS = re.compile(r".*answer is:?\s+([^\n]+)", re.IGNORECASE | re.DOTALL)
_ENDS_IN_NOTATION = re.compile(r".*[a-z] (-?[\d.]*(?:\\[a-z]|\d[:_])[^\s$]+)", re.DOTALL)  # "it is 2\sqrt{5}"
_REMARK = re.compile(r"[A-Za-z][a-z]{2,}(?: [a-z]+)*[.!]?")  # "the answer is correct" may not be the answer
_OPTION = re.compile(r"\(?([A-J]) ?[).:] ?([^-+=^].*)")  # (B) 12


class Result(NamedTuple):
    text: str
    is_prose: bool = False  # it still has to be searched for a value
    label: str = ""  # after one, math-verify takes the first value in prose, not the last


def _content(text: str) -> str:
    """What stands before the brace that closes a box. Some public answers lack one; then it is the last brace."""
    depth = 1
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[: brace.start()].strip()
    return text.rpartition("}")[0]


def _boxes(text: str) -> list[str]:
    starts = [opener.end() for opener in _BOX.finditer(text)]
    return [_content(text[start : start + TAIL]) for start in starts[-MOST_BOXES:]]


def _is_maths(text: str) -> bool:
    """Whether the text is one answer as a whole, as 2xy + 1 and 5 km are, and not prose around one."""
    if len(text) > LONGEST or _BOX.search(text):
        return False
    if "\n" in text and not text.startswith(("$$", "\\[", "\\begin")):
        return False
    value, _ = notation.split(text)
    return not _PROSE.search(_COMMAND.sub("+", value))


def _labelled(text: str) -> Result:
    return Result(text) if _is_maths(text) else Result(text, is_prose=True, label="Answer: ")


def _in_prose(text: str) -> Result:
    if _is_maths(text):
        return Result(text)
    found = _ENDS_IN_NOTATION.fullmatch(text)
    return Result(found[1]) if found else Result(text, is_prose=True)


def _together(boxes: list[str]) -> Result:
    return Result(", ".join(dict.fromkeys(boxes)))


def stated(reply: str) -> list[Result]:
    """What a reply may be taken to state, the likeliest first. Boxes count together too, since they may be a list."""
    tail, line = reply[-TAIL:], closing_line(reply)
    if boxes := _boxes(reply):
        others = [Result(boxes[-1]), _together(boxes)]
        line = line if line and _is_maths(line) else None
    else:
        others = [_in_prose(tail)]
        sentence = _ANSWER_IS.fullmatch(tail)
        line = line or (sentence[1] if sentence else None)
    if not line:
        return others
    return [_labelled(line), *others] if _REMARK.fullmatch(line) else [_labelled(line)]


def expected(answer: str) -> Result:
    """What a row's answer states. It may be a worked solution."""
    boxes = _boxes(answer)
    return _together(boxes) if boxes else stated(answer.strip())[0]


def readings(result: Result) -> list[Result]:
    """Most results have one. An option such as "(B) 12" stands for its letter and for its value."""
    text = notation.plain(result.text)
    if len(text) <= LONGEST and (option := _OPTION.fullmatch(text)):
        return [Result(option[1]), _labelled(option[2])]
    other = notation.other_reading(text)
    return [result, Result(other)] if other else [result]
