"""The one final answer that a reply states: in its last box or after its last label, or else in its last sentence."""

import re
from typing import NamedTuple

from data_tools.rewards import notation
from data_tools.sets.answers import DISPLAY, TAIL

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_LABEL = re.compile(
    r"""
      \b(?: answer (?:[ ]to[ ][^.\n]{1,60}?)? | (?:correct|right|best)[ ](?:option|choice) ) (?: [ ]is\b[ ]*:? | [ ]*: )
    | ^[ \t>\#-]* (?:final[ ])? answer [ ]*$    # a heading, with the answer below
    | \#\#\#\# (?= [^\#\n]+\Z | [ ]*\$?-?[\d,.]*\d[ ]*$ )    # any other is a Markdown heading
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_SENTENCE_END = re.compile(r"\.(?=\s|\Z)|[!?](?= [A-Z])|\n")
_REASON = re.compile(r"(?<=\S)(?:,? \(?(?:because|since|as|which)|(?:,| and| \() ?not|, from)\b")
_DOUBT = r"\b(?:maybe|perhaps|possibly|either|(?:could|might|may) (?:also )?be)\b"
_DENIAL = r"(?:\bnot|n't|\bcannot|\bnever|\bthan|\bnegative|\bminus|\bhalf of|\btwice)(?: be| equal(?: to)?)?[ $\\(\[]*"
_HEDGE = re.compile(
    rf"{_DOUBT}|\?|{_DENIAL}(?:[-\d\\][^=]*$|(?-i:[A-J])\b)"
    r"|\b(?:is|are) (?:wrong|incorrect)|\d (?:squared|cubed|factorial)$",
    re.IGNORECASE,
)
_BEFORE_A_HEDGE = re.compile(  # what leads up to a box or a label
    rf"(?:{_DOUBT}\W*|{_DENIAL}|\beither [^.]*|[^\s,] or\W*|(?:\A|[.!?\n])\s*or |(?:not|n't) think )(?:the )?\Z",
    re.IGNORECASE,
)
_WITHDRAWAL = re.compile(r"\A\W*(?:(?:that |this )?is (?:wrong|incorrect|not (?:right|correct))|no[,!])", re.IGNORECASE)
_ALTERNATIVE = re.compile(
    rf"\A\W*(?:or|alternatively|actually|wait|correction)\b|\A\W*, \W?\d|also correct"
    rf"|{_DOUBT}[^.]{{0,12}}(?:\d|\b(?-i:[A-J])\b)",
    re.IGNORECASE,
)
_COMMAND = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|\b(?:and|or|pi|ln|log|sin|cos|tan)\b")
_WORD = re.compile(r"(?<!\w)[^\W\d_]{2,}(?::|,? (?![-+=^*/<>]))|[\u3040-\u9fff]")  # one that is no operand
_SCALE = re.compile(r"\$? (?:thousand|[mb]illion|trillion)\b")
_TERM = r"[!-/:-\[^-~€£√]{0,3}[\d\\][!-~π°²³]*"
_VALUE = re.compile(
    rf"\$[^$\n]+\$(?!\d)|\\\(.+?\\\)|(?<![!-~]){_TERM}(?: ?[-+*/=x\u00d7] ?{_TERM})*(?:{_SCALE.pattern})?"
)
_LETTER = re.compile(r"(?<![\w'])(?:[B-HJ]|A(?! [a-z]))(?![\w'])")
_CHOICE = re.compile(
    r"(?:\A|\b(?:is|be|pick|choose|select|with) )(?:option |choice )?\(?((?-i:[A-HJ]))\)?\Z", re.IGNORECASE
)
_OPTION = re.compile(r"\(?([A-J]) ?[).:] ?+(?!and |[A-J]\b)(?!.*(?:\bor\b|\b[A-J]\)))([^-+=^,;/&].*)")  # (B) 12


class Statement(NamedTuple):
    text: str  # as it is written
    value: str = ""  # the number, expression or option in it, if it has just one


def _box(text: str, start: int) -> tuple[str, int]:
    """Return the content of the box that opens before `start`, and its end. A box that never closes is empty."""
    depth = 1
    for brace in _BRACE.finditer(text, start, start + TAIL):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()].strip(), brace.end()
    return "", len(text)


def _last_boxes(text: str) -> tuple[Statement, int] | None:
    """Return the last sentence's boxes as one answer, which is a list if there are several, and where they end."""
    contents: list[str] = []
    end = 0
    for opener in _BOX.finditer(text):
        gap = text[end : opener.start()]
        if opener.start() >= end:
            if re.search(r"[.!?]\s", gap) or ("\n" in gap and _WORD.search(_COMMAND.sub("", gap))):
                contents = []
            content, end = _box(text, opener.end())
            content += scale[0] if (scale := _SCALE.match(text, end)) else ""
            contents.append("" if not contents and _BEFORE_A_HEDGE.search(gap[-80:]) else content)
    together = ", ".join(dict.fromkeys(contents)) * all(contents)
    return (Statement(together, together), end) if contents else None


def _is_maths(text: str) -> bool:
    """Return whether the whole text is one answer, as 2xy + 1 and 5 km are, and not words around one."""
    value = notation.split(text)[0]
    is_words = re.fullmatch(r"[^\W\d_]{2,}|[A-Za-z ]*[a-z]{2}", value) and not re.fullmatch("[w-z]+", value)
    return bool(value) and not is_words and not _WORD.search(_COMMAND.sub("+", value))


def _values(sentence: str) -> list[str]:
    """List the numbers and expressions in a sentence. If it has an equation, list only the last result."""
    values = list(_VALUE.finditer(sentence))
    results = [value for value in values if "=" in sentence[max(0, value.start() - 2) : value.end()]]
    return [re.sub(r"(?<=\d)-[a-z]{3,}.*|[,;!]$", "", value[0]) for value in results[-1:] or values]  # an 18-mile trip


def _statement(text: str) -> Statement | None:
    """Read the text as a stated answer, or return None if it hedges."""
    text = text.strip()
    if _OPTION.fullmatch(notation.plain(text)):
        return Statement(text, text)
    values = [text] if _is_maths(text) else _values(text) or _CHOICE.findall(text)
    lists_others = values != [text] and re.search(r"\bor\b", text, re.IGNORECASE)
    if (values or _LETTER.search(text)) and (_HEDGE.search(text) or lists_others):
        return None
    return Statement(text, values[0] if len(set(values)) == 1 else "")


def _after_label(text: str) -> tuple[Statement | None, str]:
    """Return the answer that follows a label, and the rest of the reply."""
    text = text.strip()
    display = DISPLAY.match(text)
    end = display.end() if display else next((end.start() for end in _SENTENCE_END.finditer(text)), len(text))
    return _statement(_REASON.split(text[:end])[0]), text[end:]


def _at_the_end(text: str) -> tuple[Statement | None, str]:
    """Return the answer in the last sentence that has a value, and any closing remarks after it."""
    text = text.rstrip(". \n")
    blocks = [found[0] for found in DISPLAY.finditer(text) if found.end() == len(text)]
    blocks += [line for line in text.splitlines()[-1:] if re.fullmatch(r"[A-J]\. [^.]+", line)]
    sentences = blocks[:1] or list(filter(str.strip, _SENTENCE_END.split(text))) or [""]
    has_value = [n for n, one in enumerate(sentences) if re.search(r"\d", one) or _LETTER.search(one) or _is_maths(one)]
    last = has_value[-1] if has_value and has_value[-1] >= len(sentences) - 3 else len(sentences) - 1
    return _statement(re.split(r", so\b", sentences[last])[-1]), "\n".join(sentences[last + 1 :])


def takes_back(value: str, rest: str) -> bool:
    """Return whether the text after a stated value withdraws it, or offers another beside it."""
    own = set(map(notation.plain, readings(value)))
    for sentence in _SENTENCE_END.split(rest):
        others = [notation.plain(readings(one)[-1]) for one in _values(sentence) or _LETTER.findall(sentence)]
        if _WITHDRAWAL.search(sentence) or (_ALTERNATIVE.search(sentence) and not own.issuperset(others)):
            return True
    return False


def stated(reply: str) -> Statement | None:
    """Find the reply's final answer, or return None if the reply hedges or takes it back."""
    statement, end = _last_boxes(reply) or (None, 0)
    rest = reply[end:][-TAIL:]
    if labels := list(_LABEL.finditer(rest)):
        labelled, below = _after_label(rest[labels[-1].end() :])
        if labelled is None or _BEFORE_A_HEDGE.search(rest[: labels[-1].start()][-80:]):
            return None
        is_sentence = labelled.value != labelled.text and (below[:1] == "." or labelled.text.endswith(":"))
        may_head_working = is_sentence or ("=" in labelled.text and "=" in below)
        if may_head_working and re.search(r"\n.*\d", below) and (last := _at_the_end(below))[0] and last[0].value:
            statement, rest = last
        elif labelled.value or not statement:
            statement, rest = labelled, below
    if statement is None:
        statement, rest = _at_the_end(rest)
    return statement if statement and not takes_back(statement.value, rest) else None


def expected(answer: str) -> str:
    """Extract a row's reference answer. From a worked solution, take only its boxes or what follows its label."""
    boxes = [_box(answer + "}", opener.end())[0] for opener in _BOX.finditer(answer)]
    return ", ".join(dict.fromkeys(boxes)) or _LABEL.split(answer)[-1].strip()


def readings(value: str) -> list[str]:
    """List the ways to read an answer: "(B) 12" stands for its letter and its value, and 3 + 4 = 7 for its result."""
    option = _OPTION.fullmatch(notation.plain(value))
    if option:
        return list(option.groups())
    before, _, after = value.rpartition("=")
    return [value if re.search(r"[a-zA-Z<>!]", before) else after]
