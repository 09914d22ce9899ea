"""The data files of a folder or a glob, by split. What is left out is named."""

import glob
import itertools
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from common.errors import require
from data_tools.reading.row import some
from data_tools.reading.text_files import extension

TEXT = (".txt", ".text", ".md", ".rst")
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *TEXT)
MANIFEST, PACK_SCRATCH = "manifest.json", ".pack.partial"  # of packed data
WILDCARD = re.compile(r"[*?\[]")

_SPLITS = {"test": "test|testing|eval|evaluation|heldout|holdout", "validation": "validation|valid|val|dev"}
_SPLITS |= {"train": "train|training"}
_METADATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state)\.json|cache-\w+\.arrow|~\$.*", re.IGNORECASE
)
_RUN_FILE = re.compile(  # this matters only where --out is the data's own folder
    r"(train_log|samples|eval_samples)\.jsonl|(.*config|.*\.index|tokenizer|special_tokens_map|added_tokens)\.json"
    r"|(vocab|chat_template)\..*|merges\.txt|(checkpoint|step)-.*|merged(-step-\d+)?|best|sampler|extras|wandb"
)


def _is_output(path: Path) -> bool:
    """Whether a run, pack.py or a cache has written it."""
    if (path.parent / "train_config.json").is_file() and (_RUN_FILE.fullmatch(path.name) or any(path.glob("*tensors"))):
        return True
    is_packed = (path / MANIFEST).is_file() and any(path.glob("train-*.npy"))
    is_manifest = path.name == MANIFEST and any(path.parent.glob("train-*.npy"))
    marks = ("train_config.json", "CACHEDIR.TAG", PACK_SCRATCH)
    return is_packed or is_manifest or (path.is_dir() and any((path / name).exists() for name in marks))


def _split_of(name: Path) -> str | None:
    """By the words of the `datasets` library. In the name of a text, such as night_train.txt, they must stand alone."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", str(name))
    if extension(name) in TEXT:
        words = [word.rstrip("-_0123456789") for word in re.split(r"[./]", str(name))]
    pattern = "({})(s|set|data)?"
    found = (split for split in _SPLITS for word in words if re.fullmatch(pattern.format(_SPLITS[split]), word.lower()))
    return next(found, None)


def _of_split(names: list[Path], split: str) -> list[Path]:
    """`test` stands for the validation split where there is one, since a run chooses by its evaluations."""
    has_tables = any(extension(name) not in TEXT for name in names)
    by_split = defaultdict(list)
    for name in names:
        if not (has_tables and extension(name) in TEXT):  # notes
            by_split[_split_of(name)].append(name)
    train = by_split["train"] or by_split[None]
    return {"all": names, "train": train, "test": by_split["validation"] or by_split["test"]}[split]


def listing(path: Path, split: str) -> tuple[list[Path], str]:
    """The files of a folder or a glob for `train`, `test` or `all`, and a remark that names the others."""
    is_folder, is_output = path.is_dir(), cache(_is_output)
    root = path if is_folder else Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), path.parts))
    is_named = not is_folder and not WILDCARD.search(path.name)  # as in runs/*/samples.jsonl
    skipped: dict[str, set[Path]] = defaultdict(set)
    names = []
    for match in sorted(set(root.rglob("*") if is_folder else map(Path, glob.glob(str(path), recursive=True)))):
        name = match.relative_to(root)
        way = [*reversed(name.parents[:-1]), name]
        if is_folder and any(part.startswith(".") for part in name.parts):
            continue
        if output := next((step for step in way if not is_named and is_output(root / step)), None):
            skipped["of onepan's own output or a cache"].add(output)
        elif loop := next((step for step in way if _is_loop(root / step)), None):
            skipped["linked to a folder above"].add(loop)
        elif match.is_file() and extension(match) in EXTENSIONS and (is_named or not _METADATA.fullmatch(match.name)):
            names.append(name)
        elif match.is_symlink() or not match.is_dir():
            skipped["that are no data files"].add(name)
    for state in (root / name for name in skipped.get("that are no data files", ()) if name.name == "state.json"):
        for shard in re.findall(r"data-\d+-of-\d+\.arrow", state.read_text(errors="replace")):  # from save_to_disk
            require((state.parent / shard).exists(), f"{state.parent / shard} is missing, though state.json lists it")
    found = _of_split(names, split)
    skipped[f"outside the {split} split, which {path}:all would read"] = set(names) - set(found)
    remarks = [f"skipped {len(others):,} {why} ({some(sorted(others))})" for why, others in skipped.items() if others]
    return [root / name for name in found], "; ".join(remarks)


def _is_loop(path: Path) -> bool:
    return path.is_symlink() and path.is_dir() and path.parent.resolve().is_relative_to(path.resolve())
