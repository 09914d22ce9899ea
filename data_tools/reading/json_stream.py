"""Stepping through JSON text a value at a time, with line numbers, in little memory."""

import json
import re
from collections.abc import Iterator
from typing import Any

from common.errors import UserError
from data_tools.reading.formats import is_cut_short
from data_tools.reading.text_files import MAX_ROW, Text

_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # joined files have byte-order marks inside, and DOS ends a file with ^Z


class JsonStream:
    def __init__(self, text: Text) -> None:
        self.line = 1
        self._text = text
        self._buffer = ""
        self._at = 0
        self._decoder = json.JSONDecoder()

    def _more(self) -> bool:
        more = self._text.read(max(2**18, len(self._buffer) - self._at))
        self._buffer = self._buffer[self._at :] + more
        self._at = 0
        return bool(more)

    def _move(self, to: int) -> None:
        self.line += self._buffer.count("\n", self._at, to)
        self._at = to

    def error(self, message: str) -> UserError:
        return UserError(f"{self._text.path}, line {self.line}: {message}")

    def peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._move(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
            if len(self._buffer) - self._at > 2**16 or not self._more():  # so that no number is cut in two
                return self._buffer[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        """Step over this character, if it comes next."""
        found = self.peek() == character
        if found:
            self._move(self._at + 1)
        return found

    def _decode(self, offset: int) -> tuple[Any, int]:
        """The value that starts so far ahead, and where it ends."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._at + offset)
            except json.JSONDecodeError as error:
                fault = self.line + self._buffer.count("\n", self._at, error.pos)
                end = len(self._buffer) if is_cut_short(error) else error.pos
                if end - self._at <= MAX_ROW:
                    if is_cut_short(error) and self._more():
                        continue
                    found = f", at line {fault}" if fault != self.line else ""
                    raise self.error(f"not valid JSON ({error.msg.removesuffix(' at')}{found})") from None
            except (RecursionError, ValueError):
                raise self.error("the row is nested too deeply, or has a number that is too long") from None
            if end - self._at > MAX_ROW:
                raise self.error(f"the row is longer than {MAX_ROW:,} characters")
            return value, end

    def value(self) -> Any:
        """The value that `peek` has found."""
        value, end = self._decode(0)
        self._move(end)
        return value

    def first_element(self) -> Any:
        """Of the array that `peek` has found, without moving. An empty array has None."""
        start = _SPACE.match(self._buffer, self._at + 1).end()  # type: ignore[union-attr]
        if self._buffer[start : start + 1] in ("]", ""):
            return None
        return self._decode(start - self._at)[0]

    def elements(self) -> Iterator[tuple[int, Any]]:
        """The line and value of each element of the next array."""
        self.skip("[")
        while not self.skip("]"):
            if not self.peek():
                raise self.error("the file ends inside its array")
            yield self.line, self.value()
            self.skip(",")

    def members(self) -> Iterator[str]:
        """The keys of the next object. After each, the caller reads its value."""
        self.skip("{")
        while not self.skip("}"):
            name = self.value() if self.peek() == '"' else None
            if name is None or not self.skip(":"):
                raise self.error("not valid JSON (expected a key in double quotes and a colon, or a closing brace)")
            self.peek()
            yield name
            self.skip(",")
