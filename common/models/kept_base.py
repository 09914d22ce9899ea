"""An adapter's run keeps its base model in <out>/base, since the base's own run may later replace or prune it."""

import shutil
from pathlib import Path

from common.stored_run import CONFIG, STATE
from onepan import files
from onepan.errors import require

FOLDER = "base"
_MARK = ".kept"  # says that the folder is ours, and holds the --model that it stands for
_MODEL_FILES = ("*.safetensors", "*.bin", "*.json", "*.jinja", "*.model", "*.txt", "*.py", "extras/*.safetensors")


def is_from_a_run(folder: Path) -> bool:
    """Say whether the folder is a run, or a checkpoint or export in one."""
    return any(path.is_file() for path in (folder / CONFIG, folder / STATE, folder / _MARK, folder.parent / CONFIG))


def beside(adapter: Path) -> Path | None:
    """Find the base that is kept in this adapter's folder, or in the run of which it is a checkpoint or an export."""
    adapter = adapter.resolve()
    is_in_run = adapter.name.startswith(("checkpoint-", "step-", "step_", "final")) and not (adapter / CONFIG).exists()
    kept = (adapter.parent if is_in_run else adapter) / FOLDER
    return kept if (kept / _MARK).is_file() else None


def stands_for(kept: Path) -> str:
    return (kept / _MARK).read_text()


def remove(out: Path) -> None:
    if kept := beside(out):
        shutil.rmtree(kept)


def keep(base: Path, out: Path, typed: str = "") -> Path | None:
    """Hard-link the base's weights. Across file systems they are copied if they are a run's, and otherwise not kept."""
    kept, scratch = out.resolve() / FOLDER, out / f".{FOLDER}.partial"
    if kept == base:
        return kept
    require(beside(out) or not kept.exists(), f"{kept} is in the way of the adapter's base model; move it")
    shutil.rmtree(scratch, ignore_errors=True)
    for path in {path for pattern in _MODEL_FILES for path in base.glob(pattern)} - {base / CONFIG}:
        copy = scratch / path.relative_to(base)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix not in (".safetensors", ".bin"):  # transformers rewrites these in place, and a link with them
            shutil.copyfile(path, copy)
        elif not files.link(path, copy, or_copy=is_from_a_run(base)):
            shutil.rmtree(scratch)
            remove(out)
            return None
    (scratch / _MARK).write_text(typed)
    remove(out)
    return scratch.replace(kept)
