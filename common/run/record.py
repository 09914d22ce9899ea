"""What train_config.json says of a run: its command, its settings and the fingerprints of its inputs."""

import dataclasses
import json
import sys
import uuid
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import cli
from common.fingerprint import Fingerprint, digest
from common.flags import RunFlags
from common.run import folder
from common.run.changes import Record
from common.schedule import Plan
from common.world import join

_LIBRARIES = ("torch", "transformers", "peft", "deepspeed")


def _as_stored(values: dict[str, Any]) -> Record:
    return dict(json.loads(json.dumps(values, default=str)))


def defaults(cfg: RunFlags) -> Record:
    found = {}
    for field in dataclasses.fields(cfg):
        if field.default is not dataclasses.MISSING:
            found[field.name] = field.default
        elif field.default_factory is not dataclasses.MISSING:
            found[field.name] = field.default_factory()
    return _as_stored(found)


def _recipe_file(cfg: RunFlags) -> str:
    """A digest of the file that defines the flags. A notebook has none."""
    path = Path(getattr(sys.modules.get(type(cfg).__module__), "__file__", None) or "")
    return digest(path.read_bytes().hex()) if path.is_file() else ""


def _given(settings: Record) -> Record:
    """The flags that the recipe has changed, as it got them. --config has to start from those."""
    given = _as_stored(cli.given)
    is_this_command = given.keys() == settings.keys()
    return {name: value for name, value in given.items() if is_this_command and value != settings[name]}


def describe(recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> Record:
    detailed = {name: value for name, value in inputs.items() if isinstance(value, Fingerprint)}
    settings = _as_stored(dataclasses.asdict(cfg))
    return {
        "format": folder.FORMAT,
        "recipe": recipe,
        "recipe_file": _recipe_file(cfg),
        "command": cli.command(),
        "id": uuid.uuid4().hex[:12],
        "date": folder.start_date(Path(cfg.out)).isoformat(),
        "settings": settings,
        "given": _given(settings),
        "fingerprints": {**inputs, "global_batch": plan.batch},
        "parts": {name: value.parts for name, value in detailed.items() if value.parts},
        "files": {name: value.files for name, value in detailed.items() if value.files},
        "steps": plan.steps,
        "ranks": join().size,
        "versions": {name: metadata.version(name) for name in _LIBRARIES if find_spec(name)},
    }
