"""Errors that are told in one line, because they are no bug: a wrong flag, a bad file, a full disk."""

import os
import re
import sysconfig
import traceback
from functools import cache
from pathlib import Path

PACKAGES = ("onepan", "common", "data_tools")  # the shared code
TRACEBACK_SWITCH = "ONEPAN_TRACEBACK"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED")
_LOST_RANK = re.compile(r"Connection (closed|reset) by|Broken pipe|remote process exited|ncclRemoteError")


class Failure(Exception):
    """The run cannot go on, and the message says why. Any notes are printed before it."""

    exit_code = 1


class UserError(Failure):
    """A mistake in a flag or a file."""

    exit_code = 2


class ExternalFailure(Failure):
    """Something that the run relies on has failed, such as a server or a judge. All ranks know, and can still save."""


class UserCodeError(UserError, ExternalFailure):
    """A reward, tool or environment of the user's has failed."""


def require(condition: object, message: str) -> None:
    """Unless the condition holds, end the program with this message and exit code 2."""
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def keep_traceback(error: BaseException) -> None:
    """If the switch is on, make the traceback a note, which can travel to the rank that prints."""
    if os.environ.get(TRACEBACK_SWITCH, "0") not in ("", "0") and not hasattr(error, "__notes__"):
        error.__suppress_context__ = False
        error.add_note("".join(traceback.format_exception(error)))


@cache
def _is_installed(folder: Path) -> bool:
    """Whether pip manages this folder. With `--target`, a package lies anywhere, beside its own metadata."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    return folder.name.isidentifier() and any(folder.parent.glob(f"{folder.name}-*.dist-info"))


@cache
def author_of(file: str) -> str:
    """Whose code a file is: onepan's, a library's or the user's."""
    root = Path(__file__).parent.parent
    if file.startswith(tuple(str(root / package) + os.sep for package in PACKAGES)):
        return "onepan"
    is_standard = file.startswith(("<frozen", sysconfig.get_path("stdlib")))
    return "library" if is_standard or any(map(_is_installed, Path(file).parents)) else "user"


def explained(error: Exception, memory_advice: str = "") -> Exception | None:
    """The short form of an error, or None for a bug, which needs its traceback."""
    frames = traceback.extract_tb(error.__traceback__)[1:]  # the first caught it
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
