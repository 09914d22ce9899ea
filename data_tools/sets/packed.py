"""Packed data: a manifest.json beside .npy shards of shape (blocks, seq_len), and such folders as a recipe's data."""

import bisect
import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from common.console import say
from common.models.source import Source
from common.world import join
from data_tools.rows.folders import MANIFEST
from data_tools.rows.rows import content_digest
from data_tools.sets.held_out import HeldOut
from onepan.errors import UserError, first_line, require
from onepan.weights import vocab

FORMAT = 1
SCAN_BYTES = 2**33  # start-up reads all of a split up to this size, and an even sample of a larger one


class Blocks:
    """One split of a packed folder, memory-mapped."""

    def __init__(self, folder: Path, entries: Any, seq_len: int, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.paths: list[Path] = []
        self.shards: list[np.ndarray] = []
        shaped = isinstance(entries, list) and all(
            isinstance(e, dict) and {"path", "blocks"} <= set(e) for e in entries
        )
        require(shaped, f'{folder / MANIFEST}: shards must be a list of {{"path": ..., "blocks": ...}}')
        for entry in entries:
            path = folder / str(entry["path"]).replace("\\", "/")
            require(path.is_file(), f"{path} is in the manifest but missing")
            try:
                shard = np.lib.format.open_memmap(path, mode="r")
            except (ValueError, EOFError, OSError) as error:
                raise UserError(f"{path} is truncated or not a .npy file of integers: {first_line(error)}") from None
            require(shard.dtype.kind in "iu" and shard.ndim == 2, f"{path} is not a table of integers")
            expected = f"the manifest says {entry['blocks']!r} blocks of {seq_len}"
            require(shard.shape == (entry["blocks"], seq_len), f"{path} has shape {shard.shape}, but {expected}")
            self.paths.append(path)
            self.shards.append(shard)
        self._starts = [0, *itertools.accumulate(map(len, self.shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def _checked(self, ids: np.ndarray, shard: int) -> np.ndarray:
        for extreme in (int(ids.min()), int(ids.max())):
            vocabulary = f"the model's vocabulary of {self.vocab_size}"
            require(0 <= extreme < self.vocab_size, f"{self.paths[shard]} holds the id {extreme}, outside {vocabulary}")
        return ids

    def __getitem__(self, index: int) -> np.ndarray:
        shard = bisect.bisect_right(self._starts, index) - 1
        return self._checked(np.array(self.shards[shard][index - self._starts[shard]], np.int64), shard)

    def where(self, index: int) -> str:
        shard = bisect.bisect_right(self._starts, index) - 1
        return f"{self.paths[shard]}, block {index - self._starts[shard]}"

    def scan(self) -> str:
        """Check the ids, and return a digest of them."""
        digest = hashlib.sha256(str(len(self)).encode())
        stride = 1 + sum(shard.nbytes for shard in self.shards) // SCAN_BYTES
        for number, shard in enumerate(self.shards):
            rows = max(1, 2**20 // shard.shape[1])
            for start in range(0, len(shard), rows * stride):
                digest.update(self._checked(np.ascontiguousarray(shard[start : start + rows]), number).data)
        return digest.hexdigest()[:16]


class Packed:
    def __init__(self, name: str, vocab_size: int) -> None:
        self.folder = Path(name).parent if Path(name).name == MANIFEST else Path(name)
        path = self.folder / MANIFEST
        require(path.is_file(), f"{name} has no {MANIFEST}; pack text into such a folder with data_tools/pack.py")
        try:
            self.manifest = manifest = json.loads(path.read_bytes())
        except ValueError as error:
            raise UserError(f"{path} is not valid JSON: {first_line(error)}") from None
        require(isinstance(manifest, dict) and "train_shards" in manifest, f"{path} has no train_shards")
        require(manifest.get("format", FORMAT) in range(FORMAT + 1), f"{path} is in a format that this onepan lacks")
        self.seq_len = manifest.get("seq_len", 8192)
        require(isinstance(self.seq_len, int) and self.seq_len > 1, f"{path}: seq_len must be a whole number above 1")
        self.train = Blocks(self.folder, manifest["train_shards"], self.seq_len, vocab_size)
        self.eval = Blocks(self.folder, manifest.get("eval_shards") or [], self.seq_len, vocab_size)


Address = tuple[Blocks, int, int]  # a split, a block's number in it, and the id that ends a document there


class PackedData:
    """Packed folders as data. `most_held_out` thins held-out blocks evenly (0: all). `threads` read a call's blocks."""

    def __init__(
        self, source: Source, data: Sequence[str], eval_data: Sequence[str], most_held_out: int = 0, threads: int = 0
    ) -> None:
        self.source = source
        self._map = ThreadPoolExecutor(threads).map if threads else map
        self.folders = [self.open(name) for name in data]
        self.sources = {str(f.folder / MANIFEST): content_digest(str(f.folder / MANIFEST)) for f in self.folders}
        self.eval_folders = [self.open(name) for name in eval_data]
        self.sizes = [len(folder.train) for folder in self.folders]
        splits = [(f.eval if len(f.eval) else f.train, self.eos(f)) for f in self.eval_folders]
        splits = splits or [(f.eval, self.eos(f)) for f in self.folders]
        groups = [[(blocks, n, eos) for n in range(len(blocks))] for blocks, eos in splits]
        self.held_out: HeldOut[Address] = HeldOut.of(eval_data, groups) if eval_data else HeldOut(chain(*groups))
        if not self.held_out:  # a manifest without eval shards: keep each folder's tail
            self.sizes = [size - min(256, math.ceil(size / 100)) * (size >= 20) for size in self.sizes]
            tails = zip(self.folders, self.sizes)
            self.held_out = HeldOut((f.train, n, self.eos(f)) for f, size in tails for n in range(size, len(f.train)))
            say(f"--data has no eval shards: {len(self.held_out)} of its last blocks are held out")
        if 0 < most_held_out < len(self.held_out):
            self.held_out = self.held_out.only([n * len(self.held_out) // most_held_out for n in range(most_held_out)])

    def open(self, name: str) -> Packed:
        folder, source = Packed(name, self.source.vocab_size), self.source
        packed_with = folder.manifest.get("tokenizer_fingerprint")
        require(
            packed_with is None or packed_with == source.vocabulary_fingerprint(),
            f"{name} was packed with another tokenizer ({folder.manifest.get('tokenizer_name')}) than {source.name}'s",
        )
        require(
            folder.seq_len <= (source.context or folder.seq_len),
            f"{name} has blocks of {folder.seq_len}, longer than the context of {source.name}, {source.context}; "
            "pack with a lower --seq-len, or pass --yarn-factor",
        )
        return folder

    def eos(self, folder: Packed) -> int:
        return folder.manifest.get("eos_token_id", self.source.tokenizer.eos_token_id)

    def _address(self, row: int) -> Address:
        for folder, size in zip(self.folders, self.sizes):
            if row < size:
                return folder.train, row, self.eos(folder)
            row -= size
        raise IndexError(row)

    def where(self, row: int) -> str:
        blocks, index, _ = self._address(row)
        return blocks.where(index)

    def read(self, addresses: Sequence[Address]) -> list[tuple[np.ndarray, int]]:
        return list(self._map(lambda address: (address[0][address[1]], address[2]), addresses))

    def blocks(self, rows: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        """Read each row of a Plan over `sizes`, as the block's ids and the id that ends a document in it."""
        return self.read([self._address(row) for row in rows])

    @property
    def lengths(self) -> np.ndarray:
        """The lengths of up to ten thousand blocks, in which each folder has its share."""
        counts = np.ceil(np.array(self.sizes) * min(1, 10**4 / max(1, sum(self.sizes))))
        return np.repeat([folder.seq_len for folder in self.folders], counts.astype(int))

    def _scan(self) -> dict[str, str]:
        folders = {"data": self.folders, "eval_data": self.eval_folders}
        return {name: " ".join(f.train.scan() + f.eval.scan() for f in group) for name, group in folders.items()}

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return join().on_main(self._scan)

    @cached_property
    def token_sizes(self) -> np.ndarray:
        """The length in UTF-8 bytes of each id's text."""
        return np.array([len(text) for text in vocab.token_bytes(self.source.tokenizer)] + [0] * self.source.vocab_size)
