"""Whose folder --out is: free, this run's to resume, finished, or another's and refused."""

from pathlib import Path
from typing import Any, NamedTuple

from common.checkpoint import store
from common.credentials import hidden
from common.flags import RunFlags, defaults_of
from common.run import changes, log
from common.run.changes import Change
from common.stored_run import CONFIG, DONE, LOG, Record, read, record_in
from common.world import join
from onepan.errors import UserError, require

MERGED = "merged"
_OUTPUTS = ("*.safetensors", "*config.json", "tokenizer.json", "checkpoint-*", "step-*", MERGED, "extras")
RECORDS = ("curves.png", DONE, LOG, log.SAMPLES, log.EVAL_SAMPLES, log.ROWS)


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


def claim(cfg: RunFlags, record: Record) -> Claim:
    """Decide what to do with --out, and change nothing in it. All ranks call this, with the same record."""
    world, out = join(), Path(cfg.out)
    may_change = {name for name, rule in cfg.rules().items() if rule.may_change}
    shape_export = {name for name, rule in cfg.rules().items() if rule.shapes_export}
    before, is_done = world.on_main(lambda: (_earlier(out), (out / DONE).exists()))
    if not before:
        return Claim(False, record)
    found = changes.between(before, record, hidden(defaults_of(type(cfg))), may_change)
    if world.on_main(lambda: _is_overwritten(out, before, record, found)):
        return Claim(False, record, replaces_run=True)
    refusal = changes.refusal(found, cfg.allow_change)
    require(not refusal, f"--out {out} holds another run: {refusal}")
    only_exports = is_done and record["steps"] <= before["steps"]
    if only_exports and not world.on_main(lambda: _wants_export(out, before, record, shape_export)):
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
