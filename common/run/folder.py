"""Whose folder --out is: free, this run's to resume, finished, or another's and refused."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import card, store
from common.console import say
from common.credentials import hidden
from common.models import kept_base
from common.run import best, changes, log
from common.run.changes import Change
from common.run.record import SOURCE
from common.stored_run import CONFIG, DONE, LOG, Record, checkpoints, read, record_in
from common.world import join
from onepan import files
from onepan.errors import UserError, require

MERGED = "merged"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", MERGED, "extras")
_EXPORTED = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "modeling_*.py", "configuration_*.py")
_LINKED = ".linked"  # marks a folder as ours
_OURS = ["config.json", "generation_config.json", "adapter_config.json", "chat_template.jinja", _LINKED]
_OURS += ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "*processor_config.json", "seminat_config.json"]
_OURS += ["model.safetensors*", "model-?????-of-?????.safetensors", "adapter_model.safetensors", "seminat.safetensors"]
_OURS += [MERGED, f"{MERGED}-step-*/", "step[-_][0-9]*/", "final/", "extras/*.safetensors", "extras/*/", "extras/"]
_RECORDS = ("curves.png", DONE, LOG, log.SAMPLES, log.EVAL_SAMPLES)


class Rules(NamedTuple):
    """What the flags say about a resume."""

    defaults: Record
    may_change: Collection[str]
    shape_export: set[str]
    allowed: Collection[str]


class Claim(NamedTuple):
    finished: bool
    record: Record  # for CONFIG
    saved: dict[str, Any] | None = None  # the state of the checkpoint to resume from
    changes: tuple[Change, ...] = ()  # in spite of which it resumes
    replaces_run: bool = False  # by --overwrite


def _run_around(out: Path) -> Path | None:
    """If this is a first phase, the run that has started from its export."""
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
    """The record of the run in the folder, if it has come far enough to be protected."""
    if not (out / CONFIG).exists():
        taken = [path.name for pattern in (*_OUTPUTS, *_RECORDS) for path in out.glob(pattern)]
        require(not taken, f"--out {out} holds files that a run would overwrite ({', '.join(taken[:3])})")
    before = record_in(out)
    return before and hidden(before)  # older records hold credentials


def _is_overwritten(out: Path, before: Record, now: Record, found: list[Change]) -> bool:
    """A job that is queued again has --overwrite too, and must not lose what it has done."""
    is_done = ((_run_around(out) or out) / DONE).exists()
    is_this_command = before["settings"] == now["settings"] and not found
    if not now["settings"].get("overwrite") or (is_this_command and not is_done):
        return False
    for name in now["fingerprints"].keys() & now["settings"].keys():
        path = Path(str(now["settings"][name])).resolve()
        is_inside = path == out.resolve() or (path.parent == out.resolve() and not (path / CONFIG).exists())
        require(not (is_inside and path.is_dir()), f"--overwrite would delete --{name} {now['settings'][name]}")
    return True


def claim(out: Path, record: Record, rules: Rules) -> Claim:
    """All ranks call this, with the same record. It changes nothing in the folder."""
    world = join()
    before, is_done = world.on_main(lambda: (_earlier(out), (out / DONE).exists()))
    if not before:
        return Claim(False, record)
    found = changes.between(before, record, rules.defaults, rules.may_change)
    if world.on_main(lambda: _is_overwritten(out, before, record, found)):
        return Claim(False, record, replaces_run=True)
    refusal = changes.refusal(found, rules.allowed)
    require(not refusal, f"--out {out} holds another run: {refusal}")
    only_exports = is_done and record["steps"] <= before["steps"]
    if only_exports and not world.on_main(lambda: _wants_export(out, before, record, rules.shape_export)):
        edits = "; ".join(change.text for change in found if change.is_edit)
        require(not edits, f"--out {out} is finished, but {edits}. Choose another --out, or add --overwrite")
        return Claim(True, before)
    saved = store.newest(out, world, model_only=[world.on_main(lambda: last_step(out))] if only_exports else [])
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


def last_step(out: Path) -> int:
    return max((line["step"] for line in log.read(out / LOG)), default=0)


def _clear_export(folder: Path) -> None:
    for path in [path for pattern in _OURS for path in folder.glob(pattern)]:
        if path.is_dir():
            _clear_export(path)
            with suppress(OSError):  # someone's own files are in it
                path.rmdir()
        else:
            path.unlink(missing_ok=True)
    if card.may_replace(folder):
        (folder / card.NAME).unlink(missing_ok=True)


def clear(out: Path) -> None:
    """Delete the run. Files that onepan does not write stay."""
    (out / DONE).unlink(missing_ok=True)
    for _, checkpoint in checkpoints(out):
        store.remove(checkpoint)
    if best.linked_step(out) is not None:
        (out / best.LINK).unlink()
    kept_base.remove(out)
    _clear_export(out)
    for path in [*(out / name for name in _RECORDS), *out.glob(f"{SOURCE}/*-until-step-*.py")]:
        path.unlink(missing_ok=True)


def link_export(export: Path, other: Path) -> None:
    """Hard links, so that each folder stays whole if the other is moved or removed."""
    if any(other.glob("*")) and not (other / _LINKED).exists():
        return say(f"warning: {other} is not from this run, and stays as it is")
    other.mkdir(exist_ok=True)
    (other / _LINKED).touch()
    with files.staged(other) as partial:
        for path in {path for pattern in _EXPORTED for path in export.glob(pattern)} - {export / CONFIG}:
            files.link(path, partial / path.name)


def retire_merged(out: Path, step: int) -> None:
    """Call before training on from `step`, since the next export need not write a merged model."""
    if (out / MERGED).is_dir() and not (out / f"{MERGED}-step-{step}").exists():
        (out / MERGED).rename(out / f"{MERGED}-step-{step}")
        say(f"{out / MERGED} is now {MERGED}-step-{step}, since training goes on")
