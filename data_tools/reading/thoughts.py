"""The markers that models put around their reasoning."""

from typing import NamedTuple


class Channel(NamedTuple):
    opener: str
    closer: str


THINK = Channel("<think>", "</think>")
# Those whose answer follows the closer directly. gpt-oss and its kin open a new message for the answer.
CHANNELS = (THINK, Channel("[THINK]", "[/THINK]"), Channel("<|channel>thought", "<channel|>"))
