"""A source's rows, encoded once on all cores into a file that every rank maps."""

import fcntl
import itertools
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pyarrow

from common.console import say
from common.fingerprint import digest
from common.paths import cache_folder
from common.world import join
from data_tools.rows import rows
from data_tools.sets import batches
from data_tools.sets.batches import HasPictures, Job, Records
from onepan import files
from onepan.errors import PACKAGES, author_of, require

_TAG = "Signature: 8a477f597d28d172789f06886806bc55\n"  # tells backup tools, and --data, to skip the folder
KEPT_DAYS = 30  # for an entry that is not used


def _code() -> list[str]:
    """List hashes of onepan's source and the user's loaded modules, and the versions of the libraries that encode."""
    loaded = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    paths = {Path(file) for file in loaded if isinstance(file, str) and author_of(file) == "user"}
    paths |= {path for part in PACKAGES for path in (Path(__file__).parents[2] / part).rglob("*.py")}
    sources = sorted(rows.file_digest(path).hex() for path in paths if path.is_file())
    return [*sources, sys.version, *map(metadata.version, ("transformers", "tokenizers", "jinja2", "pyarrow", "numpy"))]


def _mapped(path: Path) -> Records | None:
    """Memory-map a cache file, or return None if it is missing or truncated."""
    with suppress(OSError, pyarrow.ArrowInvalid):
        return batches.read(pyarrow.memory_map(str(path)))
    return None


def _in_memory(job: Job, encoded: Iterable[Records]) -> pyarrow.Buffer:
    sink = pyarrow.BufferOutputStream()
    batches.write(sink, job.schema, encoded)
    return sink.getvalue()


class Cached:
    """A source's encoded `records`, and in `content` a digest of its files. All ranks must construct it."""

    records: Records
    pictures = ""  # a digest of their files

    def __init__(self, job: Job, cache_dir: str | None, is_announced: bool = True) -> None:
        self._is_announced = is_announced
        self._job, self._folder = job, cache_folder(cache_dir) / "encoded"
        self.content = join().on_main(lambda: rows.content_digest(job.spec))
        self.files = rows.resolve(job.spec)
        self.stamp = rows.signature(job.spec, self.content, self.files)
        try:
            self._load()
        except HasPictures:
            from data_tools.sets import picture_index

            assert job.pictures
            reader, index = job.pictures(), Cached(picture_index.job_for(job), cache_dir, is_announced=False)
            self.pictures, settings = picture_index.register(index.records.table, reader)
            self._job = replace(job, inputs=job.inputs and [job.inputs, self.pictures, settings], pictures=None)
            self._load()

    def _load(self) -> None:
        job, world = self._job, join()
        job.notes.clear()
        found = world.on_main(self._on_first_rank)
        if isinstance(found, str):
            world.each(lambda: None if world.is_main else self._open(found, job.on_all_cores(job.batches())))
        else:
            self.records = batches.read(found)
        job.notes.update(self.records.notes)

    def say_dropped(self) -> None:
        """Name the first dropped rows. The cache may have been filled under other paths, which are left out."""
        files = list(map(str, self.files))
        places = [where.rpartition(", ") for where in self.records.dropped]
        named = [place for _, _, place in places]
        if len(files) > 1:
            named = [f"{file}, {place}" for file, _, place in places if file in files]
        if named:
            say(f"the first dropped: {'; '.join(named)}")

    def _on_first_rank(self) -> str | pyarrow.Buffer:
        """Encode the source. Return its cache file's name, or the records themselves if they cannot be cached."""
        job, rest = self._job, self._job.batches()
        if job.inputs is None:
            return _in_memory(job, map(job.encode, rest))
        first = list(map(job.encode, itertools.islice(rest, 1)))
        # The first records stand for whatever the digest of the code cannot see, such as a patch to a library.
        sample = [(str(records.table.to_pydict()), records.notes) for records in first]
        name = digest([self.content, repr(job.inputs), sorted(job.columns), _code(), sample])
        self._open(name, itertools.chain(first, job.on_all_cores(rest)))
        return name

    def _open(self, name: str, encoded: Iterable[Records]) -> None:
        """Map the cache file, first writing `encoded` if it is missing, as it may be on a node with its own disk."""
        path = self._folder / f"{name}.arrow"
        found = _mapped(path)
        if found and self._is_announced:
            say(f"{self._job.spec} is read from the cache in {self._folder}")
        self.records = found or self._filled(path, encoded)
        with suppress(OSError):  # a cache may be read-only, and another run may evict at the same time
            self._folder.chmod(0o700)
            os.utime(path)
            for entry in self._folder.glob("[0-9a-f]*.*"):
                if entry.stat().st_mtime < time.time() - KEPT_DAYS * 86400:
                    entry.unlink()

    def _filled(self, path: Path, encoded: Iterable[Records]) -> Records:
        """Write the cache file under a lock. A second writer waits and reuses it; after a kill, the next restarts."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            (self._folder / "CACHEDIR.TAG").write_text(_TAG)
            lock = path.with_suffix(".lock").open("a")
        except OSError as error:
            say(
                f"warning: {self._job.spec} is kept in memory, since {self._folder} cannot be written: {error.strerror}"
            )
            return batches.read(_in_memory(self._job, encoded))
        with lock:
            partial = path.with_suffix(".partial")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX)
            except OSError:  # some cluster file systems have no locks
                partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
            return _mapped(path) or self._written(partial, path, encoded)

    def _written(self, partial: Path, path: Path, encoded: Iterable[Records]) -> Records:
        job = self._job
        try:
            with partial.open("wb") as sink:
                batches.write(sink, job.schema, encoded)
            is_same = rows.content_digest(job.spec) == self.content
            require(is_same, f"{job.spec} has changed while it was read, or differs between nodes")
            files.sync(partial)
            partial.replace(path)
        except OSError as error:
            error.add_note(f"while filling {self._folder}; ONEPAN_CACHE names another place")
            raise
        finally:
            partial.unlink(missing_ok=True)
        return batches.read(pyarrow.memory_map(str(path)))


def fingerprint_files(sources: Iterable[Cached]) -> str:
    return digest([source.content + source.pictures for source in sources])
