"""Knowing onepan's own output, so that an --out or a cache among the data never becomes data."""

import json
import os
import re
from pathlib import Path
from typing import Any

from data_tools.reading.packed import MANIFEST

PACK_SCRATCH = ".pack.partial"
_RUN_FILE = re.compile(
    r"train_log\.jsonl|samples\.jsonl|DONE|curves\.png|reference\.logp|README\.md"
    r"|.*config\.json|.*\.safetensors(\.index\.json)?"
    r"|tokenizer\.json|(tokenizer|spiece|sentencepiece.*)\.model|special_tokens_map\.json|added_tokens\.json"
    r"|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
)
_RUN_FOLDER = re.compile(r"checkpoint-.*|step-.*|merged|extras|wandb|additional_chat_templates")
_PACK_FILE = re.compile(r"manifest\.json|(train|eval)-\d+\.npy")


def json_object(path: Path) -> dict[str, Any]:
    """Empty if there is no such file, or if it holds something else or is too large to be a description."""
    try:
        value = json.loads(path.read_bytes()) if path.stat().st_size < 2**24 else None
    except (OSError, ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_run(folder: Path) -> bool:
    """Nothing else that a run writes comes before this file, but for its hidden lock."""
    return os.path.isfile(folder / "train_config.json")


def _is_packed(folder: Path) -> bool:
    return os.path.isdir(folder / PACK_SCRATCH) or "train_shards" in json_object(folder / MANIFEST)


def _is_export(folder: Path) -> bool:
    return any(any(folder.glob(mark)) for mark in ("*.safetensors", "*config.json", ".export.partial"))


def is_output(folder: Path) -> bool:
    return _is_run(folder) or _is_packed(folder) or os.path.isfile(folder / "CACHEDIR.TAG")


def own_names(folder: Path) -> set[str]:
    """What a run or a pack has written into a folder that also holds the user's files."""
    names = set()
    if _is_run(folder):
        for path in folder.iterdir():
            is_own_folder = os.path.isdir(path) and (_RUN_FOLDER.fullmatch(path.name) or _is_export(path))
            if is_own_folder or _RUN_FILE.fullmatch(path.name):
                names.add(path.name)
    if _is_packed(folder):
        names.update(path.name for path in folder.iterdir() if _PACK_FILE.fullmatch(path.name))
    return names
