"""The run that --out holds already, for what has to know of it before a `Run` exists: the flags and the model."""

import json
import re
from pathlib import Path
from typing import Any

from common.errors import UserError, require

Record = dict[str, Any]  # what CONFIG holds

FORMAT = 2
CONFIG, DONE, LOG, STATE = "train_config.json", "DONE", "train_log.jsonl", "state.json"


def read(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged or not from onepan; choose another --out") from None


def checkpoints(out: Path) -> list[tuple[int, Path]]:
    """Their steps and folders, newest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in out.glob("checkpoint-*/")]
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def record_in(out: Path) -> Record | None:
    """That of the run in the folder, if it has made an update. One that has not is simply replaced."""
    if not (out / CONFIG).is_file():
        return None
    record = read(out / CONFIG)
    require("fingerprints" in record, f"--out {out} holds a run that is not from onepan")
    require(record["format"] <= FORMAT, f"--out {out} was written by a newer onepan")
    has_logged = (out / LOG).exists() and re.search(rb'"step": [1-9]', (out / LOG).read_bytes())
    return record if has_logged or (out / DONE).exists() or any(step for step, _ in checkpoints(out)) else None
