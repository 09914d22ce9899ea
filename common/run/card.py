"""The model card of an export: what it came from, and the command that made it."""

import json
import re
import textwrap
import zlib
from importlib import metadata
from pathlib import Path

from common import cli
from common.console import printable

NAME = "README.md"


def _signed(text: bytes) -> bytes:
    return text + b"<!-- onepan replaces this card, unless it has been edited: %08x -->\n" % zlib.crc32(text)


def may_replace(folder: Path) -> bool:
    if not (folder / NAME).exists():
        return True
    card = (folder / NAME).read_bytes()
    return card == _signed(card.rpartition(b"<!--")[0])


def write(folder: Path, base: str, is_adapter: bool) -> None:
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["onepan"]}
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", base) and not Path(base).exists():  # the hub refuses a folder's path here
        header["base_model"] = base
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {'A LoRA adapter' if is_adapter else 'A model'} made with onepan",
        "The command:",
        textwrap.indent(printable(cli.command()), "    "),
        f"It ran on {versions}.",
    ]
    (folder / NAME).write_bytes(_signed("\n\n".join([*parts, ""]).encode()))
