"""What train_config.json says of a run: its command, its settings and the fingerprints of its inputs."""

import dataclasses
import json
import uuid
from collections.abc import Mapping
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from common import cli
from common.credentials import hidden
from common.fingerprint import Fingerprint
from common.flags import RunFlags
from common.run import code, folder
from common.schedule import Plan
from common.stored_run import FORMAT, Record
from common.world import join

_LIBRARIES = ("torch", "transformers", "peft", "deepspeed")


def _as_stored(values: dict[str, Any]) -> Record:
    return dict(hidden(json.loads(json.dumps(values, default=str))))


def _given(settings: Record) -> Record:
    """The flags that the recipe has changed, as it got them. --config has to start from those."""
    given = _as_stored(cli.given)
    is_this_command = given.keys() == settings.keys()
    return {name: value for name, value in given.items() if is_this_command and value != settings[name]}


def describe(recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> Record:
    detailed = {name: value for name, value in inputs.items() if isinstance(value, Fingerprint)}
    settings = _as_stored(dataclasses.asdict(cfg))
    return {
        "format": FORMAT,
        "lora_rules": 1,  # see adapters.py
        "recipe": recipe,
        **code.digests(cfg),
        "command": cli.command(),
        "id": uuid.uuid4().hex[:12],
        "date": folder.start_date(Path(cfg.out)).isoformat(),
        "settings": settings,
        "given": _given(settings),
        "fingerprints": {**inputs, "global_batch": plan.batch},
        "parts": {name: value.parts for name, value in detailed.items() if value.parts},
        "files": {name: value.files for name, value in detailed.items() if value.files},
        "notes": [value.note for value in detailed.values() if value.note],
        "steps": plan.steps,
        "ranks": join().size,
        "versions": {name: metadata.version(name) for name in _LIBRARIES if find_spec(name)},
    }
