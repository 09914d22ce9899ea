"""From what a user types after --data to rows, each with the place it came from. The extension picks the reader."""

import difflib
import hashlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from data_tools.rows import csv_rows, folders, json_rows
from data_tools.rows.row import Row, is_blank, row_of, say_once
from data_tools.rows.text_files import Text, extension, open_text
from onepan.errors import UserError, require

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}(\[[\d%:-]*\])?")
_SPLIT = re.compile(r"(.*?)(?::(train|test|all))?", re.DOTALL)
_USUAL = ("messages", "conversations", "instruction", "prompt", "question", "text", "completion", "output", "answer")
_JSON_LINES = re.compile(r'([\[\s]*\{\s*"[^"\n]+":.*[}\]],?\s*(\n|\Z)){2}|\s*\[\s*\{\s*"[^"\n]+":')
_HEADER = re.compile(rf"[,;\t|]?({'|'.join(_USUAL)})([,;\t|]\w+)+\n", re.IGNORECASE)


def _located(spec: str) -> tuple[Path, str | None]:
    """Return the spec's path, and any split that follows it."""
    name, split = (spec, None) if Path(spec).exists() else _SPLIT.fullmatch(spec).groups()  # type: ignore[union-attr]
    return Path(name).expanduser(), split


def _is_listed(spec: str) -> bool:
    """Return whether the spec is a folder or a glob."""
    path = _located(spec)[0]
    is_glob = folders.WILDCARD.search(spec) and not (":" in spec and _HUB_NAME.fullmatch(spec)) and not path.is_file()
    return path.is_dir() or (bool(is_glob) and not spec.startswith("hf:"))


def with_split(spec: str, split: str) -> str | None:
    """Return the spec for that split of a folder or a glob, if it has one and the user has named no other."""
    path, named = _located(spec)
    return f"{spec}:{split}" if not named and _is_listed(spec) and folders.listing(path, split)[0] else None


def for_evaluation(specs: Sequence[str]) -> list[str]:
    return [with_split(spec, "test") or spec for spec in specs]


def test_splits(specs: Sequence[str]) -> list[str]:
    """Return the test splits of the sources that also have a train split."""
    return [found for spec in specs if with_split(spec, "train") and (found := with_split(spec, "test"))]


def resolve(spec: str) -> list[Path] | str:
    """Return the files that a path, folder or glob names, in order, or else the name of a hub dataset."""
    path, split = _located(spec)
    if path.is_file():
        advice = f"end its name in one of {' '.join(folders.EXTENSIONS)}, or save it as CSV or JSONL"
        require(extension(path) in folders.EXTENSIONS, f"{spec}: its name does not give its format; {advice}")
        return [path]
    if _is_listed(spec):
        is_test_glob = not (split or path.is_dir() or with_split(spec, "train"))  # such as '*_test.csv'
        found, remark = folders.listing(path, "all" if is_test_glob else split or "train")
        require(
            found, f"{spec} {'holds no data' if path.is_dir() else 'matches no'} file" + f"; {remark}" * bool(remark)
        )
        if remark and split != "test":
            say_once(f"{spec}: {remark}")
        return found
    if not spec.startswith("hf:"):
        require(
            _HUB_NAME.fullmatch(spec) and extension(path) not in folders.EXTENSIONS, f"{spec}: no such file or folder"
        )
        here = [folder.name.lower() for folder in Path().glob("*/")]
        for near in difflib.get_close_matches(path.parts[0].lower(), here, cutoff=0.75):
            raise UserError(f"{spec}: no such file or folder, though there is {near}/. For the hub, write hf:{spec}")
    say_once(f"{spec} is read from the Hugging Face hub")
    return spec.removeprefix("hf:")


def items(specs: Sequence[str]) -> list[Path | str]:
    """List every file and hub dataset that the specs name. A wrong name fails here, before any reading."""
    found = [resolve(spec) for spec in specs]
    return [item for one in found for item in ([one] if isinstance(one, str) else one)]


def file_digest(path: Path) -> bytes:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def fingerprint(specs: Sequence[str]) -> str:
    """Hash the files' content, whatever they are called. A hub dataset counts by its name."""
    digests = [item.encode() if isinstance(item, str) else file_digest(item) for item in items(specs)]
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def content_digest(spec: str) -> str:
    """Hash all that the source's rows depend on, but not where its files are. A hub dataset is downloaded."""
    found = resolve(spec)
    if isinstance(found, str):
        from data_tools.rows.arrow_rows import hub_dataset

        dataset = hub_dataset(found, download=True)
        parts = [str(dataset.split), *(file_digest(Path(entry["filename"])).hex() for entry in dataset.cache_files)]
    else:
        parts = [extension(path) + file_digest(path).hex() for path in found]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:32]


def require_prose(path: Path, start: str) -> None:
    """Refuse a table that is called .txt, which would be trained with its braces or its header."""
    if extension(path) == ".txt" and (_JSON_LINES.match(start) or _HEADER.match(start)):
        raise UserError(f"{path} begins like a table; call it .jsonl or .csv, or else .text if it is to be plain text")


def _lines(text: Text, columns: Collection[str]) -> Iterator[Row]:
    lines = text.lines()
    start = list(itertools.islice(lines, 3))
    require_prose(text.path, "".join(start))
    for number, line in enumerate(itertools.chain(start, lines), 1):
        yield row_of(f"{text.path}, line {number}", line.rstrip("\n"), "text")


def with_blanks(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """Yield every row of a file or hub dataset, even blank ones. `columns` are names to find a header by."""
    if isinstance(item, str) or extension(item) in (".parquet", ".arrow"):
        from data_tools.rows import arrow_rows  # slow to import

        yield from arrow_rows.read_hub(item, download) if isinstance(item, str) else arrow_rows.read(item)
        return
    readers = dict.fromkeys(folders.TEXT, _lines) | dict.fromkeys((".csv", ".tsv"), csv_rows.read)
    with open_text(item) as text:
        for row in readers.get(extension(item), json_rows.read)(text, {*(columns or _USUAL)}):
            row.note(*text.notes)
            yield row


def read_one(item: Path | str, columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    return (row for row in with_blanks(item, columns, download) if not is_blank(row.original))


def read(specs: Sequence[str], columns: Collection[str] = (), download: bool = False) -> Iterator[Row]:
    """Yield the non-blank rows. A hub dataset is streamed, or with `download` stored, so that it works offline."""
    for item in items(specs):
        yield from read_one(item, columns, download)
