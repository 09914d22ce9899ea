"""An index of a source's pictures, in which every rank finds a picture's file by its id."""

import hashlib
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow
import pyarrow.compute

from common.console import progress
from common.fingerprint import digest
from common.world import join
from data_tools.chat.pictures import Pictures, file_of
from data_tools.rows import rows
from data_tools.rows.cells import pictures_of
from data_tools.rows.row import Row
from data_tools.sets.batches import Job
from onepan.errors import UserError
from onepan.images.album import File, content_of, id_of

# A picture that lies inside the data has its id here. That of a path is found at each start, since its file may change.
_PICTURE = pyarrow.struct({"path": pyarrow.string(), "content": pyarrow.large_binary(), "id": pyarrow.int64()})
_SCHEMA = pyarrow.schema({"pictures": pyarrow.list_(_PICTURE)})


def _record(row: Row) -> dict[str, Any]:
    pictures = []
    for cell in pictures_of(row):
        with suppress(UserError):  # encoding the row will say what is wrong
            file = file_of(cell, row)
            pictures.append({"path": file} if isinstance(file, str) else {"content": file, "id": id_of(file)})
    return {"pictures": pictures}


def job_for(job: Job) -> Job:
    """Make the job that lists the pictures of another job's source. Their paths depend on where its files are."""
    return Job(job.spec, job.columns, _record, _SCHEMA, Counter(), [os.getcwd(), rows.items([job.spec])])


def _id_at(path: str) -> int:
    with suppress(UserError):
        return id_of(content_of(path))
    return 0


def _ids(listed: pyarrow.ChunkedArray) -> np.ndarray:
    ids = pyarrow.compute.struct_field(listed, "id").fill_null(0).to_numpy().copy()
    paths = pyarrow.compute.struct_field(listed, "path").drop_null().to_pylist()
    distinct = list(dict.fromkeys(paths))
    with ThreadPoolExecutor() as threads:
        found = progress(iterable=threads.map(_id_at, distinct), total=len(distinct), desc="pictures", delay=1)
        id_at = dict(zip(distinct, found))
    ids[ids == 0] = [id_at[path] for path in paths]
    return ids


def register(index: pyarrow.Table, pictures: Pictures) -> tuple[str, str]:
    """Put the indexed pictures in the album. Return a digest of their files, and one of the processor's settings."""
    listed = pyarrow.compute.list_flatten(index["pictures"])
    ids = join().on_main(lambda: _ids(listed))

    def file_at(number: int) -> File:
        entry = listed[number].as_py()
        return entry["path"] or entry["content"]

    pictures.album.add_table(ids, file_at)
    return hashlib.sha256(ids.tobytes()).hexdigest()[:16], digest(pictures.processor.description())
