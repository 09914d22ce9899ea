"""Mapping a function over batches on all cores. The workers are forked, so it need not be picklable."""

import gc
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.synchronize import Barrier
from types import SimpleNamespace
from typing import Any, TypeVar

import psutil
import torch

from common.errors import Failure

B = TypeVar("B")
R = TypeVar("R")

MOST_WORKERS = 32  # one process reads for them all, and could not keep more busy
_worker: SimpleNamespace  # in a worker: its work, and what it needs to tell whether that keeps state


class KeepsState(Exception):
    """The results depend on which worker got which batch."""


def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _start(work: Callable[[Any], Any], state: Callable[[], object], barrier: Barrier) -> None:
    global _worker
    _worker = SimpleNamespace(work=work, state=state, first_state=state(), barrier=barrier)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # threads do not survive a fork
    torch.set_num_threads(1)
    gc.freeze()  # or a collection would copy every page of the libraries
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _attempt(batch: Any) -> Any:
    try:
        return _worker.work(batch)
    except Exception:
        return None


def _has_changed(_: int) -> bool:
    _worker.barrier.wait()  # so that every worker gets this question once
    return bool(_worker.state() != _worker.first_state)


def in_order(work: Callable[[B], R], batches: Iterable[B], state: Callable[[], object]) -> Iterator[R]:
    """A batch that fails in a worker is done again here, so that the error has its own traceback.

    After the last result it raises KeepsState if the work has changed what `state` returns.
    """
    batches = iter(batches)
    first = list(itertools.islice(batches, min(cores(), MOST_WORKERS)))
    if not first or multiprocessing.current_process().daemon:  # which may have no children
        yield from map(work, itertools.chain(first, batches))
        return

    pending: deque[tuple[B, Future[R | None]]] = deque()

    def oldest() -> R:
        batch, future = pending.popleft()
        result = future.result()
        return work(batch) if result is None else result

    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")  # the default, which if unstated gives a warning a fork
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(len(first), context, _start, (work, state, context.Barrier(len(first))))
    try:
        for batch in itertools.chain(first, batches):
            pending.append((batch, pool.submit(_attempt, batch)))
            if len(pending) > 2 * len(first):
                yield oldest()
        while pending:
            yield oldest()
        if any(list(pool.map(_has_changed, range(len(first))))):
            raise KeepsState
    except BrokenProcessPool:
        raise Failure("a process that was encoding rows has died, perhaps for lack of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)
