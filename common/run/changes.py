"""How a command differs from the run that it would resume."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from common.flags import spelled

Record = dict[str, Any]  # what train_config.json holds


class Change(NamedTuple):
    name: str  # of the flag, for --allow-change; empty for a change that needs no leave
    text: str


def _recipe(before: Record, now: Record) -> Iterator[Change]:
    if before["recipe"] != now["recipe"]:
        yield Change("recipe", f"it was made by {before['recipe']}")
    elif before.get("recipe_file", now["recipe_file"]) != now["recipe_file"]:
        yield Change("", "the recipe's file has changed")


def _input(name: str, before: Record, now: Record) -> Change:
    """For a fingerprint that differs."""
    flag = name.partition(".")[0]
    old, new = before["fingerprints"].get(name), now["fingerprints"].get(name)
    old_files, new_files = (record.get("files", {}).get(flag) for record in (before, now))
    if isinstance(old, int):
        return Change(flag, f"{spelled(flag)} was {old}, now {new}")
    if old_files and old_files == new_files:
        return Change("", f"{spelled(flag)} is the same, but now gives other examples, and perhaps another split")
    if flag in ("data", "eval_data") and not old_files:
        return Change(
            flag, f"{spelled(flag)} has other content, or this version of onepan encodes its rows differently"
        )
    return Change(flag, f"{spelled(flag)} has other content")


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
    """A flag that the run did not know behaved as its default does."""
    for name, value in now["settings"].items():
        old = before["settings"].get(name, defaults.get(name))
        if name not in may_change and old != value:
            yield Change(name, f"{spelled(name)} was {old}, now {value}")


def between(before: Record, now: Record, defaults: Record, may_change: Collection[str]) -> list[Change]:
    found = [*_recipe(before, now), *_inputs(before, now), *_settings(before, now, defaults, may_change)]
    return list(dict.fromkeys(found))


def refusal(changes: list[Change], allowed: Collection[str]) -> str | None:
    """Why the run cannot go on, with the way to go on all the same."""
    names = {name.lstrip("-").replace("-", "_") for name in allowed}
    refused = [change for change in changes if change.name and change.name not in names]
    if not refused:
        return None
    causes = "; ".join(change.text for change in refused[:4])
    needed = " ".join(dict.fromkeys(change.name.replace("_", "-") for change in changes if change.name))
    return f"{causes}. Choose another --out, or resume all the same with --allow-change {needed}"
