"""Tokenize text into blocks of equal length for recipes/cpt_packed.py.

Each document gets the tokenizer's BOS, if it uses one, and its end-of-text token. Some documents are held out, and each
split is cut into blocks. Tokens in = tokens packed + for each split a remainder shorter than a block + any dropped.

    python data_tools/pack.py --data corpus/ --tokenizer HuggingFaceTB/SmolLM2-135M --seq-len 2048 --out packed
"""

import hashlib
import os
import shutil
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import compress, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.format import write_array_header_1_0

from common import cli
from common.console import progress, say
from common.flags import Bounded, flag
from common.launching import tool
from common.models.source import Source
from common.paths import lock_folder
from data_tools.rows import documents, rows
from data_tools.rows.documents import Piece
from data_tools.sets import packed
from data_tools.sets.held_out import first_groups
from onepan import files
from onepan.errors import require
from onepan.weights import vocab

BATCH = 2**20  # characters handed to the tokenizer at a time; it spreads them over all cores
ANCHOR = "a"
# A chat model's EOS is often the end of a turn, but its pretraining ended a document with one of these.
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>", "<｜end▁of▁sentence｜>")

Blocks = tuple[int, Iterator[np.ndarray]]  # how many there are, and each


@dataclass(kw_only=True)
class Config(Bounded):
    data: list[str]
    """Text, JSONL, JSON, CSV, Parquet or Arrow files (also compressed), folders, globs or hub datasets."""
    tokenizer: str
    """The tokenizer's hub name or folder."""
    out: str
    """A new folder."""
    seq_len: int = flag(8192, at_least=2)
    """Tokens in a block."""
    eval_fraction: float = flag(0.01, at_least=0, at_most=0.5)
    """Share of the tokens to hold out; at least one block unless this is 0."""
    eval_data: list[str] = field(default_factory=list)
    """Evaluate on this text instead, and hold nothing out."""
    text_column: str | None = None
    """By default text, content, document or body."""
    special_tokens: bool = False
    """Read markers such as <|endoftext|> in the text as those tokens, not as ordinary characters."""
    end_token: str | None = None
    """What ends a document. By default the tokenizer's end-of-text token, and not a chat model's end of turn."""
    shard_tokens: int = flag(2**28, at_least=2)
    """The most tokens in a file."""
    trust_remote_code: bool = False
    """Let the repository run its own Python code."""


def batches(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece.text) + 64
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def end_token(tokenizer: Any, named: str | None) -> str:
    usual = [name for name in END_OF_TEXT if tokenizer.chat_template and name in tokenizer.get_added_vocab()]
    token = named or (usual[0] if usual and tokenizer.eos_token not in usual else tokenizer.eos_token)
    wanted = token or "for the end of a text"
    require(token in tokenizer.get_vocab(), f"the tokenizer has no token {wanted}; see --end-token")
    return str(token)


def encode(batch: list[Piece], tokenizer: Any, cfg: Config) -> Iterator[list[int]]:
    """Yield the ids of each piece."""

    def ids_of(texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False}
        return tokenizer(texts, split_special_tokens=not cfg.special_tokens, **options)["input_ids"]

    # Some tokenizers put a space before every text. A piece from inside a document hides behind a word to avoid it.
    anchor, eos = ids_of([ANCHOR])[0], tokenizer.convert_tokens_to_ids(cfg.end_token)
    bos = [n for n in vocab.leading_ids(tokenizer) if n != eos]
    for piece, ids in zip(batch, ids_of([p.text if p.first else ANCHOR + p.text for p in batch])):
        if not piece.first:
            ids = ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids_of([piece.text])[0]
        yield bos * piece.first + ids + [eos] * piece.last


class Corpus:
    """Tokenized documents in a scratch file, with the length and a hash of each."""

    def __init__(self, cfg: Config, tokenizer: Any, file: IO[bytes], dtype: type) -> None:
        self._cfg, self._tokenizer, self._file, self._dtype = cfg, tokenizer, file, dtype
        self.lengths, self.keys = array("q"), array("Q")
        self.n_bytes = self.n_markers = 0

    def add(self, specs: Sequence[str]) -> None:
        """Tokenize these sources into the scratch file, reading the next batch while this one is tokenized."""
        cfg, length, digest = self._cfg, 0, hashlib.blake2b(digest_size=8)
        reader = batches(documents.read(specs, cfg.text_column))
        with ThreadPoolExecutor(1) as pool, progress(unit=" tokens", unit_scale=True, desc="packing") as bar:
            upcoming = pool.submit(next, reader, None)
            while batch := upcoming.result():
                upcoming = pool.submit(next, reader, None)
                for piece, ids in zip(batch, encode(batch, self._tokenizer, cfg)):
                    self._file.write(stored := np.array(ids, self._dtype).tobytes())
                    digest.update(stored)
                    length += len(ids)
                    self.n_bytes += len(piece.text.encode())
                    self.n_markers += piece.text.count(str(cfg.end_token))
                    bar.update(len(ids))
                    if piece.last:
                        self.lengths.append(length)
                        self.keys.append(int.from_bytes(digest.digest()))
                        length, digest = 0, hashlib.blake2b(digest_size=8)

    def blocks(self, is_wanted: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the whole blocks of the wanted documents, in order."""
        self._file.flush()
        tokens, size = np.memmap(self._file, self._dtype, "r"), self._cfg.seq_len
        edges = np.append(0, np.cumsum(self.lengths))[np.flatnonzero(np.diff(is_wanted, prepend=False, append=False))]
        rest: np.ndarray = np.empty(0, self._dtype)
        for start, stop in edges.reshape(-1, 2):
            while start + size - len(rest) <= stop:
                end = start + size - len(rest)
                yield np.concatenate([rest, tokens[start:end]])
                start, rest = end, rest[:0]
            rest = np.concatenate([rest, tokens[start:stop]])


def held_out_documents(keys: np.ndarray, lengths: np.ndarray, cfg: Config) -> np.ndarray:
    """Mask the documents to hold out, in hash order and with their copies; none if they are too few or too long."""
    wanted = max(cfg.seq_len, cfg.eval_fraction * lengths.sum()) if cfg.eval_fraction else 0
    hashes, groups = np.unique(keys, return_inverse=True)
    sizes = np.bincount(groups, lengths)
    is_held = np.isin(keys, first_groups(hashes, sizes, wanted, largest=max(wanted, lengths.sum() / 10)))
    return is_held & (min(lengths[is_held].sum(), lengths[~is_held].sum()) >= cfg.seq_len)


def split_documents(corpus: Corpus, cfg: Config) -> tuple[np.ndarray, np.ndarray]:
    """Read the corpus, and return masks of the documents that are trained on and of those that are held out."""
    corpus.add(cfg.data)
    n_train, n_tokens = len(corpus.keys), sum(corpus.lengths)
    problem = f"--data has {n_tokens:,} tokens, less than one block"
    require(n_tokens >= cfg.seq_len, f"{problem}; lower --seq-len {cfg.seq_len}")
    if eval_data := rows.for_evaluation(cfg.eval_data) or rows.test_splits(cfg.data):
        corpus.add(eval_data)
    keys, lengths = np.array(corpus.keys), np.array(corpus.lengths)
    is_held = np.arange(len(keys)) >= n_train if eval_data else held_out_documents(keys, lengths, cfg)
    is_trained = ~np.isin(keys, keys[is_held])
    if (is_dropped := ~is_trained & ~is_held).any():
        say(f"{is_dropped.sum():,} documents of --data are dropped from training, since they are held out")
    for name, is_wanted in (("--data", is_trained), *[("--eval-data", is_held)] * bool(eval_data)):
        require(lengths[is_wanted].sum() >= cfg.seq_len, f"{name} has less than one block of its own; lower --seq-len")
    return is_trained, is_held


def split_blocks(corpus: Corpus, is_trained: np.ndarray, is_held: np.ndarray, cfg: Config) -> dict[str, Blocks]:
    n_train, n_held = (int(np.sum(corpus.lengths, where=chosen)) // cfg.seq_len for chosen in (is_trained, is_held))
    if n_held or n_train == 1 or not cfg.eval_fraction:
        return {"train": (n_train, corpus.blocks(is_trained)), "eval": (n_held, corpus.blocks(is_held))}
    say("too few documents to hold out whole ones: evenly spaced blocks of the trained documents are held out")
    is_eval = np.diff((np.arange(n_train + 1) * cfg.eval_fraction + 1e-9).astype(int)) > 0
    is_eval[-1] |= not is_eval.any()
    splits = {"train": ~is_eval, "eval": is_eval}
    return {name: (int(mask.sum()), compress(corpus.blocks(is_trained), mask)) for name, mask in splits.items()}


def write(cfg: Config, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Write the shards into `folder` and return their manifest."""
    sizes = np.array([len(text) for text in vocab.token_bytes(tokenizer)])
    dtype = np.uint16 if len(sizes) <= 2**16 else np.uint32
    shard_blocks = max(1, cfg.shard_tokens // cfg.seq_len)
    shards: dict[str, list[dict[str, Any]]] = {"train": [], "eval": []}
    n_bytes, tokens = dict.fromkeys(shards, 0), {}
    with tempfile.TemporaryFile(dir=folder) as scratch:
        corpus = Corpus(cfg, tokenizer, scratch, dtype)
        is_trained, is_held = split_documents(corpus, cfg)
        for split, (count, blocks) in split_blocks(corpus, is_trained, is_held, cfg).items():
            tokens[split] = count * cfg.seq_len
            for number, start in enumerate(range(0, count, shard_blocks)):
                path, shape = folder / f"{split}-{number:05d}.npy", (min(shard_blocks, count - start), cfg.seq_len)
                with path.open("wb") as file:
                    write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
                    for block in islice(blocks, shape[0]):
                        file.write(block.tobytes())
                        n_bytes[split] += int(sizes[block].sum())
                files.sync(path)
                shards[split].append({"path": path.name, "blocks": shape[0]})
    if corpus.n_markers and not cfg.special_tokens:
        say(f"{corpus.n_markers:,} x {cfg.end_token} stayed plain text; --special-tokens makes it the token")
    if dropped := int(np.sum(corpus.lengths, where=~is_trained & ~is_held)):
        tokens["dropped"] = dropped
    return {
        "format": packed.FORMAT,
        "seq_len": cfg.seq_len,
        "train_shards": shards["train"],
        "eval_shards": shards["eval"],
        "tokenizer_name": cfg.tokenizer,
        "tokenizer_fingerprint": vocab.fingerprint(tokenizer),
        "eos_token_id": tokenizer.convert_tokens_to_ids(cfg.end_token),
        "documents": len(corpus.keys),
        "bytes": {"read": corpus.n_bytes, **n_bytes},
        "tokens": {"read": sum(corpus.lengths), **tokens, "remainder": sum(corpus.lengths) - sum(tokens.values())},
    }


def main(cfg: Config) -> None:
    out, partial = Path(cfg.out), Path(cfg.out, rows.PACK_SCRATCH)
    require(out.is_dir() or not out.exists(), f"--out {out} is a file")
    inputs = rows.items(cfg.data + rows.for_evaluation(cfg.eval_data))
    tokenizer = Source(cfg.tokenizer, cfg.trust_remote_code, flag="--tokenizer").tokenizer
    cfg.end_token = end_token(tokenizer, cfg.end_token)
    with ExitStack() as cleanup:  # so that a pack that fails leaves nothing behind
        cleanup.callback(os.close, lock_folder(out, "a pack"))
        cleanup.callback((out / ".lock").unlink, missing_ok=True)
        require(not (out / rows.MANIFEST).exists(), f"--out {out} already holds packed data; choose another folder")
        # Shards without a manifest are ours to replace only if a killed pack left its scratch folder beside them.
        require(partial.exists() or not any(out.glob("*-[0-9]*.npy")), f"--out {out} holds other shards")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        cleanup.callback(shutil.rmtree, partial)
        # From now on --out counts as output, and a folder around it is read without it.
        is_unchanged = rows.items(cfg.data + rows.for_evaluation(cfg.eval_data)) == inputs
        require(is_unchanged, f"--out {out} holds some of the data; choose another folder")
        manifest = write(cfg, tokenizer, partial)
        for shard in partial.iterdir():
            shard.replace(out / shard.name)
        files.write_json(out / rows.MANIFEST, manifest)
    tokens = manifest["tokens"]
    say(
        f"{manifest['documents']:,} documents, {manifest['bytes']['read']:,} bytes: {tokens['read']:,} tokens = "
        f"{tokens['train']:,} train + {tokens['eval']:,} held out + "
        f"{tokens['read'] - tokens['train'] - tokens['eval']:,} left over, in {out}. Each ends in {cfg.end_token}"
    )


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
