"""For a semi-autoregressive model: its stored shape, and cutting tokens into its chunks."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from common.flags import spelled
from onepan.errors import require
from onepan.tree.example import Example
from onepan.weights import vocab
from onepan.weights.source import Source

SHAPE_FILE, FORMAT = "seminat_config.json", 2

Chunk = tuple[int, ...]
Draw = Callable[[int], tuple[int, int]]  # a chunk's length -> how many of its tokens are kept, and how many known


@dataclass(frozen=True)
class Shape:
    FILE: ClassVar[str] = SHAPE_FILE

    chunk_size_limit: int = 4
    chunking: str = "words"
    decoder_layers: int = 2
    decoder: str = "mlp"
    decoder_window: int = 64
    chunk_prompts: bool = True

    @classmethod
    def of(cls, source: Source, cfg: object) -> "Shape":
        """That of an export, which the flags may only repeat; or else what the flags say."""
        given = {name: value for name in asdict(cls()) if (value := getattr(cfg, name, None)) is not None}
        if not (path := Path(source.name, SHAPE_FILE)).exists():
            return cls(**given)
        source.is_a_backbone = True
        with source.loading(SHAPE_FILE):
            stored = json.loads(path.read_bytes())
            require(stored.pop("format") <= FORMAT, f"{path} was written by a newer onepan")
            shape = cls(**stored)
        for name, value in given.items():
            made_with = getattr(shape, name)
            require(value == made_with, f"{spelled(name)} is {value}, but {source.name} was made with {made_with}")
        return shape

    def stored(self) -> bytes:
        return (json.dumps({"format": FORMAT, **asdict(self)}, indent=2) + "\n").encode()


class Step(NamedTuple):
    """One step of writing."""

    kept: Chunk  # what the backbone goes on from: the start of `wanted`, or all of it
    wanted: Chunk  # what the decoder is to predict
    known: int  # how many of those the decoder has been told already


class Chunker:
    """Cuts tokens into chunks and numbers them. As sequences of those numbers, examples fit the prefix tree."""

    def __init__(self, shape: Shape, starts_word: np.ndarray, stop: Sequence[int]) -> None:
        self.shape, self.starts_word, self.stop = shape, starts_word, set(stop)
        self.limit = shape.chunk_size_limit
        self.numbers: dict[Step, int] = {}
        self.steps: list[Step] = []
        self.chunks: list[Chunk] = []
        self.number((0,))  # an idle rank runs chunk 0

    @classmethod
    def of(cls, shape: Shape, tokenizer: PreTrainedTokenizerBase, stop: Sequence[int]) -> "Chunker":
        starts = [text[:1].isspace() or shape.chunking == "fixed" for text in vocab.token_bytes(tokenizer)]
        return cls(shape, np.array(starts), stop)

    def fresh(self) -> "Chunker":
        """Numbers only have to hold within one update."""
        return Chunker(self.shape, self.starts_word, list(self.stop))

    def number(self, chunk: Chunk, kept: int | None = None, known: int = 0) -> int:
        step = Step(chunk[:kept], chunk, known)
        if step not in self.numbers:
            self.numbers[step] = len(self.steps)
            self.steps.append(step)
            self.chunks.append(step.kept)
        return self.numbers[step]

    def _chunk_at(self, ids: list[int], start: int) -> Chunk:
        """As many whole words as fit; a longer word is split. A chunk never goes past an end token."""
        ends = range(start + 1, min(start + self.limit, len(ids)) + 1)
        forced = next((end for end in ends if ids[end - 1] in self.stop), None)
        between_words = (end for end in reversed(ends) if end == len(ids) or self.starts_word[ids[end]])
        return tuple(ids[start : forced or next(between_words, ends[-1])])

    def _numbered(self, ids: list[int], draw: Draw | None = None) -> list[int]:
        """After a chunk that is cut short, the next one starts where it was cut."""
        numbers, start = [], 0
        while start < len(ids):
            chunk = self._chunk_at(ids, start)
            kept, known = draw(len(chunk)) if draw else (len(chunk), 0)
            numbers.append(self.number(chunk, kept, known))
            start += kept
        return numbers

    def prompt(self, ids: Sequence[int]) -> list[int]:
        return self._numbered(list(ids)) if self.shape.chunk_prompts else [self.number((token,)) for token in ids]

    def example(self, example: Example, draw: Draw | None = None) -> Example:
        """Prompts and answers are cut apart, so a chunk is all target or not at all."""
        branches = []
        for ids, is_target in example.branches:
            numbers: list[int] = []
            marks: list[bool] = []
            for n, part in enumerate(np.split(ids, np.flatnonzero(np.diff(is_target)) + 1)):
                is_answer = n % 2 == 1
                numbers += self._numbered(part.tolist(), draw) if is_answer else self.prompt(part.tolist())
                marks += [is_answer] * (len(numbers) - len(marks))
            branches.append((numbers, marks))
        return example.with_branches(branches)

    def n_wanted(self, examples: Sequence[Example]) -> int:
        """How many tokens the decoder predicts for these chunked examples."""
        targets = (n for example in examples for ids, is_target in example.branches for n in ids[is_target])
        return sum(len(self.steps[n].wanted) for n in targets)

    def _padded(self, chunks: Sequence[Chunk]) -> np.ndarray:
        rows = [chunk + (-1,) * (self.limit - len(chunk)) for chunk in chunks]
        return np.array(rows, np.int64).reshape(-1, self.limit)

    def tokens(self, numbers: np.ndarray) -> np.ndarray:
        """[chunks, K] the kept tokens, padded on the right with -1; likewise the next two."""
        return self._padded([self.chunks[n] for n in numbers.flat])

    def wanted(self, numbers: np.ndarray) -> np.ndarray:
        return self._padded([self.steps[n].wanted for n in numbers.flat])

    def known(self, numbers: np.ndarray) -> np.ndarray:
        return self._padded([self.steps[n].wanted[: self.steps[n].known] for n in numbers.flat])

    def last_tokens(self, numbers: np.ndarray) -> np.ndarray:
        return np.array([self.chunks[n][-1] for n in numbers.flat], np.int64)
