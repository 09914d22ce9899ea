"""Compares what bf16 and fp32 learn, in SFT, DPO, the reward model and GRPO. README.md beside it has the results.

    git worktree add ../nearest 9ec96d0
    python -m benchmarks.bf16 --pairs instruction-data-with-preference.json --nearest ../nearest --plot docs/bf16.png

Each export is scored by transformers alone. Run again, it goes on where it stopped.
"""

import json
import math
import os
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.harness import ROOT, show
from common import launch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
HIGHER = (3, 10, 30)  # times the default rate
SERVED = "loaded in bf16"


class Method(NamedTuple):
    title: str
    rate: float  # the recipe's default
    flags: str


METHODS = {
    "sft": Method("SFT", 2e-5, "--global-batch 16 --epochs 1"),
    "dpo": Method("DPO", 1e-6, "--global-batch 8 --epochs 1"),
    "reward_model": Method("reward model", 1e-5, "--global-batch 16 --epochs 1"),
    "grpo": Method("GRPO", 1e-6, "--global-batch 8 --max-steps 60 --reward exact --max-new-tokens 2 --eval-samples 32"),
}


@dataclass(kw_only=True)
class Config:
    pairs: str
    """A JSON list of rows with instruction, input, output, chosen and rejected."""
    nearest: str
    """A checkout of onepan that rounds to nearest."""
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    methods: list[str] = field(default_factory=lambda: list(METHODS))
    seed: int = 0
    out: str = "runs/bf16"
    plot: str = ""


def instruction_rows(method: str, pairs: str) -> list[dict[str, str]]:
    answers = {"completion": "output"} if method == "sft" else {"chosen": "chosen", "rejected": "rejected"}
    return [
        {"prompt": f"{row['instruction']}\n\n{row['input']}".strip(), **{new: row[old] for new, old in answers.items()}}
        for row in json.loads(Path(pairs).read_bytes())[:1100]
    ]


def rows_of(method: str, cfg: Config) -> list[dict[str, str]]:
    """Return 900 rows to train on, and then 200 to hold out."""
    if method == "grpo":
        numbers = random.Random(0).sample([(a, b) for a in range(10, 100) for b in range(10, 100) if a != b], 1100)
        question = "Which is larger, {} or {}? Answer with the number only."
        return [{"prompt": question.format(*pair), "answer": str(max(pair))} for pair in numbers]
    return instruction_rows(method, cfg.pairs)


def train(method: str, checkout: Path, dtype: str, factor: int, out: Path, cfg: Config) -> None:
    rows, data = rows_of(method, cfg), []
    for flag, some in (("--data", rows[:900]), ("--eval-data", rows[900:])):
        data += [flag, str(out.parent / f"{flag[2:]}.jsonl")]
        Path(data[-1]).write_text("".join(json.dumps(row) + "\n" for row in some))
    flags = f"{METHODS[method].flags} --dtype {dtype} --seed {cfg.seed} --eval-rows 0 --eval-steps 0".split()
    flags += ["--lr", str(factor * METHODS[method].rate)] * (factor > 1)
    command = [sys.executable, str(checkout / "recipes" / f"{method}.py"), "--model", cfg.model, "--out", str(out)]
    subprocess.run([*command, *data, *flags], env=os.environ | {"PYTHONPATH": str(checkout)}, check=True)


@torch.no_grad()
def answer_logps(folder: str, dtype: str, rows: list[dict[str, str]], column: str, ended: bool) -> list[torch.Tensor]:
    """Return for each row the log-probability of each token of that column."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=DTYPES[dtype])
    tokenizer, found = AutoTokenizer.from_pretrained(folder), []
    for row in rows:
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row[column] + tokenizer.eos_token * ended)
        logits = model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        found.append(-F.cross_entropy(logits.float(), torch.tensor(answer), reduction="none"))
    return found


@torch.no_grad()
def reward_loss(folder: str, dtype: str, rows: list[dict[str, str]]) -> float:
    model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=DTYPES[dtype])
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def reward(row: dict[str, str], side: str) -> float:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
        return float(model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits)

    return float(-F.logsigmoid(torch.tensor([reward(row, "chosen") - reward(row, "rejected") for row in rows])).mean())


def score(method: str, folder: str, dtype: str, cfg: Config) -> float:
    """Score a model on the held-out rows. Higher is better, and a gain is this minus the starting model's."""
    rows = [row for row in rows_of(method, cfg)[900:] if "chosen" not in row or row["chosen"] != row["rejected"]]
    if method == "sft":
        return float(torch.cat(answer_logps(folder, dtype, rows, "completion", ended=True)).mean())
    if method == "grpo":  # the expected reward, without the noise of sampling
        return sum(float(x.sum().exp()) for x in answer_logps(folder, dtype, rows, "answer", ended=False)) / len(rows)
    if method == "dpo":
        chosen, rejected = (answer_logps(folder, dtype, rows, side, ended=True) for side in ("chosen", "rejected"))
        return 0.1 * float(torch.cat(chosen).sum() - torch.cat(rejected).sum()) / len(rows)
    return -math.log(2) if folder == cfg.model else -reward_loss(folder, dtype, rows)


def logged_gain(method: str, out: Path) -> float:
    lines = map(json.loads, (out / "train_log.jsonl").read_text().splitlines())
    first, last = (line for line in lines if line["event"] != "train")
    if method in ("dpo", "grpo"):
        name = "margin" if method == "dpo" else "avg@32"
        return float(last[name] - first[name])
    return float((math.log(2) if method == "reward_model" else first["loss"]) - last["loss"])


def measure(method: str, cfg: Config) -> list[dict[str, Any]]:
    """Train and score each side. Rounding to nearest tries higher rates too, and dithering then takes the best."""
    folder = Path(cfg.out, f"{method}-seed-{cfg.seed}").absolute()
    folder.mkdir(parents=True, exist_ok=True)
    untrained = cache(lambda dtype: score(method, cfg.model, dtype, cfg))

    def gains(side: str, factor: int) -> dict[str, Any]:
        out = folder / f"{side}-x{factor}"
        if not (result := out / "gains.json").exists():
            checkout = Path(cfg.nearest).absolute() if side == "nearest" else ROOT
            train(method, checkout, "fp32" if side == "fp32" else "bf16", factor, out, cfg)
            (checkpoint,) = out.glob("checkpoint-*")
            found = {"in the log": logged_gain(method, out)}
            found["fp32 weights"] = score(method, str(checkpoint), "fp32", cfg) - untrained("fp32")
            found[SERVED] = score(method, str(out), "bf16", cfg) - untrained("bf16")
            result.write_text(json.dumps(found))
            shutil.rmtree(checkpoint)
        return {"method": METHODS[method].title, "side": side, "rate": factor, **json.loads(result.read_bytes())}

    results = [gains(side, 1) for side in ("fp32", "dithered", "nearest")]
    higher = [gains("nearest", factor) for factor in HIGHER]
    return [*results, *higher, gains("dithered", max(higher, key=itemgetter(SERVED))["rate"])]


def plot(results: list[list[dict[str, Any]]], path: str) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for axes, (fp32, *others) in zip(panels, results):
        axes.axhline(100, color="grey", linestyle="--", linewidth=1, label="fp32 at the default rate")
        for side, style, label in (("nearest", ".-C1", "bf16, to nearest"), ("dithered", "oC0", "bf16, dithered")):
            rows = [row for row in others if row["side"] == side]
            shares = [100 * row[SERVED] / fp32["fp32 weights"] for row in rows]
            axes.loglog([row["rate"] for row in rows], shares, style, label=label)
        axes.set(title=fp32["method"], xlabel="times the default rate")
        axes.set_xticks([1, *HIGHER], map(str, [1, *HIGHER]))
        axes.yaxis.set_major_formatter("{x:g}%")
        axes.minorticks_off()
    panels[0].set_ylabel("held-out gain, loaded in bf16")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def main(cfg: Config) -> None:
    results = [measure(method, cfg) for method in cfg.methods]
    show([row for rows in results for row in rows])
    if cfg.plot:
        plot(results, cfg.plot)


if __name__ == "__main__":
    launch(main, Config)
