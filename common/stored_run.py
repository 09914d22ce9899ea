"""The run that --out holds already, and the flags that a resume takes from it where none are typed."""

import enum
import json
import re
from contextlib import suppress
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from common import credentials
from common.flags import Given, RunFlags, as_words, defaults_of, flag_fields, settings_of, spelled
from onepan.errors import UserError, require

Record = dict[str, Any]  # what CONFIG holds

FORMAT = 2
CONFIG, DONE, LOG, STATE = "train_config.json", "DONE", "train_log.jsonl", "state.json"

OF_ONE_START = ("allow_change", "overwrite")  # settings that a run records, but that nothing inherits
# Typing another value for the first means that the second, which would override it, is not wanted.
_REPLACES = {"epochs": "max_steps", "max_steps": "epochs", "batch_size": "global_batch", "grad_accum": "global_batch"}


def read(path: Path) -> Record:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError):
        raise UserError(f"{path} is damaged or not from onepan; choose another --out") from None


def record_of(folder: Path) -> Record:
    """Read the record of the run that this folder is, or is a checkpoint of. Any other folder has an empty one."""
    run = folder.resolve().parent if (folder / STATE).is_file() else folder
    return read(run / CONFIG) if (run / CONFIG).is_file() else {}


def checkpoints(out: Path) -> list[tuple[int, Path]]:
    """List the steps and folders of the checkpoints in `out`, newest first."""
    found = [(re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in out.glob("checkpoint-*/")]
    return sorted(((int(match[1]), path) for match, path in found if match), reverse=True)


def record_in(out: Path) -> Record | None:
    """Read the record of the run in `out`, if it has made an update. A run that has not is simply replaced."""
    if not (out / CONFIG).is_file():
        return None
    record = read(out / CONFIG)
    require("fingerprints" in record, f"--out {out} holds a run that is not from onepan")
    require(record["format"] <= FORMAT, f"--out {out} was written by a newer onepan")
    has_logged = (out / LOG).exists() and re.search(rb'"step": [1-9]', (out / LOG).read_bytes())
    return record if has_logged or (out / DONE).exists() or any(step for step, _ in checkpoints(out)) else None


def keeps_old_data_rules(cfg: RunFlags) -> bool:
    """Say whether --out holds a run that began without `data_rules`, and so keeps its examples and held-out split."""
    out = Path(cfg.out)
    record = record_in(out)
    if not record or record.get("data_rules"):
        return False
    is_queued_again = record["settings"].get("overwrite") and not (out / DONE).exists()
    return bool(not cfg.overwrite or is_queued_again)


@cache
def _first_asked(out: Path) -> date:
    """Return the date of the first call, so that a start which lasts past midnight has one date."""
    return date.today()


def start_date(out: Path) -> date:
    """Return the day on which the run in `out` began, or begins. Some chat templates put it into every prompt."""
    path = out / CONFIG
    if not path.is_file():
        return _first_asked(out.absolute())
    stated = read(path).get("date")
    return date.fromisoformat(stated) if stated else date.fromtimestamp(path.stat().st_mtime)


def flags_of(record: Record) -> dict[str, Any]:
    """Return the stored flags as the recipe got them, before it changed any."""
    flags = record["settings"] | record.get("given", {})
    return {name: value for name, value in flags.items() if name not in OF_ONE_START}


def _is_typed_anew(words: list[str], stored: object) -> bool:
    with suppress(ValueError):  # the parser will say what is wrong
        return list(map(float, words)) != [stored]
    return True


def inherited(config: type, given: Given, alone: Any) -> Given | None:
    """Return the stored flags that are not `given`, or None for a new run. `alone` is the given Config, if complete."""
    from common.world import join

    out = given["out"][0] if given.get("out") else alone and alone.out
    starts_afresh = alone.overwrite if alone else given.get("overwrite") == ["True"]
    if not out or starts_afresh or not (record := join().on_main(lambda: record_in(Path(out)))):
        return None
    stored, now, found = flags_of(record), settings_of(alone) if alone else defaults_of(config), {}
    replaced = [old for new, old in _REPLACES.items() if new in given and _is_typed_anew(given[new], stored.get(new))]
    for field in flag_fields(config):
        name, value = field.name, stored.get(field.name)
        is_wanted = name in stored and name not in ("out", *given, *replaced)
        is_typable = field.init and not isinstance(value, dict) and not isinstance(field.default, enum.Enum)
        if not (is_wanted and is_typable) or (name in now and now[name] == value):
            continue
        if credentials.HIDDEN not in str(value):
            found[name] = as_words(value)
        else:
            is_at_hand = credentials.hidden(now.get(name), name) == value  # as a default from the environment is
            require(is_at_hand, f"{spelled(name)} held a credential, which the run did not store; type it again")
    return found
