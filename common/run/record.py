"""What a run records of itself: command, settings and fingerprints in train_config.json, and its code in source/."""

import os
import sys
import uuid
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common.credentials import hidden
from common.fingerprint import Fingerprint, digest
from common.flags import RunFlags, settings_of
from common.schedule import Plan
from common.stored_run import FORMAT, Record, keeps_old_data_rules, start_date
from common.world import join
from onepan import files
from onepan.errors import PACKAGES, author_of

SOURCE = "source"
_ROOT = Path(__file__).parents[2]
_LIBRARIES = ("torch", "transformers", "peft", "deepspeed")


def _file(module: object) -> Path:
    return Path(getattr(module, "__file__", None) or "")


def _imported_from(name: str, module: object) -> str:
    """Give the entry of sys.path in which the module of this name was found."""
    file = getattr(module, "__dict__", {}).get("__file__") or ""
    return os.path.normpath(file.removesuffix(f"{name.replace('.', '/')}.py"))


def _sources(cfg: object) -> list[Path]:
    """List the file that defines the flags, and then the user's script and the loaded modules beside them."""
    recipe, script = _file(sys.modules.get(type(cfg).__module__)), _file(sys.modules["__main__"])
    roots = [path for path in (recipe, script) if author_of(str(path)) == "user" and not _is_shipped(path)]
    folders = {str(path.parent) for path in roots if path.is_file()}
    loaded = {_file(module) for name, module in list(sys.modules.items()) if _imported_from(name, module) in folders}
    found = [recipe, *roots, *sorted(path for path in loaded if author_of(str(path)) == "user")]
    return [path for path in dict.fromkeys(found) if path.is_file()]  # a notebook has none


def _is_shipped(path: Path) -> bool:
    return path.resolve().parent == _ROOT / "recipes"


def _code_digests(cfg: object) -> dict[str, Any]:
    """Hash the code. `onepan` is the shared code's hash: if it changes with a shipped recipe, that is an upgrade."""
    paths = _sources(cfg)
    recipe, *others = [digest(path.read_bytes().hex()) for path in paths] or [""]
    shared = digest([path.read_bytes().hex() for name in PACKAGES for path in sorted((_ROOT / name).rglob("*.py"))])
    modules = {path.name: value for path, value in zip(paths[1:], others)}
    return {"recipe_file": recipe, "modules": modules, "onepan": shared if paths and _is_shipped(paths[0]) else None}


def keep_source(cfg: object, out: Path, step: int) -> None:
    """Copy the run's code to source/. An earlier version of a file stays too, named by the last step that it made."""
    for path in _sources(cfg):
        text, kept = hidden(path.read_text("utf-8", "replace")).encode(), out / SOURCE / path.name
        kept.parent.mkdir(exist_ok=True)
        if step and kept.exists() and kept.read_bytes() != text:
            kept.replace(kept.with_stem(f"{kept.stem}-until-step-{step}"))
        files.write_bytes(kept, text)


def _given(cfg: RunFlags, settings: Record) -> Record:
    """Return the flags that the recipe has changed, as it got them. --config has to start from those."""
    given = cfg.command_line.settings or {}
    return {name: value for name, value in given.items() if value != settings.get(name, value)}


def describe(recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> Record:
    detailed = {name: value for name, value in inputs.items() if isinstance(value, Fingerprint)}
    settings = hidden(settings_of(cfg))
    return {
        "format": FORMAT,
        "lora_rules": 1,  # see `lora_of` in models/model.py
        "data_rules": int(not keeps_old_data_rules(cfg)),
        "recipe": recipe,
        **_code_digests(cfg),
        "command": cfg.command_line.quoted(),
        "id": uuid.uuid4().hex[:12],
        "date": start_date(Path(cfg.out)).isoformat(),
        "settings": settings,
        "given": _given(cfg, settings),
        "fingerprints": {**inputs, "global_batch": plan.batch},
        "parts": {name: value.parts for name, value in detailed.items() if value.parts},
        "files": {name: value.files for name, value in detailed.items() if value.files},
        "notes": [value.note for value in detailed.values() if value.note],
        "steps": plan.steps,
        "ranks": join().size,
        "versions": {name: metadata.version(name) for name in _LIBRARIES if find_spec(name)},
    }
