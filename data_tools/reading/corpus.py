"""Packed folders as a recipe's data: their blocks numbered end to end, and the blocks held out from them."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain

import numpy as np

from common.console import say
from common.errors import require
from common.models import vocab
from common.models.source import Source
from common.world import join
from data_tools.reading.held_out import HeldOut
from data_tools.reading.packed import Blocks, Packed

Address = tuple[Blocks, int, int]  # a split, a block's number in it, and the id that ends a document there


class PackedData:
    """`most_held_out` thins the held-out blocks evenly (0: all). `threads` read the blocks of one call."""

    def __init__(
        self, source: Source, data: Sequence[str], eval_data: Sequence[str], most_held_out: int = 0, threads: int = 0
    ) -> None:
        self.source = source
        self._map = ThreadPoolExecutor(threads).map if threads else map
        self.folders = [self.open(name) for name in data]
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

    def read(self, addresses: Sequence[Address]) -> list[tuple[np.ndarray, int]]:
        return list(self._map(lambda address: (address[0][address[1]], address[2]), addresses))

    def blocks(self, rows: Sequence[int]) -> list[tuple[np.ndarray, int]]:
        """For each row of a Plan over `sizes`, the block's ids and the id that ends a document in it."""
        return self.read([self._address(row) for row in rows])

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of up to ten thousand blocks, in which each folder has its share."""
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
        """The UTF-8 bytes of each id's text."""
        return np.array([len(text) for text in vocab.token_bytes(self.source.tokenizer)] + [0] * self.source.vocab_size)
