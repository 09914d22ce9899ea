"""From what a user types after --data to files, or to the name of a hub dataset."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from common.errors import require
from data_tools.reading import folders
from data_tools.reading.formats import kind
from data_tools.reading.text_files import opened


def resolve(spec: str) -> list[Path] | str:
    """The files that a path, folder or glob names, in order; or the name of a hub dataset."""
    path = Path(spec).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return folders.in_folder(path)
    if folders.WILDCARD.search(spec) and not spec.startswith("hf:"):
        return folders.matching(path)
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*){0,2}", spec) and not kind(path) and not path.parent.is_dir()
    require(on_hub or spec.startswith("hf:"), f"{spec}: no such file or folder")
    return spec.removeprefix("hf:")


def file_digest(path: Path) -> bytes:
    with opened(path) as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def fingerprint(specs: Sequence[str]) -> str:
    """A digest of the files' content, whatever they are called. A hub dataset counts by its name."""
    digest = hashlib.sha256()
    for found in map(resolve, specs):
        if isinstance(found, str):
            digest.update(found.encode())
        else:
            digest.update(b"".join(map(file_digest, found)))
    return digest.hexdigest()[:16]
