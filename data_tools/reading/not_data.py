"""What lies among data and is none: descriptions, caches, and what a run or a pack has written."""

import json
import os
import re
from pathlib import Path
from typing import Any

from common.errors import require
from data_tools.reading.packed import MANIFEST

PACK_SCRATCH = ".pack.partial"
_DESCRIPTION = re.compile(r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|~\$.*", re.IGNORECASE)
# These two matter only where --out is the data's own folder.
_RUN_FILE = re.compile(
    r"train_log\.jsonl|(eval_)?samples\.jsonl|sampler|DONE|curves\.png|reference\.logp"
    r"|.*config\.json|.*\.safetensors(\.index\.json)?"
    r"|tokenizer\.(json|model)|special_tokens_map\.json|added_tokens\.json|vocab\.(json|txt)|merges\.txt"
    r"|chat_template\.(jinja|json)|additional_chat_templates|checkpoint-.*|step-.*|merged(-step-\d+)?|extras|wandb"
)
_PACK_FILE = re.compile(r"manifest\.json|(train|eval)-\d+\.npy")


def _json_object(path: Path) -> dict[str, Any]:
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
    return os.path.isdir(folder / PACK_SCRATCH) or "train_shards" in _json_object(folder / MANIFEST)


def _is_output(path: Path) -> bool:
    return os.path.isdir(path) and (_is_run(path) or _is_packed(path) or os.path.isfile(path / "CACHEDIR.TAG"))


def _outputs(folder: Path, inside: list[Path]) -> list[Path]:
    found = [path for path in inside if _is_output(path)]
    if _is_run(folder):
        found += [path for path in inside if _RUN_FILE.fullmatch(path.name) or any(path.glob("*.safetensors"))]
    if _is_packed(folder):
        found += [path for path in inside if _PACK_FILE.fullmatch(path.name)]
    return found


def _other_splits(folder: Path) -> list[Path]:
    """Of a DatasetDict that `save_to_disk` has written."""
    splits = _json_object(folder / "dataset_dict.json").get("splits")
    return [folder / str(name) for name in splits if name != "train"] if isinstance(splits, list) else []


def _beside_shards(folder: Path, inside: list[Path]) -> list[Path]:
    """Of a Dataset that `save_to_disk` has written. A later `map` leaves its own Arrow files there."""
    listed = _json_object(folder / "state.json").get("_data_files")
    if not isinstance(listed, list):
        return []
    shards = {folder / str(entry.get("filename")) for entry in listed if isinstance(entry, dict)}
    for shard in sorted(shards):
        require(shard.exists(), f"{shard} is missing, though state.json lists it")
    return [path for path in inside if path not in shards]


def entries(folder: Path) -> dict[Path, str]:
    """The files and folders in `folder` that are no data, each with words to follow "skipped 3"."""
    inside = list(folder.iterdir())
    by_reason = {
        "named like a README, a licence or metadata": [
            path for path in inside if _DESCRIPTION.fullmatch(path.name) and not os.path.isdir(path)
        ],
        "beside a saved dataset's shards": _beside_shards(folder, inside),
        "of the splits other than train": _other_splits(folder),
        "of onepan's own output or a cache": _outputs(folder, inside),
    }
    return {path: reason for reason, paths in by_reason.items() for path in paths}
