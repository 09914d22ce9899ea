"""Rows from Parquet and Arrow files."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet
from pyarrow import types

from common.errors import UserError, first_line, require
from data_tools.reading.row import Row, row_of
from data_tools.reading.text_files import first_bytes

# A batch is sized by its average row. That misses a run of long rows, and repeats that are stored once.
_BATCH_ROWS = 16
_BATCH_BYTES = 2**20

Convert = Callable[[Any], Any]


def _unless_null(convert: Convert) -> Convert:
    return lambda value: None if value is None else convert(value)


def converter(kind: pyarrow.DataType, parse_json: bool = True) -> Convert | None:
    """What turns pyarrow's values of this type into those that were meant; None if they are right as they come."""
    if types.is_float32(kind) or types.is_float16(kind):
        narrow = np.float32 if types.is_float32(kind) else np.float16
        return _unless_null(lambda value: float(str(narrow(value))))  # 0.1, not 0.10000000149
    if types.is_map(kind):
        item = converter(kind.item_type, parse_json)
        return item and _unless_null(lambda mapping: {name: item(value) for name, value in mapping.items()})
    if types.is_struct(kind):
        fields = {field.name: convert for field in kind if (convert := converter(field.type, parse_json))}
        if fields:
            return _unless_null(lambda value: value | {name: fields[name](value.get(name)) for name in fields})
        return None
    if isinstance(kind, pyarrow.BaseExtensionType):
        if kind.extension_name == "arrow.json":  # how `datasets` stores objects that differ in their keys
            return _unless_null(json.loads) if parse_json else None
        return converter(kind.storage_type, parse_json)
    if types.is_dictionary(kind):
        return converter(kind.value_type, parse_json)
    if hasattr(kind, "value_field") and (element := converter(kind.value_type, parse_json)):  # any kind of list
        return _unless_null(lambda values: [element(value) for value in values])
    return None


def _batch_rows(n_rows: int, n_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * n_rows // max(1, n_bytes)))


def _parquet_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with pyarrow.parquet.ParquetFile(path, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            size = _batch_rows(group.num_rows, group.total_byte_size)
            yield from file.iter_batches(size, [number], use_threads=False)


def _arrow_batches(path: Path) -> Iterator[pyarrow.RecordBatch]:
    with pyarrow.memory_map(str(path)) as source:
        if first_bytes(path).startswith(b"ARROW1"):
            file = pyarrow.ipc.open_file(source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(source)
        for batch in batches:
            size = _batch_rows(batch.num_rows, batch.nbytes)
            for start in range(0, batch.num_rows, size):
                yield batch.slice(start, size)


def _cells(column: pyarrow.Array, convert: Convert | None) -> list[Any]:
    try:
        cells = column.to_pylist(maps_as_pydicts="strict")
    except OverflowError:  # a date past Python's year 9999
        return column.cast(pyarrow.string()).to_pylist()
    return [convert(cell) for cell in cells] if convert else cells


def _rows(path: Path, batches: Iterator[pyarrow.RecordBatch]) -> Iterator[Row]:
    converters: dict[str, Convert | None] = {}
    number = 0
    for batch in batches:
        if not converters:
            converters = {field.name: converter(field.type) for field in batch.schema}
            require(len(converters) == batch.num_columns, f"{path}: two columns have the same name")
        columns = []
        for (name, convert), column in zip(converters.items(), batch.columns):
            try:
                columns.append(_cells(column, convert))
            except (pyarrow.ArrowException, KeyError, ValueError, TypeError) as error:
                where = f"{path}, rows {number + 1} to {number + batch.num_rows}"
                raise UserError(f"{where}: the column {name!r} cannot be read: {first_line(error)}") from None
        for cells in zip(*columns):
            number += 1
            yield row_of(f"{path}, row {number}", dict(zip(converters, cells)), "arrow")


def read(path: Path, kind: str) -> Iterator[Row]:
    """`kind` is "parquet" or "arrow"."""
    try:
        yield from _rows(path, _parquet_batches(path) if kind == "parquet" else _arrow_batches(path))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable {kind.title()} file: {first_line(error)}") from None
