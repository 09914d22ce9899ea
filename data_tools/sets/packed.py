"""Packed data: a manifest.json beside .npy shards of shape (blocks, seq_len), and such folders as a recipe's data."""

import bisect
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from common.console import say
from common.models.source import Source
from common.world import join
from data_tools.rows.rows import MANIFEST, signature
from data_tools.sets.held_out import HeldOut
from onepan.errors import UserError, first_line, require
from onepan.weights import vocab

FORMAT = 1
SCAN_BYTES = 2**33  # start-up reads all of a split up to this size, and an even sample of a larger one


def _shard(path: Path, blocks: Any, seq_len: int) -> np.ndarray:
    """Memory-map a shard, for which the manifest states so many blocks."""
    require(path.is_file(), f"{path} is in the manifest but missing")
    try:
        shard = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, OSError) as error:
        raise UserError(f"{path} is truncated or not a .npy file of integers: {first_line(error)}") from None
    require(shard.dtype.kind in "iu" and shard.ndim == 2, f"{path} is not a table of integers")
    expected = f"the manifest says {blocks!r} blocks of {seq_len}"
    require(shard.shape == (blocks, seq_len), f"{path} has shape {shard.shape}, but {expected}")
    return shard


@dataclass
class Blocks:
    """One split of a packed folder. An item is a block's ids, and the id that ends a document in it."""

    paths: list[Path]
    shards: list[np.ndarray]
    seq_len: int
    eos: int
    vocab_size: int

    def __post_init__(self) -> None:
        self._starts = [0, *itertools.accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def _checked(self, ids: np.ndarray, path: Path) -> np.ndarray:
        for extreme in (int(ids.min()), int(ids.max())):
            vocabulary = f"the model's vocabulary of {self.vocab_size}"
            require(0 <= extreme < self.vocab_size, f"{path} holds the id {extreme}, outside {vocabulary}")
        return ids

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        n = bisect.bisect_right(self._starts, index) - 1
        return self._checked(np.array(self.shards[n][index - self._starts[n]], np.int64), self.paths[n]), self.eos

    def where(self, index: int) -> str:
        n = bisect.bisect_right(self._starts, index) - 1
        return f"{self.paths[n]}, block {index - self._starts[n]}"

    def scan(self) -> str:
        """Check the ids, and return a digest of them."""
        digest = hashlib.sha256(str(len(self)).encode())
        stride = 1 + sum(shard.nbytes for shard in self.shards) // SCAN_BYTES
        for path, shard in zip(self.paths, self.shards):
            rows = max(1, 2**20 // shard.shape[1])
            for start in range(0, len(shard), rows * stride):
                digest.update(self._checked(np.ascontiguousarray(shard[start : start + rows]), path).data)
        return digest.hexdigest()[:16]


def _manifest(name: str) -> Path:
    return Path(name) if Path(name).name == MANIFEST else Path(name, MANIFEST)


def _open(name: str, source: Source) -> tuple[Blocks, Blocks]:
    """Check a packed folder against the model, and return its train split and its eval split."""
    path = _manifest(name)
    require(path.is_file(), f"{name} has no {MANIFEST}; pack text into such a folder with data_tools/pack.py")
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}") from None
    require(isinstance(manifest, dict) and "train_shards" in manifest, f"{path} has no train_shards")
    require(manifest.get("format", FORMAT) in range(FORMAT + 1), f"{path} is in a format that this onepan lacks")
    seq_len, eos = manifest.get("seq_len", 8192), manifest.get("eos_token_id", source.tokenizer.eos_token_id)
    require(isinstance(seq_len, int) and seq_len > 1, f"{path}: seq_len must be a whole number above 1")

    def split(entries: Any) -> Blocks:
        fits = isinstance(entries, list) and all(isinstance(e, dict) and {"path", "blocks"} <= {*e} for e in entries)
        require(fits, f'{path}: shards must be a list of {{"path": ..., "blocks": ...}}')
        paths = [path.parent / str(entry["path"]).replace("\\", "/") for entry in entries]
        shards = [_shard(file, entry["blocks"], seq_len) for file, entry in zip(paths, entries)]
        return Blocks(paths, shards, seq_len, eos, source.vocab_size)

    splits = split(manifest["train_shards"]), split(manifest.get("eval_shards") or [])
    if (packed_with := manifest.get("tokenizer_fingerprint")) is not None:
        problem = f"{name} was packed with another tokenizer ({manifest.get('tokenizer_name')}) than {source.name}'s"
        require(packed_with == source.vocabulary_fingerprint(), problem)
    problem = f"{name} has blocks of {seq_len}, longer than the context of {source.name}, {source.context}"
    require(seq_len <= (source.context or seq_len), f"{problem}; pack with a lower --seq-len, or pass --yarn-factor")
    return splits


class PackedData:
    """Packed folders as data. `most_held_out` thins held-out blocks evenly (0: all). `threads` read a call's blocks."""

    def __init__(
        self, source: Source, data: Sequence[str], eval_data: Sequence[str], most_held_out: int = 0, threads: int = 0
    ) -> None:
        self.source = source
        self._map = ThreadPoolExecutor(threads).map if threads else map
        self._folders, self._eval_folders = ([_open(name, source) for name in names] for names in (data, eval_data))
        self.sources = {str(path): signature(str(path)) for path in map(_manifest, data)}
        self._train = [train for train, _ in self._folders]
        self.sizes = list(map(len, self._train))
        splits = [held or train for train, held in self._eval_folders] or [held for _, held in self._folders]
        groups = [[(blocks, n) for n in range(len(blocks))] for blocks in splits]
        if not any(groups):  # a manifest without eval shards: keep each folder's tail
            self.sizes = [size - min(256, math.ceil(size / 100)) * (size >= 20) for size in self.sizes]
            tails = zip(self._train, self.sizes)
            groups, eval_data = [[(train, n) for n in range(size, len(train))] for train, size in tails], []
            say(f"--data has no eval shards: {sum(map(len, groups))} of its last blocks are held out")
        self.held_out = HeldOut.of(eval_data, groups) if eval_data else HeldOut(itertools.chain(*groups))
        if 0 < most_held_out < len(self.held_out):
            self.held_out = self.held_out.only([n * len(self.held_out) // most_held_out for n in range(most_held_out)])

    def _place(self, row: int) -> tuple[Blocks, int]:
        starts = [0, *itertools.accumulate(self.sizes)]
        n = bisect.bisect_right(starts, row) - 1
        return self._train[n], row - starts[n]

    def where(self, row: int) -> str:
        blocks, index = self._place(row)
        return blocks.where(index)

    def read(self, held_out: Sequence[tuple[Blocks, int]]) -> list[tuple[np.ndarray, int]]:
        return list(self._map(lambda place: place[0][place[1]], held_out))

    def blocks(self, rows: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        """Read each row of a Plan over `sizes`, as the block's ids and the id that ends a document in it."""
        return self.read(list(map(self._place, rows)))

    @property
    def lengths(self) -> np.ndarray:
        """The lengths of up to ten thousand blocks, in which each folder has its share."""
        counts = np.ceil(np.array(self.sizes) * min(1, 10**4 / max(1, sum(self.sizes))))
        return np.repeat([train.seq_len for train in self._train], counts.astype(int))

    def _scan(self) -> dict[str, str]:
        folders = {"data": self._folders, "eval_data": self._eval_folders}
        return {flag: " ".join(train.scan() + held.scan() for train, held in some) for flag, some in folders.items()}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return join().on_main(self._scan)

    @cached_property
    def token_sizes(self) -> np.ndarray:
        """The length in UTF-8 bytes of each id's text."""
        return np.array([len(text) for text in vocab.token_bytes(self.source.tokenizer)] + [0] * self.source.vocab_size)
