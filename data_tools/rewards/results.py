"""Which result a reply states: on its closing line, in its last box, or somewhere in its prose."""

import re
from typing import NamedTuple

from data_tools.reading.answers import TAIL, closing_line
from data_tools.rewards import notation

MOST_BOXES = 10
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{(?!\s*\})")
_BRACE = re.compile(r"\\.|[{}]")
_JOINED = re.compile(r"(?:\W|\\text|\\q?quad)*(?:,|\band\b|\bor\b)(?:\W|\\text|\\q?quad)*")
_CORRECTION = re.compile(r"\b(?:no|not|but|wait|oops|sorry|actually|wrong|mistake|instead|rather|mean|so)\b", re.I)
_ANSWER_IS = re.compile(r".*answer is:?\s+(.+?)(?:\.?\s+I hope it is correct\.?)?", re.IGNORECASE | re.DOTALL)


class Result(NamedTuple):
    text: str
    is_prose: bool = False  # it still has to be searched for a value


class _Box(NamedTuple):
    content: str
    start: int
    end: int


def _box(text: str, opener: re.Match[str]) -> _Box:
    depth = 1
    for brace in _BRACE.finditer(text, opener.end(), opener.end() + TAIL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return _Box(text[opener.end() : brace.start()], opener.start(), brace.end())
    rest = text[opener.end() : opener.end() + TAIL]
    return _Box(rest.rpartition("}")[0], opener.start(), len(text))  # a box that was cut off holds nothing


def _boxed(text: str, several: bool) -> str | None:
    """The last box, with those before it that are part of the same answer, as in "[1] or [2]"."""
    boxes = [_box(text, opener) for opener in list(_BOX.finditer(text))[-MOST_BOXES:]]
    if not boxes:
        return None
    run = [boxes.pop()]
    for box in reversed(boxes):
        between = text[box.end : run[0].start]
        if box.end > run[0].start or len(between) > 70:
            break
        continues = several and "," not in run[0].content and not _CORRECTION.search(between)
        if not continues and not _JOINED.fullmatch(between):
            break
        run.insert(0, box)
    return ", ".join(dict.fromkeys(box.content.strip() for box in run))


def stated(reply: str, several: bool = False) -> Result:
    """With `several`, the answer is a list, whose items may each have a box."""
    line = closing_line(reply)
    box = _boxed(line or "", several)
    if box is not None:
        return Result(box)
    if line and notation.is_bare(line) and not notation.is_phrase(line):
        return Result(line)
    box = _boxed(reply, several)
    if line:
        only_comments = box is not None and (box in line or not re.search(r"\d", line))
        if not only_comments:
            return Result(line) if notation.is_bare(line) else Result(f"Answer: {line}", is_prose=True)
    sentence = _ANSWER_IS.fullmatch(reply[-TAIL:])
    if sentence and notation.is_bare(sentence[1]) and not _BOX.search(sentence[1]):
        overrules = "final answer is" in reply[-TAIL:][: sentence.start(1)][-20:].lower()
        if box is None or (overrules and not notation.is_phrase(sentence[1])):
            return Result(sentence[1])
    if box is not None:
        return Result(box)
    return Result(reply) if notation.is_bare(reply) else Result(reply[-TAIL:], is_prose=True)
