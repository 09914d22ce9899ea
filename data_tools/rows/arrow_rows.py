"""Rows from Parquet and Arrow files, and from hub datasets."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from data_tools.rows.row import Row, repeated, row_of
from onepan.errors import UserError, first_line, require

_BATCH_ROWS = 16  # few, since a row may be long


def _as_meant(value: Any, kind: pyarrow.DataType) -> Any:
    """Read a 32-bit 0.1 as 0.1, and parse the JSON in which `datasets` stores objects whose keys differ."""
    if isinstance(value, float) and kind != pyarrow.float64():
        return float(str(np.float32(value)))
    if isinstance(value, str) and isinstance(kind, pyarrow.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _as_meant(x, getattr(kind, "item_type", None) or kind[name].type) for name, x in value.items()}
    kind = getattr(kind, "storage_type", kind)
    return [_as_meant(x, kind.value_type) for x in value] if isinstance(value, list) else value


def _rows(name: object, batches: Iterable[pyarrow.RecordBatch]) -> Iterator[Row]:
    number = 0
    for batch in batches:
        twice = repeated(batch.schema.names)
        require(not twice, f"{name}: two columns are called {twice}")
        kind = pyarrow.struct(batch.schema)
        is_as_meant = not re.search("float|arrow.json", str(kind))
        for start in range(0, len(batch), _BATCH_ROWS):
            for value in batch.slice(start, _BATCH_ROWS).to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield row_of(f"{name}, row {number}", value if is_as_meant else _as_meant(value, kind), "arrow")


def _batches(path: Path) -> Iterable[pyarrow.RecordBatch]:
    if path.suffix.lower() == ".parquet":
        file = pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
        return file.iter_batches(_BATCH_ROWS, use_threads=False)
    with suppress(pyarrow.ArrowInvalid):  # Arrow has a format for files, and one for streams
        file = pyarrow.ipc.open_file(pyarrow.memory_map(str(path)))
        return map(file.get_batch, range(file.num_record_batches))
    return pyarrow.ipc.open_stream(pyarrow.memory_map(str(path)))


def read(path: Path) -> Iterator[Row]:
    try:
        yield from _rows(path, _batches(path))
    except (pyarrow.ArrowException, OSError, KeyError, ValueError, OverflowError) as error:
        raise UserError(f"{path} is not a readable {path.suffix[1:].title()} file: {first_line(error)}") from None


def _hub_error(spec: str, error: Exception) -> UserError:
    import datasets

    name, advice = spec.partition(":")[0], ""
    with suppress(Exception):
        if isinstance(error, ValueError) and len(configs := datasets.get_dataset_config_names(name)) > 1:
            advice = f" Write {name}:CONFIG:SPLIT, with one of {', '.join(configs)}"
    return UserError(f"{spec} is not a file, and cannot be read from the hub: {first_line(error)}{advice}")


def hub_dataset(spec: str, download: bool) -> Any:
    """Load `name`, `name:split` or `name:config:split`. A slice such as train[:100] cannot be streamed."""
    import datasets  # slow to import

    name, *parts = re.split(r":(?![^\[]*\])", spec)
    config, split = ["", "", *parts][-2:]
    try:
        streams = not download and "[" not in split
        return datasets.load_dataset(name, config or None, split=split or "train", streaming=streams)
    except Exception as error:  # the hub client's errors share no base class
        raise _hub_error(spec, error) from None


def read_hub(spec: str, download: bool) -> Iterator[Row]:
    tables = hub_dataset(spec, download).with_format("arrow").iter(_BATCH_ROWS)
    try:
        yield from _rows(spec, (batch for table in tables for batch in table.to_batches()))
    except Exception as error:
        raise _hub_error(spec, error) from None
