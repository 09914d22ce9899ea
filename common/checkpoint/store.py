"""Checkpoint folders: each is written in the background, appears whole or not at all, and is verified before use."""

import itertools
import json
import shutil
import threading
import uuid
from collections.abc import Callable, Container, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from common import signals
from common.console import say
from common.stored_run import FORMAT, STATE, checkpoints
from common.world import cpu_group
from onepan import files
from onepan.errors import Failure, first_line, require
from onepan.group import ALONE, Group
from onepan.weights.sharded import Entry, ShardedWriter

T = TypeVar("T")
Finish = Callable[[dict[str, int], dict[str, tuple[str, str]]], None]  # gets each file's CRC, each tensor's place

THREAD = "onepan-save"
PARTIAL = ".checkpoint.partial"
TRAINING = "training"  # the folder for what only a resume needs
# The files that onepan has written in a folder whose STATE cannot be read.
_TENSOR_FILES = ("tensors-[0-9]*.safetensors", "model-[0-9]*.safetensors", "training/tensors-[0-9]*.safetensors")


def _names(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def remove(folder: Path) -> None:
    """Delete a checkpoint, but no file that someone has added. STATE lists the files, so it goes last."""
    ours = {str(path.relative_to(folder)) for pattern in _TENSOR_FILES for path in folder.glob(pattern)}
    with suppress(FileNotFoundError, ValueError, KeyError):
        state = json.loads((folder / STATE).read_bytes())
        ours |= {*state["files"], *state.get("configs", ())}
    for name in _names(folder):
        if name in ours:
            (folder / name).unlink()
    for path in {(folder / name).parent for name in ours} - {folder}:
        with suppress(OSError):  # not empty
            path.rmdir()
    (folder / STATE).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def commit(out: Path, state: dict[str, Any], keep: int | None, spared: int | None = None) -> None:
    """Give the scratch folder its name, and only then prune all but the newest `keep` and that of step `spared`."""
    scratch, final = out / PARTIAL, out / f"checkpoint-{state['step']}"
    names = sorted({*_names(scratch), *state["files"]})  # a shared disk may be slow to list what others wrote
    configs = [name for name in names if name not in state["files"]]
    for name in configs:
        files.sync(scratch / name)
    files.write_json(scratch / STATE, {"format": FORMAT, **state, "configs": configs})
    remove(final)
    if final.exists():  # with someone's own files
        for name in [*names, STATE]:
            (final / name).parent.mkdir(exist_ok=True)
            (scratch / name).replace(final / name)
        shutil.rmtree(scratch, ignore_errors=True)
    else:
        scratch.replace(final)
    files.sync(out)
    earlier = [(step, path) for step, path in checkpoints(out) if step <= state["step"] and (path / STATE).exists()]
    for step, folder in earlier[keep:] if keep else ():
        if step != spared:
            remove(folder)


def holds(folder: Path, state: dict[str, Any]) -> bool:
    """Say whether this rank sees the checkpoint that the first rank has read `state` from."""
    with suppress(OSError, ValueError, KeyError):
        return json.loads((folder / STATE).read_bytes())["files"] == state["files"]
    return False


class _Damaged(Failure):
    pass


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, ValueError, KeyError) as error:
        raise _Damaged(f"the damaged {folder}: {first_line(error)}") from None
    except OSError as error:  # it may be intact, so do not train over it
        raise Failure(f"cannot read {folder}: {first_line(error)}") from None


def _state(folder: Path) -> dict[str, Any]:
    with _reading(folder):
        state = json.loads((folder / STATE).read_bytes())
        require(state["format"] <= FORMAT, f"{folder} was written by a newer onepan")
        return {**state, "files": state["files"]}


def verified(folder: Path, world: Group = ALONE, model_only: bool = False) -> dict[str, Any]:
    """Return a checkpoint's state, if its tensor files are all intact. The ranks that see them share the reading."""
    state = world.on_main(partial(_state, folder))
    readers = [rank for rank, sees in enumerate(world.gather(world.is_main or holds(folder, state))) if sees]

    def check() -> None:
        with _reading(folder):
            for (name, expected), reader in zip(state["files"].items(), itertools.cycle(readers)):
                is_needed = not (model_only and name.startswith(f"{TRAINING}/"))
                if is_needed and reader == world.rank and files.crc(folder / name) != expected:
                    raise ValueError(f"{name} is truncated or changed")

    world.each(check)
    return state


def newest(out: Path, world: Group = ALONE, model_only: Container[int] = ()) -> dict[str, Any] | None:
    """Return the state of the newest intact checkpoint after step 0. At `model_only` steps, TRAINING may be gone."""
    for step, folder in world.on_main(lambda: checkpoints(out)):
        try:
            return {**verified(folder, world, step in model_only), "step": step} if step else None
        except _Damaged as damage:
            say(f"skipping {damage}")
    return None


def has_weights(out: Path) -> bool:
    """Say whether any checkpoint after step 0, intact or not, holds weights."""
    return any(step and any(folder.glob("*.safetensors")) for step, folder in checkpoints(out))


def wait_for_all() -> None:
    """Wait for any checkpoint that a run which has failed in this process is still writing."""
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD):
            thread.join()


class Save:
    """One checkpoint being written. All ranks make it, `start` it, and later `wait` for it."""

    def __init__(self, out: Path, step: int) -> None:
        self.out, self.step, self.group = out, step, cpu_group()
        self.folder = out / PARTIAL
        self._done: Future[None] = Future()
        sign = self.folder / self.group.on_main(lambda: uuid.uuid4().hex)
        self.on_main(lambda: self._begin(sign))
        self._writers = [rank for rank, sees in enumerate(self.group.gather(sign.exists())) if sees]
        self.on_main(sign.unlink)

    def _begin(self, sign: Path) -> None:
        """Make an empty scratch folder with the file `sign`, by which a rank can tell whether it sees that folder."""
        self._discard()
        self.folder.mkdir()
        sign.touch()

    def _discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _explained(self, work: Callable[[], T]) -> T:
        try:
            return work()
        except OSError as error:
            final = self.out / f"checkpoint-{self.step}"
            raise Failure(f"cannot save {final}: {first_line(error)}. Earlier checkpoints are untouched") from None

    @contextmanager
    def _discarded_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            self.group.on_main(self._discard)
            raise

    def on_main(self, work: Callable[[], object]) -> None:
        with self._discarded_on_failure():
            self.group.on_main(lambda: self._explained(work))

    def start(self, entries: Mapping[str, Entry], most_bytes: int, finish: Finish) -> None:
        """Copy the tensors, and write them in a thread. `finish` runs on the first rank once all are on the disk."""
        writer = ShardedWriter(entries, self.folder, self.group, self._writers, most_bytes)
        thread = ThreadPoolExecutor(1, THREAD)  # a program that ends, even by an error, first lets it finish
        self._done = thread.submit(self._write, writer, finish)
        thread.shutdown(wait=False)

    def _write(self, writer: ShardedWriter, finish: Finish) -> None:
        with self._discarded_on_failure():
            by_rank = self.group.each(lambda: self._explained(writer.write))
        checksums = {file: crc for some in by_rank for file, crc in some.items()}
        self.on_main(lambda: finish(dict(sorted(checksums.items())), writer.places))
        signals.tell_launcher("progress")

    @property
    def has_failed(self) -> bool:
        return self._done.done() and self._done.exception() is not None

    def wait(self) -> None:
        self._done.result()
