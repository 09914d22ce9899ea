"""On a resume, a flag that is not typed takes the run's stored value, whatever its default is today."""

import argparse
import dataclasses
import enum
import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from common import credentials
from common.errors import require
from common.flags import defaults_of, spelled
from common.stored_run import Record, record_in

OF_ONE_START = ("allow_change", "overwrite")  # settings that a run records, but that nothing inherits
# Typing another value for the first means that the second, which would override it, is not wanted.
_REPLACES = {"epochs": "max_steps", "max_steps": "epochs", "batch_size": "global_batch", "grad_accum": "global_batch"}


def flags_of(record: Record) -> dict[str, Any]:
    """As the recipe got them, before it changed any."""
    flags = record["settings"] | record.get("given", {})
    return {name: value for name, value in flags.items() if name not in OF_ONE_START}


def inherited(config: type, words: Sequence[str], typed: Collection[str], alone: Any) -> dict[str, Any] | None:
    """The stored flags that are not typed, or None for a new run. `alone` is the command's Config, if whole."""
    from common.world import join

    early = argparse.Namespace()
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    finder.add_argument("--out", default=alone and alone.out)
    for name in _REPLACES:
        finder.add_argument(f"--{name}", type=float)
    with suppress(argparse.ArgumentError):  # the real parser will say what is wrong
        finder.parse_known_args(words, early)
    starts_afresh = alone.overwrite if alone else "--overwrite" in words
    if not early.out or starts_afresh or not (record := join().on_main(lambda: record_in(Path(early.out)))):
        return None
    stored = flags_of(record)
    replaced = [old for new, old in _REPLACES.items() if new in typed and getattr(early, new) != stored.get(new)]
    wanted = {name: value for name, value in stored.items() if name not in ("out", *typed, *replaced)}
    now = json.loads(json.dumps(vars(alone), default=str)) if alone else defaults_of(config)
    return _differing(wanted, config, now)


def _differing(stored: Mapping[str, Any], config: type, now: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for field in dataclasses.fields(config):
        name, value = field.name, stored.get(field.name)
        is_typable = field.init and not isinstance(value, dict) and not isinstance(field.default, enum.Enum)
        if name not in stored or not is_typable or (name in now and now[name] == value):
            continue
        if credentials.HIDDEN not in str(value):
            found[name] = value
        else:
            is_at_hand = credentials.hidden(now.get(name), name) == value  # as a default from the environment is
            require(is_at_hand, f"{spelled(name)} held a credential, which the run did not store; type it again")
    return found
