"""Where the answer is, in a row and in a text."""

import datetime
import os
import re
from decimal import Decimal
from typing import Any

from jinja2 import TemplateError

from data_tools.reading import thoughts

TAIL = 2000  # characters; an answer is at the end, and parsing more would only use up the time
COLUMNS = ["ground_truth", "answer", "final_answer", "expected_answer", "solution", "completion", "output"]
COLUMNS += ["response", "target"]

_LABEL = re.compile(
    r"""
    (?: ^[ \t>\#-]* | (?<=[.!?])[ ] )  # at the start of a line or a sentence
    (?P<bold>\*\*)? (?:(?:the|my)[ ])? (?:(?:final|correct)[ ])? answer
    (?P<unbold> \*\*[ ]?: | :\*\* | \*\*[ ]*$ )? (?(unbold) | (?:[ ]?[:\uff1a]|[ ]*$) )
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_HASHES = re.compile(r"####(?!#)\s*(?!\s|Step\b)([^\n]+)\Z")  # higher up, #### is a Markdown heading
_MATHS = re.compile(r"[\d\\$=]")
_BEFORE_A_THOUGHT = re.compile(r"(?:\n|assistant\W*|\[/INST\]) *\Z", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"[-+]?(?:\d+|\d{1,3}(?:\.\d{3})+),(\d+)")


def _assistant_header(tokenizer: Any) -> str:
    """What the chat template starts the model's turn with, short of any thought; nothing if there is no template."""
    chat = [{"role": "user", "content": "onepan"}]
    try:
        asked = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("onepan")[2]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True).rpartition("onepan")[2]
    except (TemplateError, TypeError, ValueError):
        return ""
    shared = os.path.commonprefix([asked, prompt])  # noqa: RUF071
    header = prompt.removeprefix(shared) or prompt  # Mistral's template has only the end of the user's turn
    return thoughts.OPENER.split(header)[0].removesuffix(thoughts.THINK.closer).strip()


def opening(tokenizer: Any, prompt_ids: Any) -> str:
    """The marker of a thought that the prompt leaves open in the model's own turn. It belongs to the answer."""
    text = tokenizer.decode(list(map(int, prompt_ids)))
    if not thoughts.OPENER.search(text):
        return ""
    header = _assistant_header(tokenizer)
    header = tokenizer.decode(tokenizer.encode(header, add_special_tokens=False)).strip()  # as `text` spells it
    if header and header in text:
        opener = thoughts.unclosed(text.rpartition(header)[2])
        return opener[0] if opener else ""
    # Bare text has no turns. There, a marker in the middle of a sentence is only being talked about.
    *_, last = thoughts.OPENER.finditer(text)
    ends_the_prompt = not text[last.end() :].strip()
    starts_a_turn = _BEFORE_A_THOUGHT.search(text[: last.start()][-40:])
    return last[0] if (ends_the_prompt or starts_a_turn) and thoughts.unclosed(text[last.start() :]) else ""


def reply(text: str) -> str:
    """What follows any reasoning; or what stands inside <answer>, if that is there."""
    text = thoughts.after(text)
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    return text.strip()


def _without_bold(text: str) -> str:
    bold = re.fullmatch(r"\*\*((?:(?!\*\*.).)+)\*\*", text, re.DOTALL)
    return bold[1].strip() if bold else text


def _labelled(text: str) -> str | None:
    labels = list(_LABEL.finditer(text))
    if not labels:
        return None
    label = labels[-1]
    rest = text[label.end() :].strip()
    if display := re.match(r"\$\$.+?\$\$|\\\[.+?\\\]|\\begin.+\\end\{\w+\}", rest, re.DOTALL):
        line, below = display[0], rest[display.end() :]
    else:
        line, _, below = rest.partition("\n")
    if _MATHS.search(below):  # the work goes on, so the label was a heading
        return None
    if label["bold"] and not label["unbold"]:
        line = "".join(line.rsplit("**", 1))
    return line.strip() or None


def closing_line(text: str) -> str | None:
    """The X of a reply that closes with `Answer: X`, `Final answer: X` or GSM8K's `#### X`."""
    tail = text[-TAIL:]
    if hashes := _HASHES.search(tail):
        return _without_bold(_labelled(hashes[1]) or hashes[1])
    labelled = _labelled(tail)
    return labelled and _without_bold(labelled)


def final(text: str) -> str:
    """The part that holds the answer: after any reasoning, inside <answer>, or on a closing line."""
    text = reply(text)
    return closing_line(text) or _without_bold(text)


def _without_zeros(number: str) -> str:
    return number.rstrip("0").rstrip(".") if "." in number else number


def _spellings(value: Any, decimal_comma: bool) -> list[str]:
    """The ways to write what a cell holds, the plainest first."""
    if value != value:  # a table's gap is NaN
        return []
    if isinstance(value, list | tuple):
        return [text for item in value for text in _spellings(item, decimal_comma)]
    if isinstance(value, bool):
        return [str(value), str(value).lower()]
    if isinstance(value, int | float | Decimal):
        number = format(Decimal(str(value)), "f")
        return [_without_zeros(number), number]
    if isinstance(value, datetime.date | datetime.time):
        return [str(value).removesuffix(" 00:00:00")]  # tables store a day as its midnight
    if not isinstance(value, str):
        return []
    text = final(value)
    if decimal_comma and (comma := _DECIMAL_COMMA.fullmatch(text)):
        number = text.replace(".", "").replace(",", ".")
        reads_as_thousands = len(comma[1]) == 3
        return [_without_zeros(number), number if reads_as_thousands else text]
    if re.fullmatch(r"-?\d+\.0+", text):  # other zeros stay: 3.10 may be a version
        return [_without_zeros(text), text]
    return [text] if text else []


def _cell(row: dict[str, Any], name: str) -> Any:
    value = dict.get(row, name)  # so that looking does not count as using the column
    if name == "reward_model":
        return value.get("ground_truth") if isinstance(value, dict) else None
    return value


def column(row: Any) -> str | None:
    """The column that a row's right answers come from."""
    names = ["reward_model", *COLUMNS] if isinstance(row, dict) else []
    return next((name for name in names if _spellings(_cell(row, name), decimal_comma=False)), None)


def references(row: Any, decimal_comma: bool = False) -> list[str]:
    """All the answers that a row accepts. With `decimal_comma`, 12,5 is 12.5."""
    name = column(row)
    return list(dict.fromkeys(_spellings(_cell(row, name), decimal_comma))) if name else []


def reference(row: Any) -> str | None:
    """The first right answer that a row states, if any."""
    return next(iter(references(row)), None)
