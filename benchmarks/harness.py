"""What every benchmark measures with: the clock, peak memory, interleaved turns, other processes and the table.

Another checkout of onepan may run this file with its own packages, so its top imports only names of docs/api.md.
"""

import contextlib
import ctypes
import gc
import inspect
import io
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from common import say

K = TypeVar("K")
Record = dict[str, Any]

ROOT = Path(__file__).parents[1]
# The whole program of another process. It takes `benchmarks` from this checkout, and all else from the given one.
PROGRAM = """
import importlib, json, sys
root, checkout, module, name, arguments = sys.argv[1:]
sys.path[0] = root
import benchmarks
sys.path[0] = checkout
result = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(arguments))
sys.stdout.write(json.dumps(result) + "\\n")
"""


def set_up_process() -> None:
    """Apply the process-wide settings that a recipe runs with, in a process that does not go through `launch`."""
    from common.process import configure

    configure()


def quietly() -> contextlib.AbstractContextManager:
    """Drop what is printed inside."""
    return contextlib.redirect_stdout(io.StringIO())


def table(records: Sequence[Record]) -> str:
    """Format the records as a Markdown table, with a column for each key."""
    from data_tools.shared.table import table

    return table(records)


def show(records: Sequence[Record], title: str = "") -> None:
    say(f"{title}\n\n{table(records)}\n".lstrip())


def now() -> float:
    """Read the clock, once the GPU has finished its work."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Timed(NamedTuple):
    seconds: float
    value: Any


def timed(work: Callable[..., Any], *args: Any, **options: Any) -> Timed:
    began = now()
    value = work(*args, **options)
    return Timed(now() - began, value)


class Stopwatch:
    """Adds up the seconds spent in the functions that it watches."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def watch(self, owner: Any, name: str) -> None:
        """Replace that function of a class, module or object with one that is timed."""
        function = getattr(owner, name)

        def watched(*args: Any, **options: Any) -> Any:
            seconds, value = timed(function, *args, **options)
            self.seconds += seconds
            return value

        setattr(owner, name, watched)

    def pop(self) -> float:
        seconds, self.seconds = self.seconds, 0.0
        return seconds


def interleave(sides: Mapping[K, Callable[[], Any]], rounds: int, warm_up: int = 0) -> dict[K, list[Timed]]:
    """Time each side once a round. The order reverses each round, so that a machine's drift favours no side."""
    turns: dict[K, list[Timed]] = {name: [] for name in sides}
    for number in range(warm_up + rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            turns[name].append(timed(sides[name]))
    return {name: some[warm_up:] for name, some in turns.items()}


def median_seconds(turns: Sequence[Timed]) -> float:
    return statistics.median(turn.seconds for turn in turns)


def speed_up(ours: Sequence[Timed], baseline: Sequence[Timed]) -> str:
    """Format the median over the rounds of the baseline's time over ours, with its range."""
    ratios = [other.seconds / one.seconds for one, other in zip(ours, baseline)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"


def host_megabytes(field: str) -> float:
    """Read one of this process's sizes from /proc."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 2**10


def peak_megabytes(on_host: bool = False) -> float:
    """Read the process's peak memory, libraries and weights included. With a GPU it is the GPU's, unless `on_host`."""
    if torch.cuda.is_available() and not on_host:
        return torch.cuda.max_memory_allocated() / 2**20
    return host_megabytes("VmHWM")


def reset_peak() -> None:
    """Let the peak begin again, at what is in use. On a CPU, freed tensors then go straight back to the system."""
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        return
    libc, trim_threshold, mmap_threshold = ctypes.CDLL(None), -1, -3
    libc.mallopt(trim_threshold, 2**16)
    libc.mallopt(mmap_threshold, 2**16)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def added_peak() -> Callable[[], float]:
    """Return a function that reads how many megabytes the peak is above what is in use now."""
    reset_peak()
    in_use = peak_megabytes()
    return lambda: peak_megabytes() - in_use


def _command(function: Callable[..., Any], args: Sequence[Any], checkout: Path) -> list[str]:
    module = Path(inspect.getfile(function)).stem
    return [sys.executable, "-c", PROGRAM, str(ROOT), str(checkout), module, function.__name__, json.dumps(args)]


def in_new_process(function: Callable[..., Any], *args: Any, checkout: Path = ROOT, ranks: int = 1) -> Any:
    """Call a function of benchmarks/ in a new process, or on new ranks. Its arguments and its result must be JSON."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(ranks)]
    command = [*torchrun, "--no-python"] if ranks > 1 else []
    printed = subprocess.check_output(command + _command(function, args, checkout), text=True)
    return json.loads(printed.splitlines()[-1])


class Turns:
    """Cuts a training loop into turns, and passes the record of each to `report`, whose time is not counted."""

    def __init__(self, report: Callable[[Record], None]) -> None:
        self._report, self._began = report, now()
        self.save: Callable[[str], None]  # the loop sets it: it writes the model to a folder, as a user would get it

    def end(self, **metrics: Any) -> None:
        self._report({"seconds": now() - self._began, "megabytes": peak_megabytes(), **metrics})
        self._began = now()


class ProcessDied(RuntimeError):
    pass


@contextlib.contextmanager
def loop_in_process(loop: Callable[..., None], *args: Any, checkout: Path = ROOT) -> Iterator[Callable[..., Record]]:
    """Start `loop(turns, *args)` in a new process, and yield a function that runs one turn and returns its record.

    Given a folder, that function saves the model there instead.
    """
    link, far_end = multiprocessing.Pipe()
    messages = iter([(loop, args)])

    def turn(folder: str | None = None) -> Record:
        try:
            link.send(next(messages, folder))
            return link.recv()
        except (EOFError, ConnectionError):
            raise ProcessDied(f"the process of {loop.__module__} has died, with the packages of {checkout}") from None

    with subprocess.Popen(_command(_serve, [far_end.fileno()], checkout), pass_fds=[far_end.fileno()]) as process:
        try:
            far_end.close()
            yield turn
        finally:
            process.kill()


def _serve(descriptor: int) -> None:
    link = Connection(descriptor)

    def report_and_wait(record: Record) -> None:
        link.send(record)
        while folder := link.recv():
            turns.save(folder)
            link.send({})

    loop, args = link.recv()
    loop(turns := Turns(report_and_wait), *args)
