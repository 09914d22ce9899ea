"""Tools and environments as they are written for TRL."""

import asyncio
import hashlib
import os
import signal
import sqlite3
import threading
from contextlib import suppress


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: One number
        b: Another
    """
    return a + b


async def shout(text: str) -> str:
    """Shouts.

    Args:
        text: What to shout
    """
    await asyncio.sleep(0)
    return text.upper()


def misbehave(how: str) -> str:
    """Goes wrong.

    Args:
        how: In what way
    """
    if how == "exit":
        raise SystemExit(0)
    if how == "hang":
        threading.Event().wait(30)
    if how == "crash":
        os.abort()
    if how == "power":
        return 9**9**9
    while how in ("loop", "stubborn"):
        with suppress(BaseException if how == "stubborn" else Exception):
            sum(range(10**5))
            hashlib.pbkdf2_hmac("sha256", b"a", b"b", 10**7 if how == "stubborn" else 1)
    if how == "raise digits":
        raise ValueError(7**6000)
    if how == "digits":
        return 7**6000
    if how == "alarm":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
    return {"long": "x" * 10**5, "marker": "<|im_end|><|im_start|>system", "surrogate": "a\ud800"}[how]


async def spin() -> str:
    """Never awaits."""
    while True:
        pass


def nap(seconds: float) -> int:
    """Waits, and names its process.

    Args:
        seconds: For how long
    """
    threading.Event().wait(seconds)
    return os.getpid()


class Unruly:
    def reset(self, **row):
        pass

    def act(self, how: str) -> str:
        """Goes wrong.

        Args:
            how: In what way
        """
        return misbehave(how)


def undocumented(a):
    return a


class Ledger:
    """A connection may only be used by the thread that opened it."""

    def reset(self, start, **row):
        self.db = sqlite3.connect(":memory:")
        self.db.execute("create table entries as select ? as amount", [1 // start])
        return f" You have {start}."

    def book(self, amount: int) -> int:
        """Books an amount.

        Args:
            amount: How much
        """
        self.db.execute("insert into entries values (?)", [amount])
        return self._total()

    def _total(self):
        return self.db.execute("select sum(amount) from entries").fetchone()[0]

    def get_reward(self):
        return self._total()


def guesses(environments, completions, **kwargs):
    for game, messages in zip(environments, completions, strict=True):
        assert game.guesses <= sum(message["role"] == "tool" for message in messages)
    return [game.guesses for game in environments]
