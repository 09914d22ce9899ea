"""Tokenize text into blocks of equal length for recipes/cpt_packed.py.

Each document gets the tokenizer's BOS, if it uses one, and its end-of-text token. The stream is cut into blocks,
and an evenly spaced share of the blocks is held out. Tokens in = tokens packed + a remainder shorter than a block.

    python data_tools/pack.py --data corpus/ --tokenizer HuggingFaceTB/SmolLM2-135M --seq-len 2048 --out packed
"""

import os
import shutil
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from common import cli, files
from common.console import progress, say
from common.errors import require
from common.flags import Bounded, flag
from common.models import vocab
from common.models.source import Source
from data_tools.reading import documents, folders, packed, rows
from data_tools.reading.documents import Piece

BATCH = 2**20  # characters handed to the tokenizer at a time; it spreads them over all cores
ANCHOR = "a"


@dataclass(kw_only=True)
class Config(Bounded):
    data: list[str]
    """Text, JSONL, JSON, CSV, Parquet or Arrow files (also compressed), folders, globs or hub datasets."""
    tokenizer: str
    """Hub name or folder."""
    out: str
    seq_len: int = flag(8192, at_least=2)
    eval_fraction: float = flag(0.01, at_least=0, at_most=0.5)
    """Share of the blocks to hold out; at least one block unless this is 0."""
    eval_data: list[str] = field(default_factory=list)
    """Evaluate on this text instead, and hold nothing out."""
    text_column: str | None = None
    """By default text, content, document or body."""
    special_tokens: bool = False
    """Read markers such as <|endoftext|> in the text as those tokens, not as ordinary characters."""
    shard_tokens: int = flag(2**28, at_least=2)
    trust_remote_code: bool = False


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


def encode(batch: list[Piece], tokenizer: Any, special_tokens: bool) -> np.ndarray:
    def ids_of(texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False}
        return tokenizer(texts, split_special_tokens=not special_tokens, **options)["input_ids"]

    # Some tokenizers put a space before every text. A piece from inside a document hides behind a word to avoid it.
    anchor, eos = ids_of([ANCHOR])[0], tokenizer.eos_token_id
    bos = [n for n in vocab.leading_ids(tokenizer) if n != eos]
    stream: list[int] = []
    for piece, ids in zip(batch, ids_of([p.text if p.first else ANCHOR + p.text for p in batch])):
        if piece.first:
            stream += bos
        else:
            ids = ids[len(anchor) :] if ids[: len(anchor)] == anchor else ids_of([piece.text])[0]
        stream += ids
        if piece.last:
            stream.append(eos)
    return np.array(stream, np.int64)


def blocks(specs: list[str], cfg: Config, tokenizer: Any, counts: Counter[str]) -> Iterator[np.ndarray]:
    """The next batch is read, and the last one written, while this one is tokenized."""
    rest = np.empty(0, np.int64)
    reader = batches(documents.read(specs, cfg.text_column))
    with ThreadPoolExecutor(1) as pool, progress(unit=" tokens", unit_scale=True, desc="packing") as bar:
        upcoming = pool.submit(next, reader, None)
        while batch := upcoming.result():
            upcoming = pool.submit(next, reader, None)
            ids = encode(batch, tokenizer, cfg.special_tokens)
            counts["documents"] += sum(piece.last for piece in batch)
            counts["bytes"] += sum(len(piece.text.encode()) for piece in batch)
            counts["markers"] += sum(piece.text.count(tokenizer.eos_token) for piece in batch)
            counts["tokens"] += len(ids)
            bar.update(len(ids))
            rest = np.concatenate([rest, ids])
            whole = len(rest) - len(rest) % cfg.seq_len
            yield from rest[:whole].reshape(-1, cfg.seq_len)
            rest = rest[whole:]
    counts["remainder"] += len(rest)


def write(cfg: Config, tokenizer: Any, folder: Path) -> dict[str, Any]:
    """Write the shards into `folder` and return their manifest."""
    sizes = np.array([len(text) for text in vocab.token_bytes(tokenizer)])
    dtype = np.uint16 if len(sizes) <= 2**16 else np.uint32
    shard_blocks = max(1, cfg.shard_tokens // cfg.seq_len)
    writers = {
        split: packed.ShardWriter(folder, split, cfg.seq_len, dtype, shard_blocks) for split in ("train", "eval")
    }
    counts: Counter[str] = Counter()

    def add(split: str, block: np.ndarray) -> None:
        writers[split].add(block)
        counts[f"{split}_bytes"] += int(sizes[block].sum())

    share = 0 if cfg.eval_data else cfg.eval_fraction
    stream = blocks(cfg.data, cfg, tokenizer, counts)
    block, number = next(stream, None), 0
    while block is not None:
        following, number = next(stream, None), number + 1
        last_chance = following is None and share > 0 and number > 1 and not writers["eval"].blocks
        add("eval" if last_chance or writers["eval"].blocks < int(number * share + 1e-9) else "train", block)
        block = following
    require(number, f"--data has {counts['tokens']:,} tokens, less than one block; lower --seq-len {cfg.seq_len}")
    if cfg.eval_data:
        for block in blocks(cfg.eval_data, cfg, tokenizer, counts):
            add("eval", block)
        require(writers["eval"].blocks, f"--eval-data has less than one block; lower --seq-len {cfg.seq_len}")
    for writer in writers.values():
        writer.close()
    if counts["markers"] and not cfg.special_tokens:
        say(f"{counts['markers']:,} x {tokenizer.eos_token} stayed plain text; --special-tokens makes it the token")
    return {
        "format": packed.FORMAT,
        "seq_len": cfg.seq_len,
        "train_shards": writers["train"].entries,
        "eval_shards": writers["eval"].entries,
        "tokenizer_name": cfg.tokenizer,
        "tokenizer_fingerprint": vocab.fingerprint(tokenizer),
        "eos_token_id": tokenizer.eos_token_id,
        "documents": counts["documents"],
        "bytes": {"read": counts["bytes"], "train": counts["train_bytes"], "eval": counts["eval_bytes"]},
        "tokens": {
            "read": counts["tokens"],
            **{split: writer.blocks * cfg.seq_len for split, writer in writers.items()},
            "remainder": counts["remainder"],
        },
    }


def _pack_into(out: Path, cfg: Config, tokenizer: Any) -> dict[str, Any]:
    require(not (out / folders.MANIFEST).exists(), f"--out {out} already holds packed data; choose another folder")
    partial = out / folders.PACK_SCRATCH
    # Shards without a manifest are ours to replace only if a killed pack left its scratch folder beside them.
    require(partial.exists() or not any(out.glob("*-[0-9]*.npy")), f"--out {out} holds other shards")
    inputs = rows.items(cfg.data + cfg.eval_data)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        # From now on --out counts as output, and a folder around it is read without it.
        is_unchanged = rows.items(cfg.data + cfg.eval_data) == inputs
        require(is_unchanged, f"--out {out} holds some of the data; choose another folder")
        manifest = write(cfg, tokenizer, partial)
        for shard in partial.iterdir():
            shard.replace(out / shard.name)
        files.write_json(out / folders.MANIFEST, manifest)
    finally:
        shutil.rmtree(partial)
    return manifest


def main(cfg: Config) -> None:
    out = Path(cfg.out)
    require(out.is_dir() or not out.exists(), f"--out {out} is a file")
    rows.items(cfg.data + cfg.eval_data)
    tokenizer = Source(cfg.tokenizer, cfg.trust_remote_code, flag="--tokenizer").tokenizer
    require(tokenizer.eos_token_id is not None, f"--tokenizer {cfg.tokenizer} has no end-of-text token")
    lock = files.lock(out, "a pack")
    try:
        manifest = _pack_into(out, cfg, tokenizer)
    finally:
        (out / ".lock").unlink(missing_ok=True)  # so that a pack that fails leaves nothing behind
        os.close(lock)
    tokens = manifest["tokens"]
    say(
        f"{manifest['documents']:,} documents, {manifest['bytes']['read']:,} bytes: {tokens['read']:,} tokens = "
        f"{tokens['train']:,} train + {tokens['eval']:,} held out + {tokens['remainder']:,} left over, in {out}"
    )


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
