"""Where the answer is in a text, and the right answers that a row states."""

import datetime
import re
from decimal import Decimal
from typing import Any

from data_tools.chat import reasoning
from data_tools.rows.row import Row

TAIL = 2000  # characters; an answer is at the end, and parsing more would only use up the time

_BOLD = re.compile(r"(?<![\w)*])\*\*(?=\S)(.{1,200}?)(?<=\S)\*\*(?!\*)")  # but not the stars of 2**3 or a*
_HASHES = re.compile(r"####[ \t]*([^#\n]+)\Z")  # higher up, #### is a Markdown heading
_LABEL = re.compile(
    r"""
    (?: ^[ \t>\#-]* | [.!?][ ] )                       # at the start of a line or of a sentence
    (?:the[ ])? (?:final[ ]|correct[ ])? answer [ ]*
    (?: : | $ )                                        # without a colon it is a heading, and the answer is below
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
DISPLAY = re.compile(r"\$\$.+?\$\$|\\\[.+?\\\]|\\begin.+\\end\{\w+\}", re.DOTALL)
_SENTENCE = re.compile(r".*[a-z]{2} .*[.:]\s*")
COLUMNS = ["ground_truth", "answer", "final_answer", "expected_answer", "solution", "completion", "output"]
COLUMNS += ["response", "target"]
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),\d+")  # 12,5 or 1.234,5
_PROSE = re.compile(r"(?:[a-z]{2,} ){3}")
_WHOLE_NUMBER = re.compile(r"-?\d+\.0+")  # other zeros stay: 3.10 may be a version


def reply(text: str) -> str:
    """Return what follows any reasoning, or what is inside <answer>, without Markdown's bold."""
    text = reasoning.after(text)
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return _BOLD.sub(r"\1", text).strip()


def _labelled(text: str) -> str | None:
    labels = list(_LABEL.finditer(text))
    if not labels:
        return None
    rest = text[labels[-1].end() :].strip()
    display = DISPLAY.match(rest)
    line = display[0] if display else rest.partition("\n")[0]
    below = rest.removeprefix(line)
    more_equations = "=" in line and "=" in below
    more_sentences = _SENTENCE.fullmatch(line) and re.search(r"\d", below)
    if more_equations or more_sentences or "\\boxed" in below:  # the label stood over the working
        return None
    return line.strip()


def final(text: str) -> str:
    """Return the reply, or only the X if it closes with `Answer: X`, `Final answer: X` or GSM8K's `#### X`."""
    text = reply(text)
    if hashes := _HASHES.search(text[-TAIL:]):
        return _labelled(hashes[1]) or hashes[1]
    return _labelled(text[-TAIL:]) or text


def _number(text: str) -> list[str]:
    shortest = text.rstrip("0").rstrip(".") if "." in text else text
    return [shortest, text]


def _spellings(value: Any, row: Row) -> list[str]:
    """List the ways to write what a cell of the row holds, the plainest first."""
    if isinstance(value, list | tuple):
        return [text for item in value for text in _spellings(item, row)]
    if isinstance(value, bool):
        return [str(value), str(value).lower()]
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value))
        return [] if number.is_nan() else _number(format(number, "f"))  # a table's gap is NaN
    if isinstance(value, datetime.date | datetime.time):
        return [str(value).removesuffix(" 00:00:00")]  # tables store a day as its midnight
    text = final(value) if isinstance(value, str) else ""
    if row.origin == "semicolon csv" and _DECIMAL_COMMA.fullmatch(text):
        row.note("with a decimal comma in the answer (12,5 is read as 12.5)")
        spellings = _number(text.replace(".", "").replace(",", "."))
        looks_like_thousands = re.search(r",\d{3}$", text)  # as written, 1,500 would let 1500 pass
        return spellings if looks_like_thousands else [*spellings, text]
    if _WHOLE_NUMBER.fullmatch(text):
        return _number(text)
    return [text] if text else []


def accepted(row: Row) -> list[str]:
    """Return the answers in the first column that has any."""
    for name in ["reward_model", *COLUMNS]:
        cell = row.peek(name)
        if name == "reward_model":
            cell = cell.get("ground_truth") if isinstance(cell, dict) else None
        if spellings := _spellings(cell, row):
            row.value.get(name)  # only this column counts as used
            if _PROSE.search(spellings[0]) and not re.search(r"\\boxed|answer is", spellings[0]):
                row.note("with an answer in a sentence, which `math` and `exact` want word for word")
            return list(dict.fromkeys(spellings))
    return []
