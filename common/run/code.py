"""The code that made a run: digests for a later start to compare, and a copy in <out>/source."""

import sys
from pathlib import Path
from typing import Any

from common import credentials, files
from common.errors import author_of
from common.fingerprint import digest

FOLDER = "source"
_COMMON = Path(__file__).parents[1]


def _file(module: object) -> Path:
    return Path(getattr(module, "__file__", None) or "")


def _sources(cfg: object) -> list[Path]:
    """The file that defines the flags, and then the user's script and the modules beside them that are loaded."""
    recipe, script = _file(sys.modules.get(type(cfg).__module__)), _file(sys.modules["__main__"])
    roots = [path for path in (recipe, script) if author_of(str(path)) == "user" and not _is_shipped(path)]
    folders = {path.parent for path in roots if path.is_file()}
    beside = {folder / f"{name.replace('.', '/')}.py" for name in list(sys.modules) for folder in folders}
    loaded = beside.intersection(map(_file, list(sys.modules.values())))
    found = [recipe, *roots, *sorted(path for path in loaded if author_of(str(path)) == "user")]
    return [path for path in dict.fromkeys(found) if path.is_file()]  # a notebook has none


def _is_shipped(path: Path) -> bool:
    return path.resolve().parent == _COMMON.parent / "recipes"


def digests(cfg: object) -> dict[str, Any]:
    """`onepan` is of the shared code. If it changes along with a recipe of onepan's own, that is an upgrade."""
    paths = _sources(cfg)
    recipe, *others = [digest(path.read_bytes().hex()) for path in paths] or [""]
    shared = digest([path.read_bytes().hex() for path in sorted(_COMMON.rglob("*.py"))])
    modules = {path.name: value for path, value in zip(paths[1:], others)}
    return {"recipe_file": recipe, "modules": modules, "onepan": shared if paths and _is_shipped(paths[0]) else None}


def keep(cfg: object, out: Path, step: int) -> None:
    """An earlier version of a file stays too, under the last step that it made."""
    for path in _sources(cfg):
        text, kept = credentials.hidden(path.read_text("utf-8", "replace")).encode(), out / FOLDER / path.name
        kept.parent.mkdir(exist_ok=True)
        if step and kept.exists() and kept.read_bytes() != text:
            kept.replace(kept.with_stem(f"{kept.stem}-until-step-{step}"))
        files.write_bytes(kept, text)
