"""How a command differs from the run that it would resume."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from common.flags import spelled
from common.stored_run import Record

_OF_THE_SCHEDULE = {"lr", "schedule", "warmup_ratio", "lr_start", "lr_floor", "decay_ratio"}
_OF_THE_OPTIMIZER = _OF_THE_SCHEDULE | {"weight_decay", "betas", "eps", "max_grad_norm"}


class Change(NamedTuple):
    name: str  # of the flag, for --allow-change; empty for a change that needs no permission
    text: str
    is_edit: bool = False  # whether the user expects another result from it, though a resume accepts it
    keeps_best: bool = False  # whether later evaluations can still be compared with earlier ones


def _recipe(before: Record, now: Record) -> Iterator[Change]:
    if before["recipe"] != now["recipe"]:
        yield Change("recipe", f"it was made by {before['recipe']}")
        return
    if before.get("recipe_file", now["recipe_file"]) != now["recipe_file"]:
        is_upgrade = now["onepan"] and now["onepan"] != before.get("onepan")
        yield Change("", "the recipe's file has changed", is_edit=not is_upgrade, keeps_best=True)
    for name, value in now["modules"].items():
        if before.get("modules", {}).get(name, value) != value:
            yield Change("", f"{name} has changed", is_edit=True, keeps_best=True)
    for note in now["notes"]:
        yield Change("", note, is_edit=True, keeps_best=True)


def _input(name: str, before: Record, now: Record) -> Change:
    """Describe the change to an input whose fingerprint differs."""
    flag = name.partition(".")[0]
    old, new = before["fingerprints"].get(name), now["fingerprints"].get(name)
    old_files, new_files = (record.get("files", {}).get(flag) for record in (before, now))
    if isinstance(old, int):
        return Change(flag, f"{spelled(flag)} was {old}, now {new}", keeps_best=flag == "global_batch")
    if old_files and old_files == new_files:
        return Change("", f"{spelled(flag)} is the same, but now gives other examples, and perhaps another split")
    if flag in ("data", "eval_data") and not old_files:
        return Change(
            flag, f"{spelled(flag)} has other content, or this version of onepan encodes its rows differently"
        )
    has_own_held_out = flag == "data" and bool(now["settings"].get("eval_data"))
    return Change(flag, f"{spelled(flag)} has other content", keeps_best=has_own_held_out)


def _inputs(before: Record, now: Record) -> Iterator[Change]:
    old, new = before["fingerprints"], now["fingerprints"]
    for name in old | new if before["format"] > 1 else old:  # format 1 has none for the values of examples
        if old.get(name) != new.get(name):
            yield _input(name, before, now)
    for flag, old_parts in before.get("parts", {}).items():
        for part, value in now["parts"].get(flag, {}).items():
            if old_parts.get(part, value) != value:
                yield Change(flag, f"the {part} of {spelled(flag)} has changed")


def _settings(before: Record, now: Record, defaults: Record, may_change: Collection[str]) -> Iterator[Change]:
    """Yield the flags that have changed. A flag that the stored run did not know counts as having had its default."""
    for name, value in now["settings"].items():
        old = before["settings"].get(name, defaults.get(name))
        if name not in may_change and old != value:
            yield Change(name, f"{spelled(name)} was {old}, now {value}", keeps_best=name in _OF_THE_OPTIMIZER)
        elif name == "eval_max_batches" and old != value:  # it may change, but chooses the held-out blocks
            yield Change("", f"{spelled(name)} was {old}, now {value}")


def between(before: Record, now: Record, defaults: Record, may_change: Collection[str]) -> list[Change]:
    found = [*_recipe(before, now), *_inputs(before, now), *_settings(before, now, defaults, may_change)]
    return list(dict.fromkeys(found))


def refusal(changes: list[Change], allowed: Collection[str]) -> str | None:
    """Say why the run cannot resume, and how to go on all the same. Return None if it can."""
    names = {name.lstrip("-").replace("-", "_") for name in allowed}
    refused = [change for change in changes if change.name and change.name not in names]
    if not refused:
        return None
    causes = "; ".join(change.text for change in refused[:4])
    needed = " ".join(dict.fromkeys(change.name.replace("_", "-") for change in changes if change.name))
    return f"{causes}. Choose another --out, start afresh with --overwrite, or resume with --allow-change {needed}"
