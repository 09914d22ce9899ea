"""Preference rows, in the shapes that people have them, as two conversations."""

import re
from typing import Any

from data_tools.reading.rows import Row, key
from data_tools.reading.shapes import Chat, Message, context_of, decoded, turns, unknown

_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant):[ ]?")


def _transcript(value: Any, row: Row) -> list[Message]:
    """Messages, a "Human: ... Assistant: ..." transcript, or one answer."""
    if isinstance(value, str) and (parts := _SPEAKER.split(value))[0].strip() == "" and parts[1:2] == ["Human"]:
        return [
            turns(text, "user" if speaker == "Human" else "assistant", row)[0]
            for speaker, text in zip(parts[1::2], parts[2::2])
        ]
    return turns(value, "assistant", row)


def sides_of(row: Row, prompt_column: str | None = None) -> tuple[Chat, Chat]:
    """The chosen and the rejected conversation. What the two have in common, in whole turns, is the prompt."""
    if isinstance(row.value, dict) and {"output_1", "output_2", "label"} <= set(row.value):
        if (label := key(row.value["label"])) not in ("1", "2"):
            raise row.error(f"label must be 1 or 2, the better output, not {label!r}")
        better, worse = (row.value[f"output_{n}"] for n in (label, 3 - int(label)))
        row = row._replace(value=row.value | {"chosen": better, "rejected": worse})
    if not isinstance(row.value, dict) or not {"chosen", "rejected"} <= set(row.value):
        raise unknown(row, "chosen and rejected")
    sides = [_transcript(row.value[name], row) for name in ("chosen", "rejected")]
    start = Chat([], tools=decoded(row.value.get("tools")) or None)
    if sides[0][0]["role"] in ("assistant", "tool"):  # answers alone; whole conversations bring their own prompt
        context = context_of(row, prompt_column)
        if context is None:
            raise unknown(row, "a prompt beside chosen and rejected")
        start = context
        if start.plain and len(transcript := _transcript(start.messages[0]["content"], row)) > 1:
            start = Chat([message for message in transcript if message["content"]], start.tools)
    chosen, rejected = (start.messages + side for side in sides)
    same = next((n for n, (a, b) in enumerate(zip(chosen, rejected)) if a != b), min(len(chosen), len(rejected)))
    first, second = (Chat(side, start.tools, same, start.plain, row=row) for side in (chosen, rejected))
    return first, second
