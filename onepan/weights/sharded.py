"""Writing safetensors files of whole tensors, from shards that are spread over the ranks.

Each rank copies its shards to the host, and later sends them to the rank that writes their file. The files are
partitioned among the ranks that see the folder, and each has one writer, so any shared disk will do.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from onepan import files
from onepan.group import Group
from onepan.weights import tensor_files


class Shard(NamedTuple):
    """What one rank holds of a tensor: its elements from `start` on, counted row by row."""

    shape: torch.Size  # of the whole
    start: int
    values: Tensor  # flat; may share memory with the tensor

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))

    @staticmethod
    def whole(tensor: Tensor) -> "Shard":
        return Shard(tensor.shape, 0, tensor.detach().flatten())


class Entry(NamedTuple):
    """A tensor to save. With {} in it for a number, `file` stands for several files."""

    file: str
    key: str
    shard: Shard
    must_be_finite: bool = True

    @property
    def nbytes(self) -> int:
        return self.shard.shape.numel() * self.shard.values.itemsize


class _Move(NamedTuple):
    name: str
    holder: int
    span: slice


def _on_host(values: Tensor) -> Tensor:
    """Copy the values to the host through numpy, which asks for huge pages and so takes far fewer page faults."""
    return torch.from_numpy(np.empty(values.nbytes, np.uint8)).view(values.dtype).copy_(values)


def _into_files(entries: Mapping[str, Entry], writers: int, most_bytes: int) -> dict[str, list[str]]:
    """Assign the entries' names to files. A numbered series is cut evenly, into a multiple of `writers` files."""
    contents: dict[str, list[str]] = {}
    for pattern in dict.fromkeys(entry.file for entry in entries.values()):
        sizes = {name: entry.nbytes for name, entry in entries.items() if entry.file == pattern}
        total = max(1, sum(sizes.values()))
        count = writers * -(-total // (writers * most_bytes))
        for name, before in zip(sizes, itertools.accumulate(sizes.values(), initial=0)):
            contents.setdefault(pattern.format(before * count // total), []).append(name)
    return contents


def _partition(sizes: Mapping[str, int], writers: list[int]) -> dict[str, int]:
    """Assign each file, largest first, to the writer that has the fewest bytes so far."""
    loads, writer_of = dict.fromkeys(writers, 0), {}
    for file in sorted(sizes, key=lambda file: -sizes[file]):
        writer_of[file] = min(loads, key=lambda rank: loads[rank])
        loads[writer_of[file]] += sizes[file]
    return writer_of


def _moves(name: str, spans: list[slice], writer: int) -> list[_Move]:
    """List the transfers of a tensor's shards. Of the replicas of a shard, the one nearest to the writer sends it."""
    nearest_last = sorted(range(len(spans)), key=lambda rank: -abs(rank - writer))
    holders = {spans[rank].start: rank for rank in nearest_last if spans[rank].stop > spans[rank].start}
    return [_Move(name, holders[start], spans[holders[start]]) for start in sorted(holders)]


class ShardedWriter:
    """A writer that all ranks of a CPU group create, and then `write`. In between, the tensors may change."""

    def __init__(
        self, entries: Mapping[str, Entry], folder: Path, group: Group, writers: list[int], most_bytes: int
    ) -> None:
        self.folder, self.group = folder, group
        contents = _into_files(entries, len(writers), most_bytes)
        sizes = {file: sum(entries[name].nbytes for name in names) for file, names in contents.items()}
        self._writer_of = _partition(sizes, writers)
        spans = self.group.gather({name: entry.shard.span for name, entry in entries.items()})
        self._moves = {
            file: [move for name in names for move in _moves(name, [of[name] for of in spans], self._writer_of[file])]
            for file, names in contents.items()
        }
        mine = [move.name for moves in self._moves.values() for move in moves if move.holder == self.group.rank]
        self._copies = {name: _on_host(entries[name].shard.values) for name in mine}
        self._likes = {name: tensor_files.like(e.shard.shape, e.shard.values.dtype) for name, e in entries.items()}
        self.places = {name: (file, entries[name].key) for file, names in contents.items() for name in names}
        self._finite = {name for name, entry in entries.items() if entry.must_be_finite}

    def write(self) -> dict[str, int]:
        """Send this rank's shards, write its files, and return their CRCs. It may run in another thread."""
        rank = self.group.rank
        sends = [
            dist.isend(
                self._copies.pop(move.name).view(torch.uint8),
                group=self.group.process_group,
                group_dst=self._writer_of[file],
            )
            for file, moves in self._moves.items()
            for move in moves
            if move.holder == rank != self._writer_of[file]
        ]
        mine = [file for file in self._moves if self._writer_of[file] == rank]
        arrivals = (self._arrive(move) for file in mine for move in self._moves[file])
        try:
            return {file: self._write(file, arrivals) for file in mine}
        except OSError:
            deque(arrivals, maxlen=0)  # or the senders would wait for ever
            raise
        finally:
            for send in sends:
                assert send
                send.wait()

    def _arrive(self, move: _Move) -> Tensor:
        if move.holder == self.group.rank:
            return self._copies.pop(move.name)
        values = torch.empty(move.span.stop - move.span.start, dtype=self._likes[move.name].dtype)
        dist.recv(values.view(torch.uint8), group=self.group.process_group, group_src=move.holder)
        return values

    def _write(self, file: str, arrivals: Iterator[Tensor]) -> int:
        path = self.folder / file
        path.parent.mkdir(exist_ok=True)
        likes = {key: self._likes[name] for name, (place, key) in self.places.items() if place == file}
        with path.open("wb") as stream:
            writer = tensor_files.Writer(stream, likes)
            for move, values in zip(self._moves[file], arrivals):
                if move.name in self._finite and not values.sum().isfinite():
                    raise OSError("the weights or the optimizer hold NaN or infinity")
                writer.write(self.places[move.name][1], values, move.span.start)
        files.sync(path)
        return files.crc(path)
