"""Prompts to sample from, each with its row's other columns and its right answer."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from common.errors import require
from common.world import join
from data_tools.reading import references, rows, shapes
from data_tools.reading.chat import Encoder
from data_tools.reading.flags import PromptFlags
from data_tools.reading.held_out import hold_out, warn_of_overlap


class Problem(NamedTuple):
    ids: np.ndarray
    prompt: str | list[shapes.Message]  # text if the row had text, as TRL's reward functions expect
    columns: dict[str, Any]
    answer: str | None
    where: str
    also_right: tuple[str, ...] = ()  # the row's other accepted answers


def read(
    specs: Sequence[str],
    encoder: Encoder,
    longest: int | None,
    column: str | None = None,
    system: str | None = None,
    limit: int = 0,
    template: bool = True,
) -> list[Problem]:
    problems, dropped = [], 0
    columns = [*shapes.COLUMNS, rows.key(column)]
    with progress(iterable=rows.read(specs, columns), desc="encoding", unit=" rows", delay=1, leave=False) as bar:
        for row in bar:
            chat = shapes.prompt(row, column)
            prompt = list(chat.messages) if chat.listed else chat.messages[-1]["content"]
            if system and chat.messages[0]["role"] != "system":
                chat.messages.insert(0, {"role": "system", "content": system})
            ids = np.array(encoder.prompt(chat, template), np.int32)
            if longest and len(ids) > longest:
                dropped += 1
                continue
            others = row.original if isinstance(row.original, dict) else {}
            accepted = references.accepted(row)
            answer = accepted[0] if accepted else None
            problems.append(Problem(ids, prompt, others, answer, row.where, tuple(accepted[1:])))
            if len(problems) == limit:
                break
    too_long = f"; {dropped:,} dropped for being longer than {longest} tokens" if dropped else ""
    require(problems, f"{' '.join(specs)} has no usable prompt{too_long}")
    say(f"{' '.join(specs)}: {len(problems):,} prompts{too_long}")
    return problems


def _keys(problems: Sequence[Problem]) -> np.ndarray:
    return np.frombuffer(b"".join(hashlib.blake2b(p.ids.tobytes(), digest_size=8).digest() for p in problems), "<u8")


def split(cfg: PromptFlags, encoder: Encoder, context: int | None) -> tuple[list[Problem], list[Problem]]:
    """Prompts to train on, and held-out ones."""
    longest = min((n for n in (cfg.max_prompt_length, context and context - 1) if n), default=None)
    options = encoder, longest, cfg.prompt_column, cfg.system_prompt
    rows.items(cfg.data + cfg.eval_data)
    problems = read(cfg.data, *options)
    if cfg.eval_data:
        held_out = read(cfg.eval_data, *options, limit=cfg.eval_rows)
        warn_of_overlap(_keys(problems), _keys(held_out))
        return problems, held_out
    train, held = hold_out(_keys(problems), cfg.eval_rows)
    return [problems[n] for n in train], [problems[n] for n in held]


def fingerprint(problems: Sequence[Problem]) -> str:
    digest = hashlib.sha256()
    for problem in problems:
        digest.update(problem.ids.tobytes() + json.dumps(problem.columns, default=str, sort_keys=True).encode())
    return digest.hexdigest()[:16]


def with_answers(problems: Sequence[Problem]) -> list[Problem]:
    """Those that can be marked. Public sets have the odd row whose answer is empty."""
    lacking = [problem for problem in problems if not problem.answer]
    if lacking:
        found = ", ".join(lacking[0].columns) or "only a prompt"
        message = f"{lacking[0].where}: no answer, ground_truth or reward_model.ground_truth; found {found}"
        require(len(lacking) < len(problems), message)
        say(f"{len(lacking):,} dropped for having no answer, the first at {lacking[0].where}")
    return [problem for problem in problems if problem.answer]


class PromptData:
    """`train` and `held_out`, lists of problems. With `need_answers`, rows that state no answer are dropped."""

    read = staticmethod(read)

    def __init__(self, cfg: PromptFlags, encoder: Encoder, need_answers: bool = False) -> None:
        self.train, self.held_out = join().on_main(lambda: split(cfg, encoder, encoder.source.context))
        if need_answers:
            self.train, self.held_out = with_answers(self.train), with_answers(self.held_out)
        self.sizes = [len(self.train)]
        self.fingerprints = {"data": fingerprint(self.train), "eval_data": fingerprint(self.held_out)}
