"""Times each command that does not train, as a user runs it, on a small input and on ten times that.

python -m benchmarks.commands --text input.txt --gsm8k train.jsonl
"""

import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.harness import ROOT, Record, show, timed
from common import launch

PROMPTS, ROWS, LAYERS = 8, 700, 6  # in the small inputs


@dataclass(kw_only=True)
class Config:
    text: str
    gsm8k: str
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer: str = "openai-community/gpt2"
    """The one to swap in."""
    only: list[str] = field(default_factory=list)
    """The first words of the rows to run, if not all."""


def commands(cfg: Config, times: int, folder: Path) -> dict[str, list[object]]:
    """Write the inputs, and return each command's script and flags."""
    lines = Path(cfg.gsm8k).read_text().splitlines(keepends=True)
    (prompts := folder / "prompts.jsonl").write_text("".join(lines[: PROMPTS * times]))
    (rows := folder / "rows.jsonl").write_text("".join((lines * 10)[: ROWS * times]))
    (text := folder / "text.txt").write_bytes(Path(cfg.text).read_bytes() * times)
    config, model = AutoConfig.from_pretrained(cfg.model, num_hidden_layers=LAYERS * times), folder / "model"
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(model)
    AutoTokenizer.from_pretrained(cfg.model).save_pretrained(model)
    sampling = ["--data", prompts, "--max-new-tokens", 64]
    return {
        "generate": ["data_tools/generate.py", "--model", cfg.model, *sampling],
        "evaluate": ["data_tools/evaluate.py", "--models", cfg.model, "--template", "chat", *sampling],
        "export": ["data_tools/export.py", model, "--dtype", "bf16"],
        "pack": ["data_tools/pack.py", "--data", text, "--tokenizer", cfg.model],
        "swap_tokenizer": ["data_tools/swap_tokenizer.py", "--model", model, "--tokenizer", cfg.tokenizer],
        "help": ["recipes/sft.py", "--help"],
        "dry-run": ["recipes/sft.py", "--model", cfg.model, "--data", rows, "--dry-run"],
    }


def main(cfg: Config) -> None:
    AutoTokenizer.from_pretrained(cfg.tokenizer)  # so that no download is timed
    records: dict[str, Record] = {}
    for times, column in ((1, "small, s"), (10, "ten times that, s")):
        with tempfile.TemporaryDirectory() as folder:
            for name, words in commands(cfg, times, Path(folder)).items():
                if name in cfg.only or not cfg.only:
                    command = [sys.executable, *map(str, words), "--out", f"{folder}/{name}.jsonl"]
                    env = os.environ | {"ONEPAN_CACHE": f"{folder}/{name}-cache"}
                    seconds = timed(subprocess.check_output, command, cwd=ROOT, env=env).seconds
                    records.setdefault(name, {"command": name})[column] = f"{seconds:.1f}"
    show(list(records.values()))


if __name__ == "__main__":
    launch(main, Config)
