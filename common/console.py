"""What the user reads: notes and progress bars."""

import os
import re
import sys
from typing import Any

from tqdm import tqdm

from common.credentials import redacted

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that text from a file cannot drive the terminal, and hide credentials."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], redacted(text))


def _is_main() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print once, however many ranks call it."""
    if _is_main():
        encoding = sys.stdout.encoding or "utf-8"  # a cluster's locale may be plain ASCII
        tqdm.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def progress(**options: Any) -> tqdm:
    """Make a progress bar that only the first rank shows. In a log file it is seldom redrawn."""
    interval = 0.2 if sys.stderr.isatty() else 30
    return tqdm(disable=not _is_main(), dynamic_ncols=True, mininterval=interval, maxinterval=60, **options)
