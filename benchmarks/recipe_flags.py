"""The flags that give a recipe the same work as the other sides of a comparison."""

from collections.abc import Iterable
from pathlib import Path

from benchmarks import reward

LORA_R, GROUP = 16, 8


def training_flags(model: str, batch: int, has_lora: bool, folder: Path) -> list[str]:
    """Return flags for a constant learning rate, without weight decay, dropout or saves by the clock."""
    words = ["--model", model, "--out", str(folder / "out"), "--global-batch", str(batch), "--save-minutes", "0"]
    words += ["--lr", "1e-6", "--schedule", "constant", "--warmup-ratio", "0", "--weight-decay", "0"]
    return [*words, "--lora-r", str(LORA_R * has_lora), "--lora-dropout", "0"]


def grpo_flags(stop_ids: Iterable[int], new_tokens: int) -> list[str]:
    """Return flags with which no sample stops early and no group ties, so that all sides train on as many tokens."""
    words = ["--reward", f"{reward.__file__}:reward", "--group-size", str(GROUP)]
    return [*words, "--max-new-tokens", str(new_tokens), "--suppress-tokens", *map(str, stop_ids)]
