"""Reading a preference row, in any of its common shapes, as two conversations."""

import re
from dataclasses import replace
from typing import Any

from data_tools.chat import shapes
from data_tools.chat.messages import Message, turns
from data_tools.chat.shapes import Chat
from data_tools.rows.cells import PICTURE_COLUMNS, decoded
from data_tools.rows.row import Columns, Row, is_blank, key

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):[ ]?")


def _is_transcript(value: Any) -> bool:
    return isinstance(value, str) and bool(re.match(r"(\s*\n\n)?Human:", value))


def _transcript(text: str, row: Row) -> list[Message]:
    """Split "Human: ... Assistant: ..." into messages."""
    parts = _SPEAKER.split(text)
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": row.check_text(said)}
        for speaker, said in zip(parts[1::2], parts[2::2])
    ]


def _side_columns(row: Row) -> tuple[str, str]:
    """Return the names of the chosen and the rejected column."""
    columns = row.value.keys() if isinstance(row.value, dict) else set()
    if columns >= {"output_1", "output_2", "label"}:
        label = key(row.value["label"]).removesuffix(".0")
        if label not in ("1", "2"):
            raise row.error(f"label must be 1 or 2, the better output, not {label!r}")
        return f"output_{label}", f"output_{3 - int(label)}"
    for names in (("chosen", "rejected"), ("preferred_output", "non_preferred_output")):
        if columns >= set(names):
            return names
    raise shapes.unknown(row, "chosen and rejected")


def _context(row: Row, prompt_column: str | None) -> Chat:
    request = decoded(row.peek("input"))
    if isinstance(request, dict) and "messages" in request and not prompt_column:  # OpenAI's, with any tools
        columns = Columns({key(name): value for name, value in decoded(row.value["input"]).items()})
        columns.update({name: row.peek(name) for name in PICTURE_COLUMNS if name in row.value})
        inner = row._replace(value=columns)
        context = _context(inner, None)
        for remark in inner.remarks():
            row.note(remark)
        outer = shapes.empty_chat(row)
        return replace(context, tools=context.tools or outer.tools, options=outer.options | context.options)
    chat = shapes.context_of(row, prompt_column)
    if chat is None:
        raise shapes.unknown(row, "a prompt beside chosen and rejected")
    asked = "" if chat.listed else chat.messages[-1]["content"]
    if _is_transcript(asked) and len(transcript := _transcript(asked, row)) > 1:
        spoken = [message for message in transcript if not is_blank(message["content"])]
        chat = replace(chat, messages=chat.messages[:-1] + spoken, plain=False)
    return chat


def sides_of(row: Row, prompt_column: str | None = None) -> tuple[Chat, Chat]:
    """Return the chosen and the rejected conversation. The whole turns that both start with are the prompt."""
    names = _side_columns(row)
    start = shapes.empty_chat(row)
    cells = [row.value[name] for name in names]
    if all(map(_is_transcript, cells)):
        sides = [_transcript(cell, row) for cell in cells]
    else:
        sides = [turns(cell, "assistant", row, start.tools) for cell in cells]
    are_answers = [side[0]["role"] in ("assistant", "tool") for side in sides]
    if any(are_answers):  # a whole conversation brings its own prompt
        start = _context(row, prompt_column)
    if any(side[0]["role"] == "assistant" for side in sides):
        start = shapes.without_answer(start, prompt_column, [side[-1]["content"] for side in sides])
    chats = []
    for side, is_answer in zip(sides, are_answers):
        chats.append(replace(start, messages=shapes.answered(start.messages, side) if is_answer else side, row=row))
        shapes.add_system(chats[-1])
    chosen, rejected = (chat.messages for chat in chats)
    same = next((n for n, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(len(chosen), len(rejected)))
    if any(message["role"] in ("system", "user") for message in chosen[same : same + 1] + rejected[same : same + 1]):
        row.note("whose sides have different prompts")
    first = replace(chats[0], first_trained=same, other_side=rejected)
    second = replace(chats[1], first_trained=same, other_side=chosen)
    shapes.count_copies(first)
    return first, second
