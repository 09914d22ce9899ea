"""Whose folder --out is: free, finished, this run's to resume, or, if the command differs, another's and refused."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import store
from common.credentials import hidden
from common.flags import RunFlags, defaults_of, spelled
from common.run import log
from common.stored_run import CONFIG, DONE, LOG, Record, read, record_in
from common.world import join
from onepan.errors import UserError, require

MERGED = "merged"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", MERGED, "extras")
RECORDS = ("curves.png", DONE, LOG, log.SAMPLES, log.EVAL_SAMPLES, log.ROWS)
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


def _settings(before: Record, now: Record, cfg: RunFlags) -> Iterator[Change]:
    """Yield the flags that have changed. A flag that the stored run did not know counts as having had its default."""
    defaults = hidden(defaults_of(type(cfg)))
    may_change = {name for name, rule in cfg.rules().items() if rule.may_change}
    for name, value in now["settings"].items():
        old = before["settings"].get(name, defaults.get(name))
        if name not in may_change and old != value:
            yield Change(name, f"{spelled(name)} was {old}, now {value}", keeps_best=name in _OF_THE_OPTIMIZER)
        elif name == "eval_max_batches" and old != value:  # it may change, but chooses the held-out blocks
            yield Change("", f"{spelled(name)} was {old}, now {value}")


def _require_allowed(changes: list[Change], cfg: RunFlags, is_finished: bool) -> None:
    allowed = {name.lstrip("-").replace("-", "_") for name in cfg.allow_change}
    refused = [change.text for change in changes if change.name and change.name not in allowed]
    needed = " ".join(dict.fromkeys(change.name.replace("_", "-") for change in changes if change.name))
    going_on = "extend it with more --max-steps or --epochs and" if is_finished else "resume with"
    advice = f"Choose another --out, start afresh with --overwrite, or {going_on} --allow-change {needed}"
    require(not refused, f"--out {cfg.out} holds another run: {'; '.join(refused[:4])}. {advice}")


class Claim(NamedTuple):
    finished: bool
    record: Record  # for CONFIG
    saved: dict[str, Any] | None = None  # the state of the checkpoint to resume from
    changes: tuple[Change, ...] = ()  # the changes in spite of which the run resumes
    replaces_run: bool = False  # by --overwrite


def _run_around(out: Path) -> Path | None:
    """Find the run in the parent folder, if `out` is a first phase and that run has started from its export."""
    around = out.absolute().parent
    model = read(around / CONFIG).get("settings", {}).get("model", "") if (around / CONFIG).exists() else ""
    return around if Path(model).name == out.absolute().name else None


def _wants_export(out: Path, before: Record, now: Record, names: set[str]) -> bool:
    if _run_around(out):
        return False
    lacks_merged = (out / "adapter_config.json").exists() and not (out / MERGED).exists()
    if "merge" in names and now["settings"].get("merge") and lacks_merged:
        return True
    return any(
        now["settings"][name] != before["settings"].get(name, now["settings"][name]) for name in names - {"merge"}
    )


def _earlier(out: Path) -> Record | None:
    """Read the record of the run in the folder, if it has come far enough to be protected."""
    if not (out / CONFIG).exists():
        taken = [path.name for pattern in (*_OUTPUTS, *RECORDS) for path in out.glob(pattern)]
        require(not taken, f"--out {out} holds files that a run would overwrite ({', '.join(taken[:3])})")
    before = record_in(out)
    return before and hidden(before)  # older records hold credentials


def _is_overwritten(out: Path, before: Record, now: Record, found: list[Change]) -> bool:
    """Say whether --overwrite replaces the run. A requeued job has that flag too, and must not lose its work."""
    is_done = ((_run_around(out) or out) / DONE).exists()
    is_this_command = before["settings"] == now["settings"] and not found
    if not now["settings"].get("overwrite") or (is_this_command and not is_done):
        return False
    for name in now["fingerprints"].keys() & now["settings"].keys():
        path = Path(str(now["settings"][name])).resolve()
        is_inside = path == out.resolve() or (path.parent == out.resolve() and not (path / CONFIG).exists())
        require(not (is_inside and path.is_dir()), f"--overwrite would delete --{name} {now['settings'][name]}")
    return True


def _last_step(out: Path) -> int:
    return max((line["step"] for line in log.lines_of(out / LOG)), default=0)


def claim(cfg: RunFlags, record: Record) -> Claim:
    """Decide what to do with --out, and change nothing in it. All ranks call this, with the same record."""
    world, out = join(), Path(cfg.out)
    shape_export = {name for name, rule in cfg.rules().items() if rule.shapes_export}
    before, is_done = world.on_main(lambda: (_earlier(out), (out / DONE).exists()))
    if not before:
        return Claim(False, record)
    found = list(dict.fromkeys([*_recipe(before, record), *_inputs(before, record), *_settings(before, record, cfg)]))
    if world.on_main(lambda: _is_overwritten(out, before, record, found)):
        return Claim(False, record, replaces_run=True)
    only_exports = is_done and record["steps"] <= before["steps"]
    _require_allowed(found, cfg, only_exports)
    if only_exports and not world.on_main(lambda: _wants_export(out, before, record, shape_export)):
        edits = "; ".join(change.text for change in found if change.is_edit)
        require(not edits, f"--out {out} is finished, but {edits}. Choose another --out, or add --overwrite")
        return Claim(True, before)
    saved = store.newest(out, world, model_only=[world.on_main(lambda: _last_step(out))] if only_exports else [])
    reached = saved["step"] if saved else 0
    if not saved and (is_done or world.on_main(lambda: store.has_weights(out))):
        raise UserError(
            f"{out} has no whole checkpoint left to {'export from' if only_exports else 'train on from'}. Pass it or "
            "one of its checkpoints as the --model of another --out, or start afresh with --overwrite"
        )
    require(reached <= record["steps"], f"{out} is at step {reached}, past this --max-steps or --epochs")
    history = before.get("changes", []) + [{"step": reached, "change": change.text} for change in found]
    lasting = {"id": before["id"], "changes": history, "lora_rules": before.get("lora_rules", 0)}
    return Claim(False, record | lasting, saved, tuple(found))
