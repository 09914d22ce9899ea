"""What gpu.py times: real shapes with random weights, and random tokens in rows of usual lengths."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks import in_memory
from benchmarks.recipe_flags import GROUP, grpo_flags, training_flags
from benchmarks.shapes import END, save_with_tokenizer
from common import Example, join
from data_tools.sets.prompts import Problem

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40960}
SHAPES: dict[str, dict[str, int]] = {
    "Qwen3-0.6B": _QWEN3
    | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16}
    | {"tie_word_embeddings": True},
    "Qwen3-4B": _QWEN3
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    | {"tie_word_embeddings": True},
    "Qwen3-8B": _QWEN3
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "small": {"vocab_size": 512, "head_dim": 16, "num_key_value_heads": 2, "max_position_embeddings": 512}
    | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4},
}


@dataclass(frozen=True)
class Case:
    method: str
    recipe: str
    shape: str
    rows: int  # of an update
    micro_tokens: int  # onepan's. The others hold full logits, and get `padded_tokens`.
    padded_tokens: int
    lora: bool = False
    flags: list[str] = field(default_factory=list)
    shrink: int = 1  # every length is this many times less
    new_tokens: int = 128  # of a sample in GRPO
    is_compared: bool = True  # with transformers and TRL


def _cases(shape: str, rows: int, micro_tokens: int, padded_tokens: int, lora: bool) -> list[Case]:
    methods = [("pretraining", "cpt_packed", rows // 8), ("SFT", "sft", rows), ("DPO", "dpo", rows // 2)]
    methods.append(("GRPO", "grpo", rows // GROUP))
    return [Case(method, recipe, shape, count, micro_tokens, padded_tokens, lora) for method, recipe, count in methods]


CASES = [*_cases("Qwen3-0.6B", 64, 16384, 8192, False), *_cases("Qwen3-8B", 32, 4096, 4096, True)]
CASES.insert(4, replace(CASES[3], method="GRPO, 2,000 tokens", rows=2, new_tokens=2000, is_compared=False))
CASES.append(replace(CASES[0], method="pretraining --compile", flags=["--compile"], is_compared=False))


def save_shape(shape: str, folder: Path) -> None:
    save_with_tokenizer(AutoConfig.for_model("qwen3", eos_token_id=END, pad_token_id=END, **SHAPES[shape]), folder)


def random_model(folder: str, frozen: bool) -> PreTrainedModel:
    """Draw the same random weights at every call: on the device, since a CPU takes minutes for an 8B."""
    dtype = torch.bfloat16 if frozen and torch.cuda.is_available() else torch.float32
    torch.manual_seed(0)
    with join().device:
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()


def examples_of(case: Case, count: int) -> list[Example]:
    """Draw an example for each row. GRPO's have a stand-in for the sample."""
    random = np.random.RandomState(0)

    def tokens(low: int, high: int) -> list[int]:
        length = random.randint(low // case.shrink, high // case.shrink + 1)
        return random.randint(1, SHAPES[case.shape]["vocab_size"], length).tolist()

    def example() -> Example:
        if case.recipe == "cpt_packed":
            return Example.of(tokens(4096, 4096))
        prompt = tokens(128, 768)
        if case.recipe != "dpo":
            answer = tokens(case.new_tokens, case.new_tokens) if case.recipe == "grpo" else tokens(64, 384)
            return Example.of(prompt + answer, first_target=len(prompt))
        sides = [tokens(64, 384), tokens(64, 384)]
        pair = Example.of(*(prompt + side for side in sides), first_target=len(prompt))
        return pair.with_target_values(is_rejected=np.repeat([False, True], [len(side) for side in sides]))

    return [example() for _ in range(count)]


def recipe_of(case: Case, examples: list[Example], model: Path, folder: Path, updates: int) -> tuple[Any, list[str]]:
    """Return the recipe's module with these rows, and its flags."""
    words = [*training_flags(str(model), case.rows, case.lora, folder), *case.flags]
    words += ["--micro-tokens", str(case.micro_tokens), "--max-steps", str(updates)]
    if case.recipe == "cpt_packed":
        blocks = np.stack([example.branches[0].ids for example in examples])
        return in_memory.recipe(case.recipe, []), [*words, "--data", str(in_memory.packed(blocks, folder / "packed"))]
    words += ["--data", "-", "--eval-rows", "0"]
    if case.recipe != "grpo":
        return in_memory.recipe(case.recipe, examples), words
    prompts = [Problem(b.ids[~b.is_target], "", {}, [], "") for example in examples for b in example.branches]
    return in_memory.recipe(case.recipe, prompts), [*words, *grpo_flags([END], examples[0].n_targets)]
