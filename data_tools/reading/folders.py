"""Which files of a folder or a glob are data. What is left out is named, and so is what looks out of place."""

import glob
import itertools
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from common.errors import UserError
from data_tools.reading import outputs
from data_tools.reading.formats import KINDS, kind
from data_tools.reading.notices import say_once, some

WILDCARD = re.compile(r"[*?\[]")
_README = re.compile(r"(readme|licen[cs]e)(\..*)?", re.IGNORECASE)
_METADATA = re.compile(r"dataset_(infos?|dict)\.json", re.IGNORECASE)
_DOCUMENTATION = re.compile(
    r"(readme|licen[cs]e)[_-].*|(datasheet|data(set)?[_-]?card|changelog|contributing|code_of_conduct|citation"
    r"|notice|copying|authors)(\..*)?",
    re.IGNORECASE,
)
_HELD_OUT = re.compile(r"(test(s|ing)?|val|valid|validation|dev|eval|evaluation|heldout|holdout)(set|data)?")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def _names_held_out(name: str) -> bool:
    return any(_HELD_OUT.fullmatch(word.lower()) for word in _WORD.findall(name))


def _is_table(path: Path) -> bool:
    return kind(path) not in ("text", None)


class _Listing:
    """The files at and below `root`, which is the folder, or the part of the glob before its first wildcard."""

    def __init__(self, spec: Path, root: Path) -> None:
        self.spec = spec
        self.root = root
        self.skipped: dict[str, set[Path]] = defaultdict(set)  # by the reason
        self._own_names = outputs.own_names(root)
        self._is_output = cache(outputs.is_output)
        self._described = cache(outputs.json_object)

    def _folders(self, top: Path) -> Iterator[Path]:
        """`top` and every folder below it, once. Links wait, so that a folder goes by its own name if it can."""
        seen = set(top.resolve().parents)
        waiting = deque([top])
        while waiting:
            folder = waiting.popleft()
            if folder.resolve() in seen:
                self.skipped["linked in a loop or to what is read already"].add(folder)
                continue
            seen.add(folder.resolve())
            try:
                inside = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
            except OSError:
                self.skipped["that cannot be opened"].add(folder)
                continue
            yield folder
            for path in filter(os.path.isdir, inside):
                if path.is_symlink():
                    waiting.append(path)
                else:
                    waiting.appendleft(path)

    def expand(self, folder: Path, pattern: tuple[str, ...]) -> Iterator[Path]:
        """As `glob` does, whose own ** would go round a loop of links."""
        first, rest = pattern[0], pattern[1:]
        if first == "**":
            for below in self._folders(folder):
                yield from self.expand(below, rest or ("*",))
            return
        for name in glob.glob(first, root_dir=folder):
            if not rest:
                yield folder / name
            elif os.path.isdir(folder / name):
                yield from self.expand(folder / name, rest)

    def _saved_files(self, folder: Path) -> list[str] | None:
        """The data files of a dataset that `save_to_disk` has written to this folder."""
        entries = self._described(folder / "state.json").get("_data_files")
        if not isinstance(entries, list):
            return None
        return [entry.get("filename", "") for entry in entries if isinstance(entry, dict)]

    def _is_metadata(self, path: Path) -> bool:
        is_state = path.name == "state.json" and self._saved_files(path.parent) is not None
        return is_state or bool(_METADATA.fullmatch(path.name))

    def _excluded(self, path: Path) -> tuple[str, Path] | None:
        """Why the folders that a file is in rule it out, and the file or folder to name for that."""
        folder = self.root
        for name in path.relative_to(self.root).parts:
            child = folder / name
            is_own = folder == self.root and name in self._own_names
            if is_own or (child != path and self._is_output(child)):
                return "of onepan's own output or a cache", child
            splits = self._described(folder / "dataset_dict.json").get("splits")
            if isinstance(splits, list) and name in splits and name != "train":
                return "of the splits other than train", child
            folder = child
        return None

    def _fault(self, path: Path, is_glob: bool) -> str | None:
        if not os.path.isfile(path):
            return "with a broken link" if path.is_symlink() else "of no ordinary file"
        saved = self._saved_files(path.parent)
        if saved is not None and path.name not in saved:
            return "beside a saved dataset and not part of it"
        if _README.fullmatch(path.name) or path.name.startswith("~$"):
            return "named like a README, a licence or a lock"
        if not is_glob and not kind(path):
            return "without a data file's extension"
        return None

    def _note_unread_folders(self, folders: list[Path], matches: list[Path]) -> None:
        """A glob takes files only."""
        entered = {parent for path in matches for parent in path.parents}
        named = set().union(*self.skipped.values())
        for folder in folders:
            if folder not in entered and folder not in named and not self._is_output(folder):
                self.skipped["of the folders that it matches"].add(folder)

    def files(self, pattern: tuple[str, ...], is_glob: bool) -> list[Path]:
        matches = sorted(set(self.expand(self.root, pattern)))
        only_readmes = is_glob and all(_README.fullmatch(path.name) for path in matches)
        found, folders = [], []
        for path in matches:
            is_readme = _README.fullmatch(path.name) and not _is_table(path)
            if excluded := self._excluded(path):
                self.skipped[excluded[0]].add(excluded[1])
            elif os.path.isdir(path):
                folders.append(path)
            elif self._is_metadata(path) or (is_readme and not is_glob):
                continue
            elif only_readmes and os.path.isfile(path):
                found.append(path)
            elif fault := self._fault(path, is_glob):
                self.skipped[fault].add(path)
            else:
                found.append(path)
        if is_glob and "**" not in pattern:
            self._note_unread_folders(folders, matches)
        self._report(found, "matches no file" if is_glob else f"holds no data file ({' '.join(KINDS)})")
        return found

    def _some(self, paths: list[Path]) -> str:
        return some([path.relative_to(self.root) for path in paths])

    def _report(self, found: list[Path], if_none: str) -> None:
        reasons = sorted(self.skipped.items())
        skipped = "; ".join(f"skipped {len(paths):,} {why} ({self._some(sorted(paths))})" for why, paths in reasons)
        if not found:
            raise UserError(f"{self.spec} {if_none}; {skipped}" if skipped else f"{self.spec} {if_none}")
        if skipped:
            say_once(f"{self.spec}: {skipped}")

        held_out = [path for path in found if _names_held_out(str(path.relative_to(self.root)))]
        typed = self.spec.parts[max(0, len(self.root.parts) - 1) :]
        is_asked_for = held_out == found and any(map(_names_held_out, typed))
        if held_out and not is_asked_for:
            self._warn(held_out, "named like test or validation data")
        has_tables = any(map(_is_table, found))
        prose = [path for path in found if kind(path) == "text" or _DOCUMENTATION.fullmatch(path.name)]
        if has_tables and prose:
            self._warn(prose, "of plain text beside its tables")
        elif documentation := [path for path in prose if _DOCUMENTATION.fullmatch(path.name)]:
            self._warn(documentation, "named like documentation")

    def _warn(self, paths: list[Path], what: str) -> None:
        files = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
        say_once(f"warning: {self.spec} is read whole, with {files} {what} ({self._some(paths)})")


def in_folder(folder: Path) -> list[Path]:
    return _Listing(folder, folder).files(("**",), is_glob=False)


def matching(pattern: Path) -> list[Path]:
    fixed = list(itertools.takewhile(lambda part: not WILDCARD.search(part), pattern.parts))
    return _Listing(pattern, Path(*fixed)).files(pattern.parts[len(fixed) :], is_glob=True)
