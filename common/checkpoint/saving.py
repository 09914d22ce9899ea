"""A checkpoint on its way to the disk, while training goes on."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from common import signals
from common.checkpoint import store
from common.world import cpu_group
from onepan.errors import Failure, first_line
from onepan.weights.sharded import Entry, ShardedWriter

T = TypeVar("T")
Finish = Callable[[dict[str, int], dict[str, tuple[str, str]]], None]  # gets each file's CRC, each tensor's place

THREAD = "onepan-save"


def wait_for_all() -> None:
    """Wait for any checkpoint that a run which has failed in this process is still writing."""
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD):
            thread.join()


class Save:
    """One checkpoint being written. All ranks make it, `start` it, and later `wait` for it."""

    def __init__(self, out: Path, step: int) -> None:
        self.out, self.step, self.group = out, step, cpu_group()
        self.folder = out / store.PARTIAL
        self._done: Future[None] = Future()
        sign = self.folder / self.group.on_main(lambda: uuid.uuid4().hex)
        self.on_main(lambda: store.begin(out, sign))
        self._writers = [rank for rank, sees in enumerate(self.group.gather(sign.exists())) if sees]
        self.on_main(sign.unlink)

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
            self.group.on_main(lambda: store.discard(self.out))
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
