"""Encoding a source a batch of rows at a time, into Arrow records with counts of what was dropped or remarked."""

import json
import pickle
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow

from common.console import progress
from common.errors import Failure
from data_tools.reading import rows
from data_tools.reading.row import Row

BATCH_ROWS, BATCH_BYTES = 256, 2**21


class Records(NamedTuple):
    table: pyarrow.Table  # of the rows that were kept
    n_read: int
    notes: Counter[str]


@dataclass
class Job:
    """`convert` gives a row's record, or None to drop it. It may count its reasons in `notes`."""

    spec: str
    columns: Collection[str]
    convert: Callable[[Row], dict[str, Any] | None]
    schema: pyarrow.Schema
    notes: Counter[str]

    def batches(self) -> Iterator[list[bytes]]:
        """Rows are pickled on their way to a worker in any case, and that gives their size."""
        batch: list[bytes] = []
        size = 0
        for row in rows.read([self.spec], self.columns, download=True):
            batch.append(pickle.dumps(row))
            size += len(batch[-1])
            if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
                yield batch
                batch, size = [], 0
        if batch:
            yield batch

    def encode(self, batch: list[bytes]) -> Records:
        records = []
        notes: Counter[str] = Counter()
        for row in map(pickle.loads, batch):
            try:
                record = self.convert(row)
            except Exception as error:
                if not isinstance(error, Failure):  # which names its row already
                    error.add_note(f"while encoding {row.where}")
                raise
            if record is not None:
                records.append(record)
            notes.update(row.remarks())
        notes += self.notes
        self.notes.clear()
        return Records(pyarrow.Table.from_pylist(records, self.schema), len(batch), notes)


def write(sink: Any, schema: pyarrow.Schema, encoded: Iterable[Records]) -> None:
    """An Arrow file, whose last batch is empty and carries the counts."""
    n_read, notes = 0, Counter[str]()
    bar = progress(desc="encoding", unit=" rows", delay=1, leave=False)
    with bar, pyarrow.ipc.new_file(sink, schema) as writer:
        for records in encoded:
            writer.write_table(records.table)
            n_read += records.n_read
            notes += records.notes
            bar.update(records.n_read)
        writer.write_batch(pyarrow.RecordBatch.from_pylist([], schema), {"counts": json.dumps([n_read, notes])})


def read(source: Any) -> Records:
    """Without copying."""
    reader = pyarrow.ipc.open_file(source)
    _, metadata = reader.get_batch_with_custom_metadata(reader.num_record_batches - 1)
    n_read, notes = json.loads(metadata[b"counts"])
    return Records(reader.read_all(), n_read, Counter(notes))


def each(column: pyarrow.ChunkedArray) -> Iterator[Any]:
    """A column's values, with one batch of them in memory at a time."""
    for chunk in column.chunks:
        yield from chunk.to_pylist()
