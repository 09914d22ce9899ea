"""Where the answer is in a text."""

import re

from data_tools.chat import reasoning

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


def closing_line(text: str) -> str | None:
    """Return the X of a reply that closes with `Answer: X`, `Final answer: X` or GSM8K's `#### X`."""
    tail = text[-TAIL:]
    if hashes := _HASHES.search(tail):
        return _labelled(hashes[1]) or hashes[1]
    return _labelled(tail)


def final(text: str) -> str:
    """Return the part that holds the answer: after any reasoning, inside <answer>, or on a closing line."""
    text = reply(text)
    return closing_line(text) or text
