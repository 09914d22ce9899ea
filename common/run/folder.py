"""The run's hold on --out: its lock and record, the files of the recipe's own, and clearing it for --overwrite."""

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from common import signals
from common.checkpoint import card, store
from common.console import say
from common.fingerprint import digest
from common.flags import RunFlags
from common.models import kept_base
from common.models.source import Source
from common.paths import lock_folder
from common.run import best, curves, log, record
from common.run.claim import MERGED, RECORDS, claim
from common.run.record import SOURCE
from common.schedule import Plan
from common.stored_run import CONFIG, DONE, LOG, Record, checkpoints
from common.world import join
from onepan import files
from onepan.errors import Failure

_EXPORTED = ("*.safetensors", "*.json", "*.jinja", "*.model", "merges.txt", "modeling_*.py", "configuration_*.py")
_LINKED = ".linked"  # marks a folder as ours
_OURS = ["config.json", "generation_config.json", "adapter_config.json", "chat_template.jinja", _LINKED]
_OURS += ["tokenizer.json", "tokenizer.model", "tokenizer_config.json", "*processor_config.json", "seminat_config.json"]
_OURS += ["model.safetensors*", "model-?????-of-?????.safetensors", "adapter_model.safetensors", "seminat.safetensors"]
_OURS += [MERGED, f"{MERGED}-step-*/", "step[-_][0-9]*/", "final/", "extras/*.safetensors", "extras/*/", "extras/"]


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
    for path in [*(out / name for name in RECORDS), *out.glob(f"{SOURCE}/*-until-step-*.py")]:
        path.unlink(missing_ok=True)


def link_export(export: Path, other: Path) -> None:
    """Hard-link an export into another folder, so that each stays whole if the other is moved or removed."""
    if any(other.glob("*")) and not (other / _LINKED).exists():
        return say(f"warning: {other} is not from this run, and stays as it is")
    other.mkdir(exist_ok=True)
    (other / _LINKED).touch()
    with files.staged(other) as partial:
        for path in {path for pattern in _EXPORTED for path in export.glob(pattern)} - {export / CONFIG}:
            files.link(path, partial / path.name)


class Folder:
    """Locks --out and claims it, or refuses it. All ranks make one, and call its methods together."""

    def __init__(self, recipe: str, cfg: RunFlags, plan: Plan, inputs: Mapping[str, str]) -> None:
        self.cfg, self.out, self.world = cfg, Path(cfg.out), join()
        self._lock: int | None = None

        def lock() -> Record:
            self._lock = lock_folder(self.out)
            return record.describe(recipe, cfg, plan, inputs)

        described = self.world.on_main(lock)
        self.code_fingerprint = digest([described["recipe_file"], described["modules"]])
        try:
            self.claim = claim(cfg, described)
        except Failure:
            self.close()
            raise
        if not (self.claim.finished or self.claim.saved or self.claim.replaces_run):  # those wait for the model to load
            self.world.on_main(lambda: files.write_json(self.out / CONFIG, self.claim.record))

    def prepare(self, step: int, is_over: bool) -> None:
        """Make the folder ready for the run to go on from this step."""

        def prepare() -> None:
            if self.claim.replaces_run:
                clear(self.out)
            (self.out / DONE).unlink(missing_ok=True)
            files.write_json(self.out / CONFIG, self.claim.record)
            record.keep_source(self.cfg, self.out, step)
            merged, retired = self.out / MERGED, self.out / f"{MERGED}-step-{step}"
            if not is_over and merged.is_dir() and not retired.exists():  # the next export need not write one
                merged.rename(retired)
                say(f"{merged} is now {retired.name}, since training goes on")

        self.world.on_main(prepare)

    def keep_base(self, source: Source, model_flag: str) -> None:
        """Point the adapter at the run's own copy of its base, if another run may change the original."""
        base, typed = Path(source.base), source.stands_for or model_flag

        def keep() -> Path | None:
            if not base.is_dir():
                kept_base.remove(self.out)
                return None
            is_unsafe = kept_base.is_from_a_run(base)
            kept = kept_base.keep(base, self.out, typed if is_unsafe and Path(typed).resolve() == base else "")
            return kept if is_unsafe else None

        source.base = str(self.world.on_main(keep) or source.base)

    def write(self, name: str, content: bytes) -> None:
        def write() -> bool:
            is_new = not (self.out / name).is_file() or (self.out / name).read_bytes() != content
            files.write_bytes(self.out / name, content)
            return is_new

        if self.world.on_main(write):
            signals.tell_launcher("progress")

    def finish(self, step: int, best_step: best.Best) -> None:
        def finish() -> None:
            best_step.link(self.out)
            curves.plot({"": log.read(self.out / LOG)}, self.out / "curves.png")
            files.write_text(self.out / DONE, f"{step}\n")

        self.world.on_main(finish)

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
