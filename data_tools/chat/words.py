"""A tokenizer that caches the ids of words. Most of its time otherwise goes to finding where they end.

A text is cut only between two characters that stand side by side in no token, so the ids are the tokenizer's own.
"""

import re
import string
from array import array
from collections.abc import Callable

from tokenizers import Tokenizer, models

_SPACE = re.compile(" (?<=[!-~] )")  # after a printable character
_SPANS_SPACE = re.compile("[!-~][ Ġ▁]")  # as vocabularies spell a space
_PROBE = "It's  a 1234 5.\n\n x = (y+12)/3.5's \t é 字 - ... 'll z "
_MOST_WORDS = 2**18
_LONGEST_WORD = 100  # characters


def ids_of(backend: Tokenizer, text: str) -> list[int]:
    """Encode text without adding special tokens."""
    return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _edges_of_numbers(tokens: str) -> re.Pattern[str]:
    """Build a regex that splits numbers from punctuation: 12*3=36 seldom recurs, but its numbers and signs do."""
    joined_before = re.findall("(?=(.)[0-9])", tokens)
    joined_after = re.findall("(?<=[0-9])(.)", tokens)
    before, after = (re.escape("".join(set(string.punctuation) - {*used})) for used in (joined_before, joined_after))
    return re.compile(f"(?<=[{before}])(?=[0-9])|(?<=[0-9])(?=[{after}])" if before and after else "(?!)")


class _WordCache(dict[str, bytes]):
    """A cache of encoded words. It is faster than functools', whose bookkeeping costs as much as the lookup."""

    def __init__(self, encode: Callable[[str], bytes]) -> None:
        self._encode = encode

    def __missing__(self, word: str) -> bytes:
        packed = self._encode(word)
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = packed
        return packed


class Words:
    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend
        self._pieces = _WordCache(lambda piece: array("i", ids_of(backend, piece)).tobytes())
        self._words = _WordCache(lambda word: self._by_pieces(" " + word))
        tokens = "\n".join(backend.get_vocab())
        self._edges = _edges_of_numbers(tokens)
        strips = any(token.rstrip or token.single_word for token in backend.get_added_tokens_decoder().values())
        can_cut = isinstance(backend.model, models.BPE) and not strips and not _SPANS_SPACE.search(tokens)
        # Some tokenizers put a space before every text, and so before every piece.
        self.remembers = can_cut and self._by_words(_PROBE) == ids_of(backend, _PROBE)

    def _by_pieces(self, word: str) -> bytes:
        return b"".join(map(self._pieces.__getitem__, self._edges.split(word)))

    def _by_words(self, text: str) -> list[int]:
        first, *later = _SPACE.split(text)
        return array("i", self._by_pieces(first) + b"".join(map(self._words.__getitem__, later))).tolist()

    def ids(self, text: str) -> list[int]:
        return self._by_words(text) if self.remembers else ids_of(self._backend, text)
