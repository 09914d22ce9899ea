"""From what a user types after --data to files, by split, and to their rows. What is left out is named."""

import difflib
import glob
import hashlib
import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path

from common.fingerprint import digest
from data_tools.rows import text_files
from data_tools.rows.row import Row, is_blank, say_once, some
from data_tools.rows.text_files import PLAIN, extension
from onepan.errors import UserError, require

EXTENSIONS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", *PLAIN)
MANIFEST, PACK_SCRATCH = "manifest.json", ".pack.partial"  # of packed data
_WILDCARD = re.compile(r"[*?\[]")

_OUTPUT = "of onepan's own output or a cache"
_SPLITS = {"test": "test|testing|eval|evaluation|heldout|holdout", "validation": "validation|valid|val|dev"}
_SPLITS |= {"train": "train|training"}
_METADATA = re.compile(
    r"(readme|licen[cs]e)(\..*)?|(dataset_(infos?|dict)|state|training_args)\.json|cache-\w+\.arrow|~\$.*",
    re.IGNORECASE,
)
_RUN_FILE = re.compile(  # this matters only where --out is the data's own folder
    r"(train_log|samples|eval_samples|step_rows)\.jsonl"
    r"|(.*config|.*\.index|tokenizer|special_tokens_map|added_tokens)\.json"
    r"|(vocab|chat_template)\..*|merges\.txt|(checkpoint|step)-.*|merged(-step-\d+)?|best|sampler|extras|wandb"
)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}(\[[\d%:-]*\])?")
_SPLIT = re.compile(r"(.*?)(?::(train|test|all))?", re.DOTALL)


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
    tables = [name for name in names if extension(name) not in PLAIN]  # text beside them is notes
    # Among many texts, night_train.txt is a story.
    is_strict = not tables and 2 * sum(bool(_split_of(name)) for name in names) <= len(names)
    by_split = defaultdict(list)
    for name in tables or names:
        by_split[_split_of(name, is_strict)].append(name)
    is_clear = by_split["train"] or not tables or len(names) - len(tables) <= max(3, len(tables))
    require(is_clear, f"{path} has many texts beside its tables; write {path}:all to read both, or a glob for one kind")
    return by_split["train"] or by_split[None] if split == "train" else by_split["validation"] or by_split["test"]


def _listing(path: Path, split: str) -> tuple[list[Path], str]:
    """List a folder's or a glob's files for `train`, `test` or `all`, with a remark that names the others."""
    is_folder = path.is_dir()
    root = path if is_folder else Path(*itertools.takewhile(lambda part: not _WILDCARD.search(part), path.parts))
    is_named = not is_folder and not _WILDCARD.search(path.name)  # as in runs/*/samples.jsonl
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


def _located(spec: str) -> tuple[Path, str | None]:
    """Return the spec's path, and any split that follows it."""
    name, split = (spec, None) if Path(spec).exists() else _SPLIT.fullmatch(spec).groups()  # type: ignore[union-attr]
    return Path(name).expanduser(), split


def _is_listed(spec: str) -> bool:
    """Return whether the spec is a folder or a glob."""
    path = _located(spec)[0]
    is_glob = _WILDCARD.search(spec) and not (":" in spec and _HUB_NAME.fullmatch(spec)) and not path.is_file()
    return path.is_dir() or (bool(is_glob) and not spec.startswith("hf:"))


def with_split(spec: str, split: str) -> str | None:
    """Return the spec for that split of a folder or a glob, if it has one and the user has named no other."""
    path, named = _located(spec)
    return f"{spec}:{split}" if not named and _is_listed(spec) and _listing(path, split)[0] else None


def for_evaluation(specs: Sequence[str]) -> list[str]:
    return [with_split(spec, "test") or spec for spec in specs]


def test_splits(specs: Sequence[str]) -> list[str]:
    """Return the test splits of the sources that also have a train split."""
    return [found for spec in specs if with_split(spec, "train") and (found := with_split(spec, "test"))]


def resolve(spec: str) -> Sequence[Path | str]:
    """List the files that a path, folder or glob names, in order, or else the name of a hub dataset."""
    path, split = _located(spec)
    if path.is_file():
        advice = f"end its name in one of {' '.join(EXTENSIONS)}, or save it as CSV or JSONL"
        require(extension(path) in EXTENSIONS, f"{spec}: its name does not give its format; {advice}")
        return [path]
    if _is_listed(spec):
        is_test_glob = not (split or path.is_dir() or with_split(spec, "train"))  # such as '*_test.csv'
        found, remark = _listing(path, "all" if is_test_glob else split or "train")
        problem = f"{spec} holds no data file" if path.is_dir() else f"{spec} matches no file"
        require(found, f"{problem}; {remark}" if remark else problem)
        if remark and split != "test":
            say_once(f"{spec}: {remark}")
        return found
    if not spec.startswith("hf:"):
        require(_HUB_NAME.fullmatch(spec) and extension(path) not in EXTENSIONS, f"{spec}: no such file or folder")
        here = [folder.name.lower() for folder in Path().glob("*/")]
        for near in difflib.get_close_matches(path.parts[0].lower(), here, cutoff=0.75):
            raise UserError(f"{spec}: no such file or folder, though there is {near}/. For the hub, write hf:{spec}")
    say_once(f"{spec} is read from the Hugging Face hub")
    return [spec.removeprefix("hf:")]


def items(specs: Sequence[str]) -> list[Path | str]:
    """List every file and hub dataset that the specs name. A wrong name fails here, before any reading."""
    return [item for spec in specs for item in resolve(spec)]


def file_digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def fingerprint(specs: Sequence[str]) -> str:
    """Hash the files' content, whatever they are called. A hub dataset counts by its name."""
    digests = [item.encode() if isinstance(item, str) else file_digest(item) for item in items(specs)]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def signature(spec: str, content: str = "", files: Sequence[Path | str] = ()) -> str:
    """Hash the source's `content_digest` with its files' names. While that stays, a row's place means the same row."""
    return digest([content or content_digest(spec), *map(str, files or resolve(spec))])


def content_digest(spec: str) -> str:
    """Hash all that the source's rows depend on, but not where its files are. A hub dataset is downloaded."""
    parts = []
    for item in resolve(spec):
        if isinstance(item, Path):
            parts.append(extension(item) + file_digest(item).hex())
        else:
            from data_tools.rows.arrow_rows import hub_dataset

            dataset = hub_dataset(item, download=True)
            parts += [str(dataset.split), *(file_digest(Path(file["filename"])).hex() for file in dataset.cache_files)]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def with_blanks(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """Read every row of a file or hub dataset, even blank ones. `columns` are names to find a header by."""
    if isinstance(item, Path) and extension(item) not in (".parquet", ".arrow"):
        return text_files.read(item, columns)
    from data_tools.rows import arrow_rows  # slow to import

    return arrow_rows.read_hub(item, download) if isinstance(item, str) else arrow_rows.read(item)


def read_one(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    return (row for row in with_blanks(item, columns, download) if not is_blank(row.original))


def read(specs: Sequence[str], columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """Yield the non-blank rows. A hub dataset is streamed, or with `download` stored, so that it works offline."""
    for item in items(specs):
        yield from read_one(item, columns, download)
