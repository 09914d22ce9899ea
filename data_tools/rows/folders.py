"""The data files of a folder or a glob, by split. What is left out is named."""

import glob
import itertools
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from data_tools.rows.row import some
from data_tools.rows.text_files import extension
from onepan.errors import require

TEXT = (".txt", ".text", ".md", ".rst")
EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *TEXT)
MANIFEST, PACK_SCRATCH = "manifest.json", ".pack.partial"  # of packed data
WILDCARD = re.compile(r"[*?\[]")

_OUTPUT = "of onepan's own output or a cache"
_SPLITS = {"test": "test|testing|eval|evaluation|heldout|holdout", "validation": "validation|valid|val|dev"}
_SPLITS |= {"train": "train|training"}
_METADATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state|training_args)\.json|cache-\w+\.arrow|~\$.*",
    re.IGNORECASE,
)
_RUN_FILE = re.compile(  # this matters only where --out is the data's own folder
    r"(train_log|samples|eval_samples|step_rows)\.jsonl|(.*config|.*\.index|tokenizer|special_tokens_map|added_tokens)\.json"
    r"|(vocab|chat_template)\..*|merges\.txt|(checkpoint|step)-.*|merged(-step-\d+)?|best|sampler|extras|wandb"
)


def _why_skipped(path: Path) -> str | None:
    """Return why to skip a path, if a run, pack.py or a cache wrote it, or if it is a link that makes a loop."""
    is_dir = path.is_dir()
    if is_dir and path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        return "linked to a folder above"
    is_of_a_run = _RUN_FILE.fullmatch(path.name) or (is_dir and any(path.glob("*.safetensors")))
    is_packed = (is_dir or path.name == MANIFEST) and any((path if is_dir else path.parent).glob("train-*.npy"))
    is_marked = is_dir and any((path / name).exists() for name in ("train_config.json", "CACHEDIR.TAG", PACK_SCRATCH))
    if is_packed or is_marked or (is_of_a_run and (path.parent / "train_config.json").is_file()):
        return _OUTPUT
    return None


def _split_of(name: Path, is_strict: bool = False) -> str | None:
    """Find the split in the outermost path part with one of `datasets`' words, which must stand alone if strict."""
    for part in name.parts:
        part = re.sub("(?i)(h[eo]ld)[-_ ]?out", "heldout", part)
        words = part.split(".") if is_strict else re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)
        stems = {re.sub(r"(set|data|s)?[-_\d]*$", "", word.lower()) for word in words}
        if found := [split for split, names in _SPLITS.items() if stems.intersection(names.split("|"))]:
            return found[0]
    return None


def _of_split(names: list[Path], split: str, path: Path) -> list[Path]:
    """Select a split's files. `test` means the validation split if there is one, since runs select by evaluation."""
    if split == "all":
        return names
    tables = [name for name in names if extension(name) not in TEXT]  # text beside them is notes
    # Among many texts, night_train.txt is a story.
    is_strict = not tables and 2 * sum(bool(_split_of(name)) for name in names) <= len(names)
    by_split = defaultdict(list)
    for name in tables or names:
        by_split[_split_of(name, is_strict)].append(name)
    is_clear = by_split["train"] or not tables or len(names) - len(tables) <= max(3, len(tables))
    require(is_clear, f"{path} has many texts beside its tables; write {path}:all to read both, or a glob for one kind")
    return by_split["train"] or by_split[None] if split == "train" else by_split["validation"] or by_split["test"]


def listing(path: Path, split: str) -> tuple[list[Path], str]:
    """List a folder's or a glob's files for `train`, `test` or `all`, with a remark that names the others."""
    is_folder = path.is_dir()
    root = path if is_folder else Path(*itertools.takewhile(lambda part: not WILDCARD.search(part), path.parts))
    is_named = not is_folder and not WILDCARD.search(path.name)  # as in runs/*/samples.jsonl
    skipped: dict[str, set[Path]] = defaultdict(set)
    names = []

    @cache
    def skip_reason(name: Path) -> tuple[str, Path] | None:
        """Return why the path is skipped, and the outermost folder or the file that the reason applies to."""
        if not name.parts:
            return None
        why = _why_skipped(root / name)
        return skip_reason(name.parent) or ((why, name) if why and not (is_named and why == _OUTPUT) else None)

    for match in sorted(set(root.rglob("*") if is_folder else map(Path, glob.glob(str(path), recursive=True)))):
        name = match.relative_to(root)
        if is_folder and any(part.startswith(".") for part in name.parts):
            continue
        if cause := skip_reason(name):
            skipped[cause[0]].add(cause[1])
        elif match.is_file() and extension(match) in EXTENSIONS and (is_named or not _METADATA.fullmatch(match.name)):
            names.append(name)
        elif match.is_symlink() or not match.is_dir():
            skipped["that are no data files"].add(name)
    for state in (root / name for name in skipped.get("that are no data files", ()) if name.name == "state.json"):
        for shard in re.findall(r"data-\d+-of-\d+\.arrow", state.read_text(errors="replace")):  # from save_to_disk
            require((state.parent / shard).exists(), f"{state.parent / shard} is missing, though state.json lists it")
    found = _of_split(names, split, path)
    skipped[f"outside the {split} split, which {path}:all would read"] = set(names) - set(found)
    remarks = [f"skipped {len(others):,} {why} ({some(sorted(others))})" for why, others in skipped.items() if others]
    return [root / name for name in found], "; ".join(remarks)
