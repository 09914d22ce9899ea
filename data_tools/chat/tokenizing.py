"""From rendered text to ids, where only the template's own markers are special tokens.

A marker in a message is escaped before the template sees it, by a character inside it that no text has. It then comes
out as the ordinary tokens that spell it.
"""

import re
import string
from array import array
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from typing import Any

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerBase

from onepan.weights import vocab

CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a long text can fit
ESCAPE = "\ufdd0"  # Unicode sets it aside for a program's own use
_TAG = re.compile(
    r"think|thought|reasoning|tool|function|python_tag|answer|arg_(key|value)|^<channel\|>|^<\|channel>", re.I
)
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_TAIL = 64  # characters; no token reaches further back than this from the end of a prompt
_ANCHORS = ("\n", "a", "0")
_SPANS_SPACE = re.compile("[!-~][ Ġ▁]")  # as vocabularies spell a space
_PROBE = "It's  a 1234 5.\n\n x = (y+12)/3.5's \t é 字 - ... 'll z "
_MOST_WORDS = 2**18
_LONGEST_WORD = 100  # characters


def as_text(marker: str) -> str:
    return marker[0] + ESCAPE + marker[1:]


def ids_of(backend: Tokenizer, text: str) -> list[int]:
    """Encode text without adding special tokens."""
    return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)


class Words(dict[str, bytes]):
    """A tokenizer that caches the ids of words. Most of its time otherwise goes to finding where they end.

    A text is cut only between two characters that stand side by side in no token, so the ids are the tokenizer's own:
    before a space, and between numbers and punctuation, since 12*3=36 seldom recurs, but its numbers and signs do.
    """

    def __init__(self, backend: Tokenizer) -> None:
        self._backend, tokens = backend, "\n".join(backend.get_vocab())
        joined = re.findall("(?=(.)[0-9])", tokens), re.findall("(?<=[0-9])(.)", tokens)
        before, after = (re.escape("".join(set(string.punctuation) - {*used})) for used in joined)
        edges = f"|(?=[0-9])(?<=[{before}])|(?<=[0-9])(?=[{after}])" if before and after else ""
        self._cuts = re.compile(f"(?![a-zA-Z])(?:(?= )(?<=[!-~]){edges})")  # letters are ruled out first, for speed
        strips = any(token.rstrip or token.single_word for token in backend.get_added_tokens_decoder().values())
        self.remembers = isinstance(backend.model, models.BPE) and not strips and not _SPANS_SPACE.search(tokens)
        self.remembers &= self.ids(_PROBE) == ids_of(backend, _PROBE)  # some put a space before every text

    def __missing__(self, word: str) -> bytes:
        packed = array("i", ids_of(self._backend, word)).tobytes()
        if len(self) >= _MOST_WORDS:
            self.clear()
        if len(word) <= _LONGEST_WORD:
            self[word] = packed
        return packed

    def ids(self, text: str) -> list[int]:
        if not self.remembers:
            return ids_of(self._backend, text)
        return array("i", b"".join(map(self.__getitem__, self._cuts.split(text)))).tolist()


def _continued(encode: Callable[[str], list[int]], text: str) -> list[int]:
    """Encode text as a continuation, without the space that some tokenizers put before the start of a text."""
    for anchor in _ANCHORS:
        before, both = encode(anchor), encode(anchor + text)
        if both[: len(before)] == before:
            return both[len(before) :]
    return encode(text)


class Tokens:
    """Tokenizes rendered text. `markers` are the special tokens, and other added tokens that the template writes."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: str) -> None:
        self._tokenizer = tokenizer
        special = vocab.special_ids(tokenizer)
        self.special = tuple(tokenizer.convert_ids_to_tokens(sorted(special)))
        added = {token.content: n for n, token in tokenizer.added_tokens_decoder.items()}
        self.markers = {
            text: n for text, n in added.items() if n in special or (_BRACKETED.fullmatch(text) and text in template)
        }
        self.any_marker = _pattern(list(self.markers))
        self._escapable = _pattern([text for text in self.markers if len(text) > 1 and not _TAG.search(text)])
        self._tail_ids = lru_cache(64)(self.ids)

    def _copy(self) -> Tokenizer:
        """Copy the backend without truncation or padding, since the original keeps its last caller's settings."""
        backend = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        return backend

    @cached_property
    def _backend(self) -> Tokenizer:
        return self._copy()

    def description(self) -> str:
        return str(self._backend.to_str())

    @cached_property
    def _words(self) -> Words:
        return Words(self._backend)

    @cached_property
    def _spelling_backend(self) -> Tokenizer:
        backend = self._copy()
        backend.add_special_tokens(list(self.markers))
        backend.encode_special_tokens = True
        return backend

    def escaped(self, value: Any) -> Any:
        """Escape the markers in the value's strings. Think and tool tags stay as they are."""
        if isinstance(value, str):
            return self._escapable.sub(lambda match: as_text(match[0]), value)
        if isinstance(value, dict):
            return {name: self.escaped(inner) for name, inner in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list) else value

    def _spelled(self, piece: str, ids_in_place: list[int]) -> list[int]:
        """Encode the text between two markers, spelling out any escaped marker in it as ordinary tokens."""
        if ESCAPE not in piece:
            return ids_in_place
        spell = partial(ids_of, self._spelling_backend)
        text = piece.replace(ESCAPE, "")
        return spell(text) if spell(piece) == ids_in_place else _continued(spell, text)

    def ids(self, text: str) -> list[int]:
        if ESCAPE not in text:
            return self._words.ids(text)
        encoding, marker_ids = self._backend.encode(text, add_special_tokens=False), set(self.markers.values())
        ids: list[int] = []
        between: list[int] = []
        start = 0
        for token, (token_start, token_end) in zip(encoding.ids, encoding.offsets):
            if token in marker_ids:
                ids += [*self._spelled(text[start:token_start], between), token]
                between, start = [], token_end
            else:
                between.append(token)
        return ids + self._spelled(text[start:], between)

    def _following(self, before: str, text: str) -> list[int]:
        if not before:
            return self.ids(text)
        tail = before[-_TAIL:]
        tail = tail[max((match.start() for match in self.any_marker.finditer(tail)), default=0) :]
        tail_ids, both = self._tail_ids(tail), self.ids(tail + text)
        return both[len(tail_ids) :] if both[: len(tail_ids)] == tail_ids else _continued(self.ids, text)

    def after(self, before: str, text: str, most: int) -> list[int]:
        """Encode text that follows `before`, with no merge across the join. The ids may stop anywhere past `most`."""
        size = CHARACTERS_PER_TOKEN * (most + _TAIL)
        while len(ids := self._following(before, text[:size])) < most + _TAIL and size < len(text):
            size *= 4
        return ids


def _pattern(texts: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
