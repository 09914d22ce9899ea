"""The markers that models put around their reasoning."""

import re
from typing import Any, NamedTuple

from onepan.tree.example import without_pictures


class Channel(NamedTuple):
    opener: str
    closer: str


THINK = Channel("<think>", "</think>")
# Those whose answer follows the closer directly. gpt-oss and its kin open a new message for the answer.
CHANNELS = (THINK, Channel("[THINK]", "[/THINK]"), Channel("<|channel>thought", "<channel|>"))
_ENCLOSING = (*CHANNELS, Channel("<seed:think>", "</seed:think>"), Channel("<|START_THINKING|>", "<|END_THINKING|>"))
# Reasoning that is a message of its own: gpt-oss's, Muse's and Inkling's.
_MESSAGES = (
    Channel("<|channel|>analysis<|message|>", "<|end|>"),
    Channel("to=self<|message|>", "<|eom|>"),
    Channel("<|content_thinking|>", "<|end_message|>"),
)
_ALL = (*_ENCLOSING, *_MESSAGES)

_MESSAGE = re.compile(r"(?P<header>.*<\|(?:message|content_(?!model_end)\w+)\|>)(?P<body>.*)", re.DOTALL)
_MESSAGE_END = re.compile(r"<\|(?:end|return|call|eom|eot|end_message)\|>")
_NOT_FOR_THE_USER = re.compile(r"<\|channel\|>(?!\s*final)|\bto=(?!user\b)|<\|content_(?!text)")
_RESPONSE_TAG = re.compile(r"<\|(?:START|END)_RESPONSE\|>")  # Cohere
_START_OF_A_TURN = re.compile(r"(?:[\n>\]]|assistant:?) *\Z", re.IGNORECASE)


def unclosed(text: str) -> Channel | None:
    """Return the channel whose reasoning is still open at the end of the text, if any."""
    return next((channel for channel in _ALL if text.rfind(channel.opener) > text.rfind(channel.closer)), None)


def opening(tokenizer: Any, prompt_ids: Any) -> str:
    """Return the reasoning marker that the prompt leaves open in the model's turn. It belongs to the answer."""
    ids = without_pictures(prompt_ids)
    text = tokenizer.decode(ids)
    for channel in _ALL:
        before, opener, reasoning = text.rpartition(channel.opener)
        if not opener or channel.closer in reasoning:
            continue
        if not reasoning.strip():
            return opener
        # Text follows, so this is reasoning that has begun, or a user who mentions the marker.
        is_last_turn = tokenizer.decode(ids, skip_special_tokens=True).endswith(reasoning)
        if is_last_turn and _START_OF_A_TURN.search(before[-40:]):
            return opener
    return ""


def last_message(text: str) -> str:
    """Return the body of the text's last message: "" if that is reasoning or a tool call, and plain text as it is."""
    for part in reversed(_MESSAGE_END.split(text)):
        if message := _MESSAGE.match(part):
            return "" if _NOT_FOR_THE_USER.search(message["header"]) else message["body"]
    return text


def after(text: str) -> str:
    """Return what the model says after its reasoning, or "" if the reasoning never ends."""
    if unclosed(text):
        return ""
    for channel in _ENCLOSING:
        text = text.rpartition(channel.closer)[2]
    return _RESPONSE_TAG.sub("", last_message(text))


def split(text: str) -> tuple[str, str]:
    """Split a turn into its leading reasoning and the rest. Reasoning that is never closed takes the whole turn."""
    for channel in _ALL:
        before, opener, rest = text.partition(channel.opener)
        if opener and not before.strip():
            reasoning, _, rest = rest.partition(channel.closer)
            return reasoning, rest
    return "", text
