"""The markers that models put around their reasoning."""

import re
from typing import NamedTuple


class Channel(NamedTuple):
    opener: str
    closer: str


THINK = Channel("<think>", "</think>")
# Those whose answer follows the closer directly. gpt-oss and its kin open a new message for the answer.
CHANNELS = (THINK, Channel("[THINK]", "[/THINK]"), Channel("<|channel>thought", "<channel|>"))
ENCLOSING = (*CHANNELS, Channel("<seed:think>", "</seed:think>"), Channel("<|START_THINKING|>", "<|END_THINKING|>"))
# Thoughts that are a message of their own: gpt-oss's, Muse's and Inkling's.
MESSAGES = (
    Channel("<|channel|>analysis<|message|>", "<|end|>"),
    Channel("to=self<|message|>", "<|eom|>"),
    Channel("<|content_thinking|>", "<|end_message|>"),
)
_CLOSERS = {channel.opener: channel.closer for channel in (*ENCLOSING, *MESSAGES)}
OPENER = re.compile("|".join(map(re.escape, _CLOSERS)))
_BODY = re.compile(r"<\|(?:message|content_(?!model_end)\w+|START_RESPONSE)\|>")
_END = re.compile(r"<\|(?:end|eom|eot|return|call|end_message|END_RESPONSE)\|>")
_NOT_FOR_THE_USER = re.compile(r"<\|channel\|>(?!\s*final)|\bto=(?!user\b)|<\|content_(?!text)")


def unclosed(text: str) -> re.Match[str] | None:
    """The opener of the thought that the text ends in, if it ends in one."""
    position = 0
    while opener := OPENER.search(text, position):
        position = text.find(_CLOSERS[opener[0]], opener.end())
        if position < 0:
            return opener
    return None


def last_message(text: str) -> str:
    """Of a text made of messages, the last one's body, or nothing if that is a thought or a call to a tool."""
    for message in reversed(_END.split(text)):
        if bodies := list(_BODY.finditer(message)):
            start = bodies[-1].end()
            return "" if _NOT_FOR_THE_USER.search(message[:start]) else message[start:]
    return text


def after(text: str) -> str:
    """What a model says once it has stopped thinking: nothing, if it never stopped."""
    if unclosed(text):
        return ""
    for channel in ENCLOSING:
        text = text.rpartition(channel.closer)[2]
    return last_message(text)
