"""Rows from a hub dataset: `owner/name`, `owner/name:split` or `owner/name:config:split`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets
import pyarrow

from common.errors import UserError, first_line
from data_tools.reading.arrow_rows import converter
from data_tools.reading.row import Row, row_of


@contextmanager
def _explained(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client's errors share no base class
        raise UserError(f"{spec} is not a file, and cannot be read from the hub: {first_line(error)}") from None


def split_of(spec: str) -> str:
    _, *parts = spec.split(":")
    return parts[-1] if parts and parts[-1] else "train"


def _load(spec: str, download: bool) -> datasets.Dataset | datasets.IterableDataset:
    name, *parts = spec.split(":")
    config = parts[0] if len(parts) == 2 else None
    return datasets.load_dataset(name, config or None, split=split_of(spec), streaming=not download)


def cached_files(spec: str) -> list[Path]:
    """The split's Arrow files on this machine. It is downloaded if they are not there."""
    with _explained(spec):
        return [Path(entry["filename"]) for entry in _load(spec, download=True).cache_files]


def read(spec: str, download: bool) -> Iterator[Row]:
    with _explained(spec):
        dataset = _load(spec, download)
        fields = list(dataset.features.arrow_schema) if dataset.features else []
        convert = converter(pyarrow.struct(fields), parse_json=False)  # `datasets` has parsed it
        for number, value in enumerate(dataset, 1):
            yield row_of(f"{spec}, row {number}", convert(value) if convert else value, "arrow")
