"""What a run remembers of an input, so that a resume can tell whether it has changed."""

import hashlib
import json
from collections.abc import Mapping
from typing import Self


def digest(value: object) -> str:
    """Hash any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Fingerprint(str):
    """A digest, and what a resume compares beside it.

    `parts` are digests of what belongs to the input, such as a model's config. If the digest is of something that
    was derived from files, such as their tokens, `files` is that of the files themselves. A `note` says why the input
    is not what its flag names.
    """

    parts: dict[str, str]
    files: str | None
    note = ""

    def __new__(cls, value: str, parts: Mapping[str, str] | None = None, files: str | None = None) -> Self:
        self = super().__new__(cls, value)
        self.parts = dict(parts or {})
        self.files = files
        return self
