"""The data files of a folder or a glob. What is left out is named, and so is what looks out of place."""

import glob
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from common.errors import UserError
from data_tools.reading import not_data
from data_tools.reading.formats import KINDS, kind
from data_tools.reading.notices import say_once, some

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
    reasons = not_data.entries(folder)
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
    reasons = cache(not_data.entries)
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
