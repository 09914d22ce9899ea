"""Running a program on all ranks, and reporting an error in one short message."""

import re
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from typing import NoReturn, TypeVar

from common import credentials, process
from common.cli import parse
from common.console import printable
from common.flags import Bounded, RunFlags, with_flags
from onepan.errors import Failure, author_of, first_line, is_out_of_memory, keep_traceback

C = TypeVar("C")
_LOST_RANK = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError")


def _explained(error: Exception, memory_advice: str = "") -> Exception | None:
    """Return the short form of an error, or None for a bug, which needs its traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # without the frame that caught the error
    authors = [author_of(frame.filename) for frame in reversed(frames)]
    caller = next((author for author in authors if author != "library"), "user")
    if isinstance(error, Failure) or (isinstance(error, OSError) and caller == "onepan"):
        return error
    text = str(error) if isinstance(error, RuntimeError) else ""  # torch has no classes for most of these
    if memory_advice and is_out_of_memory(error):
        return Failure(f"out of memory: {memory_advice}. ({first_line(error)[:120]})")
    if _LOST_RANK.search(text) and authors[:1] != ["user"]:
        return Failure(
            "another rank has died or cannot be reached; the same command resumes. If it was killed by signal 9, "
            "the machine may have run out of memory: lower --micro-tokens"
        )
    return None


def _report(error: BaseException, short: object) -> None:
    keep_traceback(error)
    notes = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    print(printable(f"{notes}\nonepan: error: {with_flags(str(short))}\n"), file=sys.stderr, flush=True)


def tool(main: Callable[[], object]) -> None:
    """Run a program of one process."""
    process.print_library_notes()
    if "transformers" in sys.modules:  # some tools start quickly without it
        process.quieten_libraries()
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        short = _explained(error)
        if short is None:
            raise
        _report(error, short)
        sys.exit(getattr(short, "exit_code", 1))


def launch(main: Callable[[C], object], config: type[C], aliases: Mapping[str, str] | None = None) -> NoReturn:
    """Parse the flags and run `main` on every rank. The first rank to fail says why, and the others leave quietly."""
    from common.world import Heartbeat, join  # torch is slow to import, and the plain tools do without it

    tool(join)
    world = join()
    code, heartbeat, flags = 0, None, Bounded()
    try:
        cfg = parse(config, aliases=aliases)
        flags = cfg if isinstance(cfg, Bounded) else flags
        process.configure(gathers_layers=flags.shards_weights() and world.size > 1)
        if world.size > 1:
            minutes = cfg.rank_timeout if isinstance(cfg, RunFlags) else RunFlags.rank_timeout
            heartbeat = Heartbeat(world.store, world.rank, world.size, minutes)
        main(cfg)
    except KeyboardInterrupt:
        sys.exit(130)
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            code = stop.code or 0
        else:  # sys.exit("why")
            code = 1
            if world.is_first_to_fail():
                print(printable(str(stop.code)), file=sys.stderr, flush=True)
        world.wait_to_leave()  # the launcher kills all ranks when one exits, and another may still be printing
    except Exception as error:
        is_first = world.is_first_to_fail()
        short = _explained(error, ", ".join(flags.memory_advice()))
        if short is None:
            trace = "".join(traceback.format_exception(error))
            if credentials.redacted(trace) == trace:
                raise
            sys.exit(printable(trace))  # Python's own handler, and wandb's, would print the credential
        code = getattr(short, "exit_code", 1)
        if is_first:
            _report(error, short)
        if world.size > 1:
            time.sleep(0.5)
    if heartbeat:
        heartbeat.end()
    if code == 0:
        world.close()
    sys.exit(code)
