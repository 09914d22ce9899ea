"""Writing tensors that are spread over the ranks, while training goes on.

Each rank copies its pieces to the host. A thread then sends them to the rank that writes their file. The files are
dealt out among the ranks that see the folder, and each has one writer, so any shared disk will do.
"""

import itertools
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from common.checkpoint import store
from common.engine.backend import Shard
from common.run import stopping
from common.world import World, join
from onepan import files
from onepan.errors import Failure, first_line
from onepan.weights import tensor_files


class Entry(NamedTuple):
    """A tensor to save. With {} in it for a number, `file` stands for several files."""

    file: str
    key: str
    piece: Shard
    must_be_finite: bool = True

    @property
    def nbytes(self) -> int:
        return self.piece.shape.numel() * self.piece.values.itemsize


class _Move(NamedTuple):
    name: str
    holder: int
    span: slice


Finish = Callable[[dict[str, int], dict[str, tuple[str, str]]], None]  # gets each file's CRC, each tensor's place


@cache
def _cpu_group() -> World:
    return join().cpu_group()


def _on_host(values: Tensor) -> Tensor:
    """A copy. numpy asks for huge pages, and so fresh memory takes far fewer faults to fill."""
    return torch.from_numpy(np.empty(values.nbytes, np.uint8)).view(values.dtype).copy_(values)


def _into_files(entries: Mapping[str, Entry], writers: int, most_bytes: int) -> dict[str, list[str]]:
    """The names in each file. A numbered series is cut evenly, and gives each writer as many files."""
    contents: dict[str, list[str]] = {}
    for pattern in dict.fromkeys(entry.file for entry in entries.values()):
        sizes = {name: entry.nbytes for name, entry in entries.items() if entry.file == pattern}
        total = max(1, sum(sizes.values()))
        count = writers * -(-total // (writers * most_bytes))
        for name, before in zip(sizes, itertools.accumulate(sizes.values(), initial=0)):
            contents.setdefault(pattern.format(before * count // total), []).append(name)
    return contents


def _partition(sizes: Mapping[str, int], writers: list[int]) -> dict[str, int]:
    """Each file goes to the writer that has least so far."""
    loads, writer_of = dict.fromkeys(writers, 0), {}
    for file in sorted(sizes, key=lambda file: -sizes[file]):
        writer_of[file] = min(loads, key=lambda rank: loads[rank])
        loads[writer_of[file]] += sizes[file]
    return writer_of


def _moves(name: str, spans: list[slice], writer: int) -> list[_Move]:
    """Of replicas that hold the same piece, the one nearest to the writer gives it."""
    nearest_last = sorted(range(len(spans)), key=lambda rank: -abs(rank - writer))
    holders = {spans[rank].start: rank for rank in nearest_last if spans[rank].stop > spans[rank].start}
    return [_Move(name, holders[start], spans[holders[start]]) for start in sorted(holders)]


class Save:
    """A checkpoint on its way to the disk. All ranks make it, `start` it, and later `wait` for it."""

    def __init__(self, out: Path, step: int) -> None:
        self.out, self.step, self.world = out, step, _cpu_group()
        self.folder = out / store.PARTIAL
        self._done: Future[None] = Future()
        sign = self.folder / self.world.on_main(lambda: uuid.uuid4().hex)
        self.on_main(lambda: store.begin(out, sign))
        self._writers = [rank for rank, sees in enumerate(self.world.gather(sign.exists())) if sees]
        self.on_main(sign.unlink)

    def _failure(self, error: OSError) -> Failure:
        final = self.out / f"checkpoint-{self.step}"
        return Failure(f"cannot save {final}: {first_line(error)}. Earlier checkpoints are untouched")

    def on_main(self, work: Callable[[], object]) -> None:
        def attempt() -> None:
            try:
                work()
            except OSError as error:
                store.discard(self.out)
                raise self._failure(error) from None

        self.world.on_main(attempt)

    def start(self, entries: Mapping[str, Entry], most_bytes: int, finish: Finish) -> None:
        """When this returns, the tensors may change again. `finish` runs on the first rank once all are on the disk."""
        contents = _into_files(entries, len(self._writers), most_bytes)
        sizes = {file: sum(entries[name].nbytes for name in names) for file, names in contents.items()}
        self._writer_of = _partition(sizes, self._writers)
        spans = self.world.gather({name: entry.piece.span for name, entry in entries.items()})
        self._moves = {
            file: [move for name in names for move in _moves(name, [of[name] for of in spans], self._writer_of[file])]
            for file, names in contents.items()
        }
        mine = [move.name for moves in self._moves.values() for move in moves if move.holder == self.world.rank]
        self._copies = {name: _on_host(entries[name].piece.values) for name in mine}
        self._likes = {name: tensor_files.like(e.piece.shape, e.piece.values.dtype) for name, e in entries.items()}
        self._places = {name: (file, entries[name].key) for file, names in contents.items() for name in names}
        self._finite = {name for name, entry in entries.items() if entry.must_be_finite}
        thread = ThreadPoolExecutor(1)  # a program that ends, even by an error, first lets it finish
        self._done = thread.submit(self._transfer, finish)
        thread.shutdown(wait=False)

    @property
    def has_failed(self) -> bool:
        return self._done.done() and self._done.exception() is not None

    def wait(self) -> None:
        self._done.result()

    def _transfer(self, finish: Finish) -> None:
        try:
            checksums = {file: crc for some in self.world.each(self._exchange) for file, crc in some.items()}
        except Failure:
            self.on_main(lambda: store.discard(self.out))
            raise
        self.on_main(lambda: finish(dict(sorted(checksums.items())), self._places))
        stopping.tell_launcher("progress")

    def _exchange(self) -> dict[str, int]:
        rank = self.world.rank
        sends = [
            dist.isend(self._copies.pop(move.name).view(torch.uint8), self._writer_of[file], self.world.group)
            for file, moves in self._moves.items()
            for move in moves
            if move.holder == rank != self._writer_of[file]
        ]
        mine = [file for file in self._moves if self._writer_of[file] == rank]
        arrivals = (self._arrive(move) for file in mine for move in self._moves[file])
        try:
            return {file: self._write(file, arrivals) for file in mine}
        except OSError as error:
            deque(arrivals, maxlen=0)  # or the senders would wait for ever
            raise self._failure(error) from None
        finally:
            for send in sends:
                assert send
                send.wait()

    def _arrive(self, move: _Move) -> Tensor:
        if move.holder == self.world.rank:
            return self._copies.pop(move.name)
        values = torch.empty(move.span.stop - move.span.start, dtype=self._likes[move.name].dtype)
        dist.recv(values.view(torch.uint8), move.holder, self.world.group)
        return values

    def _write(self, file: str, arrivals: Iterator[Tensor]) -> int:
        path = self.folder / file
        path.parent.mkdir(exist_ok=True)
        likes = {key: self._likes[name] for name, (place, key) in self._places.items() if place == file}
        with path.open("wb") as stream:
            writer = tensor_files.Writer(stream, likes)
            for move, values in zip(self._moves[file], arrivals):
                if move.name in self._finite and not values.sum().isfinite():
                    raise OSError("the weights or the optimizer hold NaN or infinity")
                writer.write(self._places[move.name][1], values, move.span.start)
        files.sync(path)
        return store.crc(path)
