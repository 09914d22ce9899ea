"""Encoding a source a batch of rows at a time, into Arrow records with counts of what was dropped or remarked."""

import gc
import itertools
import json
import multiprocessing
import os
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import torch
from torch.utils.data import DataLoader

from common.console import progress
from data_tools.rows import rows
from data_tools.rows.cells import pictures_of
from data_tools.rows.row import Row
from onepan.errors import Failure

BATCH_ROWS, BATCH_BYTES = 256, 2**21
MOST_NAMED = 3  # dropped rows of a source
MOST_WORKERS = 32  # one process reads for them all, and could not keep more busy


class Records(NamedTuple):
    table: pyarrow.Table  # of the rows that were kept
    n_read: int
    notes: Counter[str]
    dropped: list[str]  # the places of the first rows that were not


class HasPictures(Failure):
    """A source has pictures, which must be indexed before it is encoded."""


@dataclass
class Job:
    """A source to encode. `convert` returns a row's record, or None to drop it, and may count reasons in `notes`."""

    spec: str
    columns: Collection[str]
    convert: Callable[[Row], dict[str, Any] | None]
    schema: pyarrow.Schema
    notes: Counter[str]
    inputs: object = None  # all that `convert` depends on, beside the row and the code; None if that is unknown
    pictures: Callable[[], Any] | None = None  # gives the reader of pictures; with it, the first one stops the job

    def batches(self) -> Iterator[list[bytes]]:
        """Yield batches of pickled rows. Rows are pickled for a worker anyway, and that gives their size."""
        batch: list[bytes] = []
        size = 0
        for row in rows.read([self.spec], self.columns, download=True):
            batch.append(pickle.dumps(row))
            if self.pictures and pictures_of(row):
                raise HasPictures
            size += len(batch[-1])
            if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def encode(self, batch: list[bytes]) -> Records:
        records, dropped = [], []
        notes: Counter[str] = Counter()
        for row in map(pickle.loads, batch):
            try:
                record = self.convert(row)
            except Exception as error:
                if not isinstance(error, Failure):  # which names its row already
                    error.add_note(f"while encoding {row.where}")
                raise
            if record is None:
                dropped.append(row.where)
            else:
                records.append(record)
            notes.update(row.remarks())
        notes += self.notes
        self.notes.clear()
        return Records(pyarrow.Table.from_pylist(records, self.schema), len(batch), notes, dropped)

    def __getitem__(self, batch: list[bytes]) -> Records | list[bytes]:
        """Encode a batch in a worker. If that fails, return the batch, so the main process raises with a traceback."""
        with suppress(Exception):
            return self.encode(batch)
        return batch

    def on_all_cores(self, batches: Iterator[list[bytes]]) -> Iterator[Records]:
        """Encode the batches in parallel, keeping their order. Workers are forked, so `convert` need not pickle."""
        first = list(itertools.islice(batches, min(len(os.sched_getaffinity(0)), MOST_WORKERS)))
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # the default, which if unstated warns at a fork
        workers = 0 if multiprocessing.current_process().daemon else len(first)  # a daemon may not fork
        loader: DataLoader = DataLoader(
            self,  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.chain(first, batches),
            num_workers=workers,
            multiprocessing_context="fork" if workers else None,
            collate_fn=lambda result: result,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),
        )
        for result in loader:
            yield result if isinstance(result, Records) else self.encode(result)


def _start_worker(_: int) -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # threads do not survive a fork
    gc.freeze()  # or a collection would copy every page of the libraries


def write(sink: Any, schema: pyarrow.Schema, encoded: Iterable[Records]) -> None:
    """Write the records as an Arrow file, whose last batch is empty and carries the counts."""
    n_read, notes, dropped = 0, Counter[str](), list[str]()
    bar = progress(desc="encoding", unit=" rows", delay=1, leave=False)
    with bar, pyarrow.ipc.new_file(sink, schema) as writer:
        for records in encoded:
            writer.write_table(records.table)
            n_read += records.n_read
            notes += records.notes
            dropped += records.dropped[: MOST_NAMED - len(dropped)]
            bar.update(records.n_read)
        counts = json.dumps([n_read, notes, dropped])
        writer.write_batch(pyarrow.RecordBatch.from_pylist([], schema), {"counts": counts})


def read(source: Any) -> Records:
    """Read the records of an Arrow file without copying them."""
    reader = pyarrow.ipc.open_file(source)
    _, metadata = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    n_read, notes, dropped = json.loads(metadata[b"counts"])
    return Records(reader.read_all(), n_read, Counter(notes), dropped)


def ids_in(stored: bytes, count: int) -> np.ndarray:
    """Read so many ids. They have 32 bits, unless some are a picture's."""
    return np.frombuffer(stored, np.int32 if len(stored) == 4 * count else np.int64)


def each(column: pyarrow.ChunkedArray) -> Iterator[Any]:
    """Yield a column's values, with one batch of them in memory at a time."""
    for chunk in column.chunks:
        yield from chunk.to_pylist()
