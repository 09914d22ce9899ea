"""The chat templates that TRL ships, each on a tiny tokenizer that knows its markers."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from helpers import tiny

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
MARKER = re.compile(r"<[|｜][^<>\s'\"]*[|｜]>|<\|\w+>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]")
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@cache
def tokenizer(name, sentencepiece=False):
    template = (FOLDER / f"{name}.jinja").read_text()
    made = tiny.tokenizer(600 if sentencepiece else tiny.VOCAB, template, bos=True, sentencepiece=sentencepiece)
    made.add_tokens(sorted(set(MARKER.findall(template))), special_tokens=True)
    made.add_tokens([tag for tag in TAGS if tag in template])
    return made
