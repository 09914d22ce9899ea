"""Errors that are reported in one line, because they are not bugs: a wrong argument, a bad file, a full disk."""

import logging
import math
import os
import re
import sysconfig
import traceback
from functools import cache
from operator import ge, gt, le
from pathlib import Path

PACKAGES = ("onepan", "common", "data_tools")  # the shared code
TRACEBACK_SWITCH = "ONEPAN_TRACEBACK"
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|ALLOC_FAILED")

log = logging.getLogger("onepan")  # for fallbacks and other notes


class Failure(Exception):
    """An error that stops the program, with a message that says why. Any notes are printed before it."""

    exit_code = 1


class UserError(Failure):
    """A mistake in an argument or a file. The message names an argument in backticks."""

    exit_code = 2


class ExternalFailure(Failure):
    """A failure of something external, such as a server or a judge. All ranks know of it, and can still save."""


class UserCodeError(UserError, ExternalFailure):
    """A failure in the user's reward, tool or environment."""


def require(condition: object, message: str) -> None:
    """Raise a UserError with this message unless the condition holds."""
    if not condition:
        raise UserError(message)


def require_within(
    name: str, value: float, at_least: float | None = None, above: float | None = None, at_most: float | None = None
) -> None:
    """Refuse a number that is outside the bounds that are given."""
    bounds = [("at least", at_least, ge), ("above", above, gt), ("at most", at_most, le)]
    stated = [(words, bound, holds) for words, bound, holds in bounds if bound is not None]
    is_within = all(math.isfinite(value) and holds(value, bound) for _, bound, holds in stated)
    wanted = " and ".join(f"{words} {bound}" for words, bound, _ in stated)
    require(is_within, f"{name} must be {wanted}, not {value}")


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:300]


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))
    )


def keep_traceback(error: BaseException) -> None:
    """Attach the traceback as a note if ONEPAN_TRACEBACK is on. A note can be sent to the rank that prints."""
    if os.environ.get(TRACEBACK_SWITCH, "0") not in ("", "0") and not hasattr(error, "__notes__"):
        error.__suppress_context__ = False
        error.add_note("".join(traceback.format_exception(error)))


@cache
def _is_installed(folder: Path) -> bool:
    """Tell whether pip manages this folder. pip can put a package in any target folder, beside its metadata."""
    if folder.name in ("site-packages", "dist-packages"):
        return True
    return folder.name.isidentifier() and any(folder.parent.glob(f"{folder.name}-*.dist-info"))


@cache
def author_of(file: str) -> str:
    """Tell whose code a file is: "onepan", "library" or "user"."""
    root = Path(__file__).parent.parent
    if file.startswith(tuple(str(root / package) + os.sep for package in PACKAGES)):
        return "onepan"
    is_standard = file.startswith(("<frozen", sysconfig.get_path("stdlib")))
    return "library" if is_standard or any(map(_is_installed, Path(file).parents)) else "user"
