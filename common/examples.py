"""A fine-tuning set: rows encoded once, shared among the ranks, kept in flat arrays, and split for evaluation."""

import bisect
import hashlib
import itertools
import os
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common import chat, cli, rows, shapes
from common.flags import Flags
from common.messages import progress, require, say
from common.models import Source
from common.schedule import hold_out, warn_of_overlap
from common.tree import Branch, Example
from common.world import World


@dataclass(kw_only=True)
class ChatFlags(Flags):
    weights: list[float] = field(default_factory=list)
    """Each --data source's share of the examples. By default, in proportion to size."""
    eval_rows: int = 200
    """Evaluate on at most this many rows (0: hold nothing out, and use all of --eval-data)."""
    max_length: int | None = None
    """Tokens in a conversation; the model's context by default. A longer prompt is dropped, a longer answer cut."""
    chat_template: str | None = None
    """chatml, plain, none, a Jinja file, or a model to borrow the template from."""
    last_turn_only: bool = False
    """Train only the last answer of a chat."""
    prompt_column: str | None = None
    completion_column: str | None = None
    dry_run: bool = False
    """Show an example and what was dropped, and stop before the weights load."""

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.at_least(self, 0, "eval_rows")
        cli.at_least(self, 2, "max_length")


def encoder_for(source: Source, cfg: ChatFlags) -> chat.Encoder:
    chat.set_template(source, cfg.chat_template)
    length = cfg.max_length or source.context
    require(
        not source.context or (length or 0) <= source.context, f"--max-length is beyond the context, {source.context}"
    )
    return chat.Encoder(source.tokenizer, length, cfg.last_turn_only)


class _Flat:
    """Examples end to end, at five bytes a token."""

    def __init__(self) -> None:
        self.ids, self.is_target, self.keys = array("i"), array("b"), bytearray()
        self.branch_ends, self.example_ends, self.row_numbers = array("q", [0]), array("q", [0]), array("q")
        self.splits = array("i")

    def append(self, example: Example, row_number: int) -> None:
        digest = hashlib.blake2b(digest_size=8)
        for b in example.branches:
            ids, is_target = b.ids.astype(np.int32).tobytes(), b.is_target.tobytes()
            self.ids.frombytes(ids)
            self.is_target.frombytes(is_target)
            self.branch_ends.append(len(self.ids))
            digest.update(ids + is_target)
        self.example_ends.append(len(self.branch_ends) - 1)
        self.row_numbers.append(row_number)
        self.splits.append(example.split)
        self.keys += digest.digest()

    def __getitem__(self, index: int) -> Example:
        spans = itertools.pairwise(self.branch_ends[self.example_ends[index] : self.example_ends[index + 1] + 1])
        branches = [Branch(np.array(self.ids[a:b], np.int64), np.array(self.is_target[a:b], bool)) for a, b in spans]
        return Example(branches, self.splits[index])


class Encoded:
    """The usable rows of one source, in the file's order. Each rank encodes its share, and then all have all."""

    def __init__(
        self, spec: str, encode: Callable[[rows.Row], Example | None], notes: Counter[str], columns: Any, world: World
    ) -> None:
        def my_share() -> tuple[_Flat, Counter[str], int]:
            flat, count = _Flat(), 0
            notes.clear()
            numbered = enumerate(rows.read([spec], columns), 1)
            bar = progress(desc="encoding", unit=" rows", delay=1, leave=False)
            with bar, ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
                while some := list(itertools.islice(numbered, 256)):
                    mine = {n: row for n, row in some if n % world.size == world.rank}
                    # On long rows most time goes to the tokenizer, which runs outside the interpreter's lock.
                    are_long = len(flat.ids) > 100 * len(flat.row_numbers)
                    for n, example in zip(mine, (threads.map if are_long else map)(encode, mine.values())):
                        if example:
                            flat.append(example, n)
                    count += len(some)
                    bar.update(len(some))
            return flat, notes, count

        self._parts, all_notes, counts = zip(*world.each(my_share))
        self._starts = [0, *itertools.accumulate(len(part.row_numbers) for part in self._parts)]
        self._order = np.argsort(np.concatenate([np.array(part.row_numbers) for part in self._parts]))
        self.keys = np.frombuffer(b"".join(part.keys for part in self._parts), "<u8")[self._order]
        reasons = "".join(f"; {n:,} {reason}" for reason, n in sorted(sum(all_notes, Counter()).items()))
        require(len(self.keys), f"{spec} has no usable row among its {counts[0]:,}{reasons}")
        say(f"{spec}: {len(self.keys):,} of {counts[0]:,} rows kept{reasons}")

    def __getitem__(self, index: int) -> Example:
        place = int(self._order[index])
        part = bisect.bisect_right(self._starts, place) - 1
        return self._parts[part][place - self._starts[part]]


class ChatData:
    """`data[row]` for the rows of a Plan over `sizes`, and `held_out`. `encode` turns a row into an example."""

    def __init__(
        self,
        cfg: ChatFlags,
        encoder: chat.Encoder,
        world: World,
        encode: Callable[[rows.Row], Example | None] | None = None,
    ) -> None:
        def conversation(row: rows.Row) -> Example | None:
            return encoder.example(shapes.conversation(row, cfg.prompt_column, cfg.completion_column))

        def read(specs: Sequence[str]) -> tuple[list[Encoded], np.ndarray]:
            columns = [*shapes.COLUMNS, *(rows.key(c) for c in (cfg.prompt_column, cfg.completion_column) if c)]
            found = [Encoded(spec, encode or conversation, encoder.notes, columns, world) for spec in specs]
            return found, np.concatenate([np.empty(0, "<u8"), *(one.keys for one in found)])

        rows.items(cfg.data + cfg.eval_data)
        (self._sources, keys), (eval_sources, eval_keys) = read(cfg.data), read(cfg.eval_data)
        if cfg.eval_data:
            warn_of_overlap(keys, eval_keys)
            self._train = np.arange(len(keys))
            self.held_out = [_at(eval_sources, n) for n in range(min(len(eval_keys), cfg.eval_rows or len(eval_keys)))]
        else:
            self._train, held = hold_out(keys, cfg.eval_rows)
            self.held_out = [_at(self._sources, n) for n in held]
        edges = np.cumsum([0, *(len(source.keys) for source in self._sources)])
        self.sizes: list[int] = np.diff(np.searchsorted(self._train, edges)).tolist()
        named = {"data": keys, "eval_data": eval_keys}
        self.fingerprints = {name: hashlib.sha256(k.tobytes()).hexdigest()[:16] for name, k in named.items()}
        say(f"the first example, with its [[targets]]:\n{encoder.show(self[0])}\n")

    def __len__(self) -> int:
        return len(self._train)

    def __getitem__(self, row: int) -> Example:
        return _at(self._sources, int(self._train[row]))


def _at(sources: Sequence[Encoded], index: int) -> Example:
    for source in sources:
        if index < len(source.keys):
            return source[index]
        index -= len(source.keys)
    raise IndexError(index)
