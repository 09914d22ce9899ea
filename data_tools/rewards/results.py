"""The one final answer that a reply states: in its last box or after its last label, or else in its last sentence."""

import re
from typing import NamedTuple

from data_tools.reading.answers import DISPLAY, TAIL
from data_tools.rewards import notation

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_LABEL = re.compile(
    r"""
      \b(?: answer (?:[ ]to[ ][^.\n]{1,60}?)? | (?:correct|right|best)[ ](?:option|choice) ) (?: [ ]is\b[ ]*:? | [ ]*: )
    | ^[ \t>\#-]* (?:final[ ])? answer [ ]*$    # a heading, with the answer below
    | \#\#\#\# (?=[^\#\n]+\Z)                   # higher up, this is Markdown
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_SENTENCE_END = re.compile(r"\.(?=\s|\Z)|[!?](?= [A-Z])|\n")
_REASON = re.compile(r"(?<=\S)(?:,? \(?(?:because|since|as|which)|(?:,| and| \() ?not|, from)\b")
_DOUBT = r"\b(?:not|cannot|never|n?either|maybe|perhaps|possibly|might|could be)\b|n't"
_HEDGE = re.compile(_DOUBT + r"|\?|\bthan \W?\d[^=]*$", re.IGNORECASE)
_HEDGED_BOX = re.compile(rf"(?:{_DOUBT})(?: be)?\W*\Z", re.IGNORECASE)
_RETRACTION = re.compile(
    r"(?:\A|[.!?\n])\W*(?:or|maybe|perhaps|alternatively|actually|wait|no(?=[,.!]))\b"
    r"|\b(?:could|might|may) (?:also )?be\b",
    re.IGNORECASE,
)
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\b(?:and|or|pi|ln|log|sin|cos|tan)\b")
_WORD = re.compile(r"(?<!\w)[^\W\d_]{2,}(?::|,? (?![-+=^*/<>]))")  # one that is no operand
_TERM = r"[^\s\d\\]{0,3}[\d\\]\S*"
_VALUE = re.compile(
    rf"\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|(?<!\S){_TERM}(?: ?[-+*/=x\u00d7] ?{_TERM})*(?: (?:thousand|[mb]illion|trillion))?"
)
_LETTER = re.compile(r"(?<![\w'])(?:[B-HJ]|A(?! [a-z]))(?![\w'])")
_OPTION = re.compile(r"\(?([A-J]) ?[).:] ?+(?!and |[A-J]\b)(?!.*(?:\bor\b|\b[A-J]\)))([^-+=^,;/&].*)")  # (B) 12


class Statement(NamedTuple):
    text: str  # as it is written
    value: str = ""  # the number, expression or option in it, if it has just one


def _box(text: str, start: int) -> tuple[str, int]:
    """The content of the box that opens before `start`, and where it ends. One that never closes is empty."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + TAIL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip(), brace.end()
    return "", len(text)


def _last_boxes(text: str) -> tuple[Statement, int] | None:
    """Those of one sentence are one answer, a list. Also gives where they end."""
    contents: list[str] = []
    end = 0
    for opener in _BOX.finditer(text):
        gap = text[end : opener.start()]
        if opener.start() >= end:
            if re.search(r"[.!?]\s", gap) or ("\n" in gap and _WORD.search(_COMMAND.sub("", gap))):
                contents = []
            content, end = _box(text, opener.end())
            contents.append("" if _HEDGED_BOX.search(gap[-40:]) else content)
    together = ", ".join(dict.fromkeys(contents)) * all(contents)
    return (Statement(together, together), end) if contents else None


def _is_maths(text: str) -> bool:
    """Whether the text is one answer as a whole, as 2xy + 1 and 5 km are, and not words around one."""
    value = notation.split(text)[0]
    return (
        bool(value)
        and not _WORD.search(_COMMAND.sub("+", value))
        and not re.fullmatch(r"[^\W\d_]{3,}|[A-Z][a-z]", value)
    )


def _values(sentence: str) -> list[str]:
    """The numbers and expressions in a sentence, or else its option letters. One with a sum has the sum's result."""
    values = list(_VALUE.finditer(sentence))
    results = [value for value in values if "=" in sentence[max(0, value.start() - 2) : value.end()]]
    return [value[0].rstrip(",;!") for value in results[-1:] or values] or _LETTER.findall(sentence)


def _statement(text: str) -> Statement | None:
    """None if it hedges."""
    text = text.strip()
    is_bare = _is_maths(text) or _OPTION.fullmatch(notation.plain(text))
    values = [text] if is_bare else _values(text)
    if values and (_HEDGE.search(text) or (not is_bare and re.search(r"\bor\b", text, re.IGNORECASE))):
        return None
    return Statement(text, values[0] if len(set(values)) == 1 else "")


def _after_label(text: str) -> tuple[Statement | None, str]:
    """What a label states, and the rest of the reply."""
    text = text.strip()
    display = DISPLAY.match(text)
    end = display.end() if display else next((end.start() for end in _SENTENCE_END.finditer(text)), len(text))
    return _statement(_REASON.split(text[:end])[0]), text[end:]


def _last_sentence(text: str) -> Statement | None:
    text = text.rstrip(". \n")
    displays = [found[0] for found in DISPLAY.finditer(text) if found.end() == len(text)]
    return _statement(displays[0] if displays else re.split(r", so\b", _SENTENCE_END.split(text)[-1])[-1])


def stated(reply: str) -> Statement | None:
    """None if the reply hedges, or takes its answer back."""
    statement, end = _last_boxes(reply) or (None, 0)
    rest = reply[end:][-TAIL:]
    if labels := list(_LABEL.finditer(rest)):
        labelled, below = _after_label(rest[labels[-1].end() :])
        if labelled is None:
            return None
        is_sentence = labelled.value != labelled.text and (below[:1] == "." or labelled.text.endswith(":"))
        heads_working = (is_sentence and re.search(r"\n.*\d", below)) or ("=" in labelled.text and "=" in below)
        if not heads_working and (labelled.value or not statement):
            statement, rest = labelled, below
    if statement is None:
        return _last_sentence(rest)
    return None if _RETRACTION.search(rest) else statement


def expected(answer: str) -> str:
    """A row's answer. Of a worked solution only what its boxes hold, or what follows its label, is taken."""
    boxes = [_box(answer + "}", opener.end())[0] for opener in _BOX.finditer(answer)]
    return ", ".join(dict.fromkeys(boxes)) or _LABEL.split(answer)[-1].strip()


def readings(value: str) -> list[str]:
    """An option such as "(B) 12" stands for its letter and for its value, and 3 + 4 = 7 for its result."""
    option = _OPTION.fullmatch(notation.plain(value))
    if option:
        return list(option.groups())
    before, _, after = value.rpartition("=")
    return [value if re.search(r"[a-zA-Z<>!]", before) else after]
