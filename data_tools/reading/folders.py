"""The data files of a folder or a glob. What is left out is named, and so is what looks out of place."""

import glob
import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from common.errors import UserError, require
from data_tools.reading.formats import KINDS, kind
from data_tools.reading.row import say_once, some

MANIFEST = "manifest.json"  # of packed data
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

WILDCARD = re.compile(r"[*?\[]")
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e)[_-].*|(datasheet|data(set)?[_-]?card|changelog|contributing|code_of_conduct|citation"
    r"|notice|copying|authors)(\..*)?",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(test(s|ing)?|val|valid|validation|dev|eval|evaluation|heldout|holdout)(set|data)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NO_FILE = "that cannot be opened, such as a broken link"

Skipped = dict[Path, str]  # each with words to follow "skipped 3"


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


def _names_held_out(path: Path) -> bool:
    return any(_HELD_OUT.fullmatch(word.lower()) for word in _WORD.findall(str(path)))


def _warn(spec: Path, names: list[Path], what: str) -> None:
    if names:
        files = "1 file" if len(names) == 1 else f"{len(names):,} files"
        say_once(f"warning: {spec} is read whole, with {files} {what} ({some(names)})")


def _warn_of_strays(spec: Path, root: Path, found: list[Path]) -> None:
    names = [path.relative_to(root) for path in found]
    held_out = [name for name in names if _names_held_out(name)]
    is_asked_for = held_out == names and _names_held_out(spec.relative_to(root.parent))
    if not is_asked_for:
        _warn(spec, held_out, "named like test or validation data")
    _warn(spec, [name for name in names if _DOCUMENTATION.fullmatch(name.name)], "named like documentation")
    if any(kind(name) not in ("text", None) for name in names):
        texts = [name for name in names if kind(name) == "text" and not _DOCUMENTATION.fullmatch(name.name)]
        _warn(spec, texts, "of plain text beside its tables")


def _report(spec: Path, root: Path, found: list[Path], skipped: Skipped, if_none: str) -> None:
    by_reason = defaultdict(list)
    for path, reason in sorted(skipped.items()):
        by_reason[reason].append(path.relative_to(root))
    notes = [f"skipped {len(names):,} {reason} ({some(names)})" for reason, names in by_reason.items()]
    if not found:
        raise UserError("; ".join([f"{spec} {if_none}", *notes]))
    if notes:
        say_once(f"{spec}: {'; '.join(notes)}")
    _warn_of_strays(spec, root, found)


def _walk(folder: Path, skipped: Skipped) -> Iterator[Path]:
    try:
        inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        skipped[folder] = _NO_FILE
        return
    reasons = entries(folder)
    for path in inside:
        if path in reasons:
            skipped[path] = reasons[path]
        elif os.path.isdir(path) and path.is_symlink():
            skipped[path] = "linked to a folder, which must be named itself"
        elif os.path.isdir(path):
            yield from _walk(path, skipped)
        elif not os.path.isfile(path):
            skipped[path] = _NO_FILE
        elif not kind(path):
            skipped[path] = "without a data file's extension"
        else:
            yield path


def in_folder(folder: Path) -> list[Path]:
    skipped: Skipped = {}
    found = list(_walk(folder, skipped))
    _report(folder, folder, found, skipped, f"holds no data file ({' '.join(KINDS)})")
    return found


def _is_loop(path: Path) -> bool:
    return os.path.isdir(path) and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())


def matching(pattern: Path) -> list[Path]:
    """A pattern that spells out the file's name, such as runs/*/samples.jsonl, gets that file wherever it is."""
    root = Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), pattern.parts))
    is_named = not WILDCARD.search(pattern.name)
    matches = sorted(set(map(Path, glob.glob(str(pattern), recursive=True))))
    entered = {folder for path in matches for folder in path.parents}
    reasons = cache(entries)
    found: list[Path] = []
    skipped: Skipped = {}
    for path in matches:
        way = [step for step in (*reversed(path.parents), path) if root in step.parents]
        barred = [step for step in way if not is_named and step in reasons(step.parent)]
        if loop := next(filter(_is_loop, way), None):
            skipped[loop] = "linked in a loop"
        elif barred:
            skipped[barred[0]] = reasons(barred[0].parent)[barred[0]]
        elif os.path.isfile(path):
            found.append(path)
        elif not os.path.isdir(path):
            skipped[path] = _NO_FILE
        elif path not in entered:
            skipped[path] = "of the folders that it matches"
    _report(pattern, root, found, skipped, "matches no file")
    return found
