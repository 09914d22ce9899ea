"""Whose folder --out is: free, this run's to resume, finished, or another's and refused."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.errors import UserError, require
from common.flags import spelled
from common.run import log, store

FORMAT = 2
CONFIG, DONE = "train_config.json", "DONE"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", "merged", "extras")
_RECORDS = ("curves.png", DONE, log.LOG, log.SAMPLES)

Record = dict[str, Any]  # what CONFIG holds


class Claim(NamedTuple):
    finished: bool
    run_id: str
    saved: dict[str, Any] | None  # the state of the checkpoint to resume from


def _read(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged or not from onepan; choose another --out") from None


def _changes(before: Record, now: Record, may_change: Collection[str]) -> list[str]:
    changes = [f"it was made by {before['recipe']}"] if before["recipe"] != now["recipe"] else []
    old, new = before["fingerprints"], now["fingerprints"]
    for name in old | new if before["format"] > 1 else old:  # format 1 has none for the values of examples
        if old.get(name) != new.get(name):
            numbers = f"was {old.get(name)}, now {new.get(name)}"
            how = numbers if isinstance(old.get(name), int) else "has other content"
            changes.append(f"{spelled(name.partition('.')[0])} {how}")
    for name, value in before["settings"].items():
        if name not in may_change and now["settings"].get(name, value) != value:
            changes.append(f"{spelled(name)} was {value}, now {now['settings'][name]}")
    return changes


def claim(out: Path, record: Record, may_change: Collection[str]) -> Claim:
    """Unless the run there is finished, `record` becomes the folder's CONFIG."""
    saved = None
    if not (out / CONFIG).exists():
        taken = [path.name for pattern in (*_OUTPUTS, *_RECORDS) for path in out.glob(pattern)]
        require(not taken, f"--out {out} holds files that a run would overwrite ({', '.join(taken[:3])})")
    else:
        before, is_done = _read(out / CONFIG), (out / DONE).exists()
        require("fingerprints" in before, f"--out {out} holds a run that is not from onepan")
        require(before["format"] <= FORMAT, f"--out {out} was written by a newer onepan")
        trained = any(line["step"] for line in log.read(out / log.LOG))
        if trained or is_done or any(out.glob("checkpoint-*")):  # else there is nothing to protect
            changes = _changes(before, record, may_change)
            require(not changes, f"--out {out} holds another run: {'; '.join(changes[:4])}. Choose another --out")
            record = record | {"id": before["id"]}
        if is_done and record["steps"] <= before["steps"]:
            return Claim(True, record["id"], None)
        saved = store.newest(out)
        require(saved or not is_done, f"{out} has no checkpoint left to extend; pass it as --model")
        reached = saved["step"] if saved else 0
        require(reached <= record["steps"], f"{out} is at step {reached}, past this --max-steps or --epochs")
    (out / DONE).unlink(missing_ok=True)
    files.write_json(out / CONFIG, record)
    return Claim(False, record["id"], saved)
