"""Prompts to sample from, each with its row's other columns and its right answer."""

from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from common.console import progress, say
from data_tools.chat import shapes
from data_tools.chat.encoder import Encoder
from data_tools.rows import rows
from data_tools.rows.row import Row, counted, row_of
from data_tools.sets.answers import accepted
from onepan.errors import require
from onepan.tree.example import FIRST_PICTURE


class Problem(NamedTuple):
    ids: np.ndarray
    prompt: str | list[shapes.Message]  # text if the row had text, as TRL's reward functions expect
    columns: dict[str, Any]
    answers: list[str]  # all that count as right, the plainest first
    where: str

    @property
    def answer(self) -> str | None:
        return self.answers[0] if self.answers else None


def add_system(chat: shapes.Chat, system: str | None) -> None:
    if system and chat.messages[0]["role"] != "system":
        chat.messages.insert(0, {"role": "system", "content": system})


def chat_of(problem: Problem, column: str | None = None, system: str | None = None) -> shapes.Chat:
    """Rebuild the conversation that a problem's ids stand for, as a copy that the caller may extend."""
    if problem.columns or isinstance(problem.prompt, str):
        chat = shapes.prompt(row_of(problem.where, deepcopy(problem.columns or problem.prompt)), column)
    else:
        chat = shapes.Chat(deepcopy(problem.prompt), listed=True, row=row_of(problem.where, None))
    add_system(chat, system)
    return chat


def columns_of(problems: Sequence[Problem], convert: Callable[[bytes], Any] | None = None) -> list[dict[str, Any]]:
    """Return each problem's columns, with any pictures as images, or as what `convert` makes of their files."""
    seeing = {problem.where: problem for problem in problems if np.max(problem.ids, initial=0) >= FIRST_PICTURE}
    if not seeing:
        return [problem.columns for problem in problems]
    from data_tools.chat.pictures import converted

    images = {where: converted(row_of(where, problem.columns), convert) for where, problem in seeing.items()}
    return [problem.columns | images.get(problem.where, {}) for problem in problems]


@dataclass
class Reader:
    encoder: Encoder
    longest: int | None
    column: str | None = None
    system: str | None = None
    template: bool = True

    def problem(self, row: Row) -> Problem | None:
        """Encode a row as a problem. Return None if the prompt is too long, and count that in the encoder's notes."""
        chat = shapes.prompt(row, self.column)
        prompt = list(chat.messages) if chat.listed else chat.messages[-1]["content"]
        add_system(chat, self.system)
        answers = accepted(row)
        ids = np.array(self.encoder.prompt(chat, self.template), np.int64 if chat.pictures else np.int32)
        if not (self.column or self.encoder.old_rules):
            shapes.require_whole(row)
        if self.longest and len(ids) > self.longest:
            self.encoder.note(f"dropped for being longer than {self.longest} tokens")
            return None
        return Problem(ids, prompt, row.original if isinstance(row.original, dict) else {}, answers, row.where)


def report(specs: Sequence[str], count: int, notes: Counter[str]) -> None:
    require(count, f"{' '.join(specs)} has no usable prompt{counted(notes)}")
    say(f"{' '.join(specs)}: {count:,} prompts{counted(notes)}")


def read(
    specs: Sequence[str],
    encoder: Encoder,
    longest: int | None,
    column: str | None = None,
    system: str | None = None,
    limit: int = 0,
    template: bool = True,
) -> list[Problem]:
    """Read and encode the prompts in this process, into memory and without the cache."""
    reader = Reader(encoder, longest, column, system, template)
    problems = []
    encoder.notes.clear()
    found = rows.read(specs, shapes.columns_with(column))
    with progress(iterable=found, desc="encoding", unit=" rows", delay=1, leave=False) as bar:
        for row in bar:
            problem = reader.problem(row)
            encoder.notes.update(row.remarks())
            if problem:
                problems.append(problem)
                if len(problems) == limit:
                    break
    report(specs, len(problems), encoder.notes)
    return problems


def report_lacking(problems: Sequence[Problem], has_answer: np.ndarray) -> None:
    """Report the problems that lack an answer, as a few in public datasets do. Raise if none has one."""
    if not has_answer.all():
        first = problems[int(has_answer.argmin())]
        found = ", ".join(first.columns) or "only a prompt"
        require(has_answer.any(), f"{first.where}: no answer, ground_truth or reward_model.ground_truth; found {found}")
        say(f"{(~has_answer).sum():,} dropped for having no answer, the first at {first.where}")


def with_answers(problems: Sequence[Problem]) -> list[Problem]:
    """Keep the problems that have an answer to grade against."""
    report_lacking(problems, np.array([bool(problem.answer) for problem in problems], bool))
    return [problem for problem in problems if problem.answer]
