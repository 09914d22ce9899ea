"""Whose folder --out is: free, this run's to resume, finished, or another's and refused."""

import json
import shutil
from collections.abc import Collection
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from common import files
from common.console import say
from common.errors import UserError, require
from common.run import changes, log, store
from common.run.changes import Change, Record
from common.world import join

FORMAT = 2
CONFIG, DONE, MERGED = "train_config.json", "DONE", "merged"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", MERGED, "extras")
_EXPORTED = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "modeling_*.py", "configuration_*.py")
_LINKED = ".linked"  # marks a folder as ours
_RECORDS = ("curves.png", DONE, log.LOG, log.SAMPLES, log.EVAL_SAMPLES)


class Rules(NamedTuple):
    """What the flags say about a resume."""

    defaults: Record
    may_change: Collection[str]
    shape_export: Collection[str]
    allowed: Collection[str]


class Claim(NamedTuple):
    finished: bool
    record: Record  # for CONFIG
    saved: dict[str, Any] | None = None  # the state of the checkpoint to resume from
    changes: tuple[Change, ...] = ()  # in spite of which it resumes


def _read(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged or not from onepan; choose another --out") from None


@cache
def _first_asked(out: Path) -> date:
    """So that a start which lasts past midnight has one date."""
    return date.today()


def start_date(out: Path) -> date:
    """The day on which the run in `out` began, or begins. Some chat templates put the date into every prompt."""
    path = out / CONFIG
    if not path.is_file():
        return _first_asked(out.absolute())
    stated = _read(path).get("date")
    return date.fromisoformat(stated) if stated else date.fromtimestamp(path.stat().st_mtime)


def _wants_export(out: Path, before: Record, now: Record, names: Collection[str]) -> bool:
    around = out.absolute().parent / CONFIG
    if around.exists() and Path(_read(around).get("settings", {}).get("model", "")).name == out.absolute().name:
        return False  # a first phase, from whose export the run around it has started
    lacks_merged = (out / "adapter_config.json").exists() and not (out / MERGED).exists()
    if "merge" in names and now["settings"].get("merge") and lacks_merged:
        return True
    return any(now["settings"].get(name) and now["settings"][name] != before["settings"].get(name) for name in names)


def _earlier(out: Path) -> Record | None:
    """The record of the run in the folder, if it has come far enough to be protected."""
    if not (out / CONFIG).exists():
        taken = [path.name for pattern in (*_OUTPUTS, *_RECORDS) for path in out.glob(pattern)]
        require(not taken, f"--out {out} holds files that a run would overwrite ({', '.join(taken[:3])})")
        return None
    before = _read(out / CONFIG)
    require("fingerprints" in before, f"--out {out} holds a run that is not from onepan")
    require(before["format"] <= FORMAT, f"--out {out} was written by a newer onepan")
    trained = any(line["step"] for line in log.read(out / log.LOG))
    return before if trained or (out / DONE).exists() or any(out.glob("checkpoint-*")) else None


def claim(out: Path, record: Record, rules: Rules) -> Claim:
    """All ranks call this, with the same record. It changes nothing in the folder."""
    world = join()
    before, is_done = world.on_main(lambda: (_earlier(out), (out / DONE).exists()))
    if not before:
        return Claim(False, record)
    found = changes.between(before, record, rules.defaults, rules.may_change)
    refusal = changes.refusal(found, rules.allowed)
    require(not refusal, f"--out {out} holds another run: {refusal}")
    is_extended = record["steps"] > before["steps"]
    if (
        is_done
        and not is_extended
        and not world.on_main(lambda: _wants_export(out, before, record, rules.shape_export))
    ):
        return Claim(True, before)
    saved = store.newest(out, world)
    reached = saved["step"] if saved else 0
    if is_done and is_extended:
        require(saved, f"{out} has no checkpoint left to extend; pass it as --model")
    elif is_done:
        require(saved, f"{out} has no checkpoint left to export from")
    require(reached <= record["steps"], f"{out} is at step {reached}, past this --max-steps or --epochs")
    history = before.get("changes", []) + [{"step": reached, "change": change.text} for change in found]
    return Claim(False, record | {"id": before["id"], "changes": history}, saved, tuple(found))


def link_export(export: Path, other: Path) -> None:
    """Hard links, so that each folder stays whole if the other is moved or removed."""
    if any(other.glob("*")) and not (other / _LINKED).exists():
        return say(f"warning: {other} is not from this run, and stays as it is")
    other.mkdir(exist_ok=True)
    (other / _LINKED).touch()
    with files.staged(other) as partial:
        for path in {path for pattern in _EXPORTED for path in export.glob(pattern)} - {export / CONFIG}:
            try:
                (partial / path.name).hardlink_to(path)
            except OSError:  # some cluster file systems have none
                shutil.copyfile(path, partial / path.name)


def retire_merged(out: Path, step: int) -> None:
    """Call before training on from `step`, since the next export need not write a merged model."""
    if (out / MERGED).is_dir() and not (out / f"{MERGED}-step-{step}").exists():
        (out / MERGED).rename(out / f"{MERGED}-step-{step}")
        say(f"{out / MERGED} is now {MERGED}-step-{step}, since training goes on")
