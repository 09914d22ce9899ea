"""Does every piece of a chat show in the text that the template made of it?"""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from data_tools.reading.messages import Message
from data_tools.reading.rendering import Renderer
from data_tools.reading.shapes import Chat

_WORDS = 200  # from each end of a piece


def shows(piece: str, text: str) -> bool:
    """A template may trim a piece, or quote it as JSON, so it is enough that its words are there."""
    if piece.strip() in text:
        return True
    words = re.findall(r"\w+", piece)
    return all(word in text for word in {*words[:_WORDS], *words[-_WORDS:]})


def _leaves(value: Any) -> Iterator[str]:
    """Without true, false and null, which every template spells in its own way."""
    if isinstance(value, dict):
        yield from _leaves([*value, *value.values()])
    elif isinstance(value, list):
        for inner in value:
            yield from _leaves(inner)
    elif not isinstance(value, bool | None):
        yield str(value)


def shows_calls(message: Message, text: str) -> bool:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    names = Counter(function["name"] for function in functions)
    has_names = all(text.count(name) >= count for name, count in names.items())
    return has_names and all(shows(leaf, text) for leaf in _leaves([function["arguments"] for function in functions]))


def note_lost(chat: Chat, piece: str) -> None:
    chat.row.note(f"in which the chat template leaves out {piece}")


def check_thought(chat: Chat, thought: str, text: str) -> None:
    if not shows(thought, text):
        note_lost(chat, "the reasoning, which is lost")


def check_name(chat: Chat, message: Message, text: str) -> None:
    if "name" in message and message["role"] != "tool" and not shows(str(message["name"]), text):
        note_lost(chat, "a speaker's name")


def check_prompt(chat: Chat, messages: list[Message], prompt: str, renderer: Renderer) -> None:
    """Earlier reasoning does not count: templates drop it on purpose, as they do at inference."""
    texts = [renderer.split_thought(m)[1] if m["role"] == "assistant" else m["content"] for m in messages]
    said = "\n".join(texts)
    for message, text in zip(messages, texts):
        # A short result or instruction may well be quoted in another turn, so each place must show.
        is_missed = message["role"] in ("system", "tool") and 0 < prompt.count(text.strip()) < said.count(text.strip())
        if text.strip() and (is_missed or not shows(text, prompt)):
            speaker = "an earlier answer" if message["role"] == "assistant" else f"a {message['role']} message"
            note_lost(chat, f"the text of {speaker}")
        if "tool_calls" in message and not shows_calls(message, prompt):
            note_lost(chat, "an earlier tool call")
        check_name(chat, message, prompt)
    functions = [tool.get("function", tool) for tool in chat.tools or () if isinstance(tool, dict)]
    if not all(shows(str(function.get(key, "")), prompt) for function in functions for key in ("name", "description")):
        note_lost(chat, "the list of tools")
    for name in renderer.options | chat.options:
        if name not in renderer.template:
            note_lost(chat, f"the option {name[:40]!r}")
