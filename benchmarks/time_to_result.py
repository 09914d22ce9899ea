"""Times onepan and TRL until the saved model, loaded in bf16, reaches a fixed held-out loss.

    python -m benchmarks.time_to_result --pairs instruction-data-with-preference.json

Both sides train on the same rows in the same order, and take turns. Each chooses the fastest of three learning rates
on validation rows, and its time is that of the same run on test rows. transformers alone scores the models.
"""

import json
import math
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks import hf_side
from benchmarks.bf16 import METHODS, instruction_rows
from benchmarks.harness import Record, show
from benchmarks.race import Race, RaceFlags
from benchmarks.workloads import Case
from common import flag, join, launch, say
from common.flags import Bounded

FACTORS = (10, 30, 3)  # times the recipe's default rate. The likeliest is first, since slower runs are cut short.
SPLITS = ("validation", "test")
TRAIN_ROWS, BETA, AT_ONCE = 900, 0.1, 16


class Goal(NamedTuple):
    loss: float
    batch: int
    trl: Record


GOALS = {
    "sft": Goal(1.0, 16, {"per_device_train_batch_size": 16, "padding_free": True}),
    "dpo": Goal(0.5, 8, {"per_device_train_batch_size": 8}),
    "reward_model": Goal(0.4, 16, {"per_device_train_batch_size": 16}),
}


@dataclass(kw_only=True)
class Config(Bounded):
    pairs: str
    """A JSON list of rows with instruction, input, output, chosen and rejected."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    methods: list[str] = field(default_factory=lambda: list(GOALS))
    held_out: int = flag(48, at_least=1)
    """Rows for validation, and as many for the test."""
    every: int = flag(3, at_least=1)
    """Updates between two scores."""
    most: int = flag(21, at_least=1)
    """Updates, after which a run has failed."""


class Scorer:
    """The method's loss on some rows."""

    def __init__(self, method: str, model: str, rows: list[dict[str, str]]) -> None:
        self.method, self.model, tokenizer = method, model, AutoTokenizer.from_pretrained(model)
        self.texts: list[tuple[list[int], int]] = []  # the ids, and the prompt's length. A pair's are neighbours.
        for row in sorted(rows, key=lambda row: len(str(row))):
            chat = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            for column in ["completion"] if method == "sft" else ["chosen", "rejected"]:
                ids = prompt + tokenizer.encode(row[column] + tokenizer.eos_token)
                if method == "reward_model":  # it reads the whole template
                    ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": row[column]}])
                    ids = ids["input_ids"]
                self.texts.append((ids, len(prompt)))

    @staticmethod
    def load(method: str, folder: str) -> Any:
        kind: Any = AutoModelForSequenceClassification if method == "reward_model" else AutoModelForCausalLM
        return kind.from_pretrained(folder, dtype=torch.bfloat16).to(join().device)

    @torch.no_grad()
    def scores(self, lm: Any) -> Tensor:
        """Return each text's reward, or its answer's log-probability."""
        found = []
        for first in range(0, len(self.texts), AT_ONCE):
            some = self.texts[first : first + AT_ONCE]
            states = lm.base_model(hf_side.padded([ids for ids, _ in some], lm.device), use_cache=False)[0]
            for row, (ids, start) in zip(states, some):
                if self.method == "reward_model":
                    found.append(float(lm.score(row[len(ids) - 1])))
                else:
                    logits, targets = lm.lm_head(row[start - 1 : len(ids) - 1]).float(), torch.tensor(ids[start:])
                    found.append(-float(F.cross_entropy(logits.cpu(), targets, reduction="sum")))
        return torch.tensor(found)

    @cached_property
    def reference(self) -> Tensor:
        return self.scores(self.load(self.method, self.model))

    def _loss(self, scores: Tensor) -> float:
        if self.method == "sft":
            return -float(scores.sum()) / sum(len(ids) - start for ids, start in self.texts)
        rewards = BETA * (scores - self.reference) if self.method == "dpo" else scores
        return -float(F.logsigmoid(rewards[::2] - rewards[1::2]).mean())

    def loss(self, lm: Any) -> float:
        return self._loss(self.scores(lm))

    def first_loss(self) -> float:
        return self._loss(self.reference) if self.method == "sft" else math.log(2)


def crossing(curve: list[tuple[float, float]], goal: float) -> float:
    """Interpolate where a curve of (time, loss) first reaches the goal. That is infinite if it never does."""
    for (began, before), (ended, after) in pairwise(curve):
        if after <= goal < before:
            return began + (ended - began) * (before - goal) / (before - after)
    return math.inf


class Attempt:
    """One side's run at one rate."""

    def __init__(self, update: Callable[..., Record], scorers: dict[str, Scorer], goal: float, folder: Path) -> None:
        self.update, self.scorers, self.goal, self.folder = update, scorers, goal, folder
        self.seconds, self.updates = 0.0, 0
        self.curves = {split: [(0.0, scorer.first_loss())] for split, scorer in scorers.items()}

    def reached(self, split: str) -> float:
        return crossing(self.curves[split], self.goal)

    def is_over(self, to_beat: float) -> bool:
        if min(self.reached("validation"), self.seconds) >= to_beat:
            return True
        return all(self.reached(split) < math.inf for split in SPLITS)

    def train(self) -> None:
        self.seconds, self.updates = self.seconds + self.update()["seconds"], self.updates + 1

    def score(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder) as saved:
            self.update(saved)
            lm = Scorer.load(self.scorers["test"].method, saved)
            for split in (split for split in SPLITS if self.reached(split) == math.inf):
                self.curves[split].append((self.seconds, self.scorers[split].loss(lm)))


def measure(method: str, cfg: Config, folder: Path) -> Record:
    rows, goal = instruction_rows(method, cfg.pairs), GOALS[method]
    held_out = [row for row in rows[TRAIN_ROWS:] if "chosen" not in row or row["chosen"] != row["rejected"]]
    scorers = {split: Scorer(method, cfg.model, held_out[n::2][: cfg.held_out]) for n, split in enumerate(SPLITS)}
    (data := folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[:TRAIN_ROWS]))
    flags = RaceFlags(text=str(data), model=cfg.model, teacher=cfg.model)
    race = Race(method, flags, cfg.most, folder, Case(method, "text", goal.batch, ()))
    best: dict[str, Record] = {side: dict.fromkeys(SPLITS, math.inf) for side in ("onepan", "TRL")}
    for rate in (factor * METHODS[method].rate for factor in FACTORS):
        trl = goal.trl | {"learning_rate": rate, "gradient_checkpointing": False}
        with ExitStack() as stack:
            updates = (stack.enter_context(race.side(setting)) for setting in (["--lr", str(rate)], trl))
            attempts = {side: Attempt(update, scorers, goal.loss, folder) for side, update in zip(best, updates)}
            for _ in range(cfg.most // cfg.every):
                going = [one for side, one in attempts.items() if not one.is_over(best[side]["validation"])]
                for one in going * cfg.every:
                    one.train()
                for one in going:
                    one.score()
        for side, one in attempts.items():
            found = {"rate": rate, "updates": one.updates} | {split: one.reached(split) for split in SPLITS}
            say(f"{method}, {side}: {json.dumps(found | {'curves': one.curves})}")
            best[side] = min(best[side], found, key=lambda run: run["validation"])
    record: Record = {"method": METHODS[method].title, "loss": goal.loss}
    for side, run in best.items():
        record |= {f"{side}, s": f"{run['test']:.1f}", f"{side}'s rate": f"{run.get('rate', math.nan):.0e}"}
    return record | {"times TRL": f"{best['TRL']['test'] / best['onepan']['test']:.2f}"}


def main(cfg: Config) -> None:
    records = []
    for method in cfg.methods:
        with tempfile.TemporaryDirectory() as folder:
            records.append(measure(method, cfg, Path(folder)))
    show(records)


if __name__ == "__main__":
    launch(main, Config)
