"""The model card of an export: what it came from, and the command that made it."""

import json
import re
import shlex
import textwrap
import zlib
from importlib import metadata
from pathlib import Path
from typing import Any

from common.console import printable
from common.stored_run import Record
from onepan import files
from onepan.parts import is_adapted

NAME = "README.md"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_SHIPPED = re.compile(r"(recipes|data_tools)/\w+\.py")
_FOLDERS = re.compile(r"[^\"'=]*/(?=[^/\"'])")  # all that comes before the last name of a path or URL


def _signed(text: bytes) -> bytes:
    return text + b"<!-- onepan replaces this card, unless it has been edited: %08x -->\n" % zlib.crc32(text)


def may_replace(folder: Path) -> bool:
    if not (folder / NAME).exists():
        return True
    card = (folder / NAME).read_bytes()
    return card == _signed(card.rpartition(b"<!--")[0])


def _is_hub_name(name: str, run: Record | None) -> bool:
    """Tell a hub name from a relative path. A stored run's paths may start elsewhere, so only its record can say."""
    if run:
        return any(f"commit of {name}" in parts for parts in run.get("parts", {}).values())
    return bool(_HUB_NAME.fullmatch(name)) and not Path(name.partition("/")[0]).exists()


def _without_folders(word: str, run: Record | None) -> str:
    """Strip the folders from an argument, since a card is published and paths reveal much. A hub name stays."""
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    return word if _is_hub_name(value, run) or _SHIPPED.fullmatch(word) else flag + equals + _FOLDERS.sub("", value)


def write(folder: Path, lm: Any, command: str, run: Record | None = None) -> None:
    """Write the card of a model that `command` made, or that a stored `run` did, unless someone has edited the card."""
    if not may_replace(folder):
        return
    base, is_adapter = run["settings"]["model"] if run else lm.config.name_or_path, is_adapted(lm)
    words = [_without_folders(word, run) for word in shlex.split(run["command"] if run else command)]
    header = {"library_name": "peft" if is_adapter else "transformers", "tags": ["onepan"]}
    is_on_hub = _is_hub_name(base, run) if run else _HUB_NAME.fullmatch(base) and not Path(base).exists()
    if is_on_hub:  # the hub refuses a folder's path here
        header["base_model"] = base
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    sections = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in header.items()), "---"]),
        f"# {'A LoRA adapter' if is_adapter else 'A model'} made with onepan",
        "The command:",
        textwrap.indent(printable(shlex.join(words)), "    "),
        f"It ran on {versions}.",
    ]
    files.write_bytes(folder / NAME, _signed("\n\n".join([*sections, ""]).encode()))
