"""What is timed beside TRL: each case's recipe and flags, its updates as token ids, and the arithmetic they need."""

import importlib
import json
from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.recipe_flags import GROUP, LORA_R, grpo_flags, training_flags
from common import Example, Plan, Source, cli
from data_tools import ChatData, Encoder, PackedData, PromptData, pack
from data_tools.chat import shapes
from data_tools.puzzles import puzzle_files
from data_tools.rows.rows import read
from onepan.tree.example import FIRST_PICTURE
from onepan.tree.layout import as_tree

NEW_TOKENS, SHOTS, PICTURES = 64, 4, 100


@dataclass(frozen=True)
class Case:
    recipe: str
    data: str  # which of the benchmark's files it reads
    batch: int  # examples in an update
    trl_sizes: tuple[int, ...]  # the micro-batches that TRL tries, in its own rows
    lora: bool = False
    hybrid: bool = False  # whether its model has random weights in Qwen3.5's shape
    system: bool = False  # whether every row gets one long system prompt
    pictures: bool = False  # whether every row gets a picture of its own, and the model is one that sees


CORE = {  # those of the geometric mean
    "pretraining": Case("cpt_packed", "text", 2, (1, 2)),
    "sft": Case("sft", "gsm8k", 8, (1, 2, 4)),
    "sft-lora": Case("sft", "gsm8k", 8, (1, 2, 4), lora=True),
    "dpo": Case("dpo", "llmbar", 4, (1, 2, 4)),
    "grpo": Case("grpo", "gsm8k", 1, (2, 4, 8)),
    "distill": Case("distill", "gsm8k", 4, (1, 2, 4)),
}
CASES = CORE | {
    "sudoku": Case("sft_lora_sudoku", "sudoku", 1, (2, 4, 8), lora=True),
    "dpo-qwen3.5": Case("dpo", "llmbar", 4, (1, 2, 4), hybrid=True),
    "grpo-qwen3.5": Case("grpo", "gsm8k", 1, (2, 4, 8), hybrid=True),
    "reward-model": Case("reward_model", "llmbar", 4, (1, 2, 4)),
    "sft-system": Case("sft", "gsm8k", 4, (1, 2, 4), system=True),
    "dpo-pictures": Case("dpo", "llmbar", 4, (1, 2, 4), pictures=True),
    "grpo-pictures": Case("grpo", "gsm8k", 1, (2, 4, 8), pictures=True),
}


def _with_system_prompt(data: str, folder: Path) -> str:
    """Write a file in which the first rows are worked examples in a system prompt for the others."""
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    system = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows[:SHOTS])
    path = folder / "with_system.jsonl"
    path.write_text("\n".join(json.dumps({"system": system, **row}) for row in rows[SHOTS:]))
    return str(path)


def _with_pictures(data: str, folder: Path) -> str:
    """Write the first rows as TRL's messages, each with a photo's size of noise as its picture."""
    written = []
    for number, row in zip(range(PICTURES), read([data])):
        blocks = np.random.RandomState(number).randint(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(blocks).resize((640, 480)).save(folder / f"{number}.jpg")
        sides = shapes.sides_of(row) if "label" in row.value else ()
        prompt = sides[0].messages[:-1] if sides else shapes.prompt(row).messages
        answers = {name: side.messages[-1:] for name, side in zip(("chosen", "rejected"), sides)}
        written.append(json.dumps({"image": str(folder / f"{number}.jpg"), "prompt": prompt, **answers}))
    (folder / "with_pictures.jsonl").write_text("\n".join(written))
    return str(folder / "with_pictures.jsonl")


def flags_of(case: Case, data: str, model: str, teacher: str, batch: int, folder: Path) -> list[str]:
    """Return the recipe's command line, and prepare any data that it needs in `folder`."""
    words = ["--eval-rows", "0"]
    if case.recipe == "cpt_packed":
        packing = ["--data", data, "--tokenizer", model, "--seq-len", "1024", "--out", data := str(folder / "packed")]
        pack.main(cli.parse(pack.Config, packing))
        words = ["--plain-blocks"]  # TRL has no isolated documents without flash attention
    elif case.recipe == "sft_lora_sudoku":  # TRL's batches are all of one size, so the puzzles need as many cells
        grids = [puzzle.grid for puzzle in puzzle_files.read([data], limit=400)]
        empties = Counter(grid.count(0) for grid in grids if grid.count(0) % 4 == 0).most_common(1)[0][0]
        data = str(folder / "puzzles.txt")
        Path(data).write_text("\n".join("".join(map(str, grid)) for grid in grids if grid.count(0) == empties))
    elif case.recipe == "grpo":
        picture_token = [Source(model).config.image_token_id] if case.pictures else []  # TRL fails if it is sampled
        words += grpo_flags(Encoder(Source(model).tokenizer).stop_ids() + picture_token, NEW_TOKENS)
    elif case.recipe == "distill":  # TRL has no cross-entropy term
        words += ["--teacher", teacher, "--kd-coef", "1"]
    elif case.system:
        data = _with_system_prompt(data, folder)
    data = _with_pictures(data, folder) if case.pictures else data
    return [*words, *training_flags(model, batch, case.lora, folder), "--data", str(Path(data).absolute())]


def updates_of(case: Case, cfg: Any) -> list[list[Example]]:
    """Return the examples that the recipe will train on, for TRL to train on too. GRPO's samples are stand-ins."""
    recipe, encoder = importlib.import_module(f"recipes.{case.recipe}"), Encoder.of(cfg)
    source = encoder.source

    def in_order(sizes: list[int]) -> list[list[int]]:
        return [Plan(cfg, 1, sizes).rows(step + 1) for step in range(cfg.max_steps)]

    def group_of(prompt: list[int]) -> list[Example]:
        return [Example.of(prompt + [n] * NEW_TOKENS, first_target=len(prompt)) for n in range(GROUP)]

    if case.recipe == "cpt_packed":
        corpus = PackedData(source, cfg.data, [])
        return [[Example.of(ids) for ids, _ in corpus.blocks(rows)] for rows in in_order(corpus.sizes)]
    if case.recipe == "sft_lora_sudoku":
        puzzles, _ = recipe.read_data(cfg, encoder)
        updates = in_order([len(puzzles)])
        return [[e for n in rows for e in recipe.examples_of(puzzles, n, 1, encoder, cfg)] for rows in updates]
    if case.recipe == "grpo":
        problems = PromptData(cfg, encoder).train
        return [[e for n in rows for e in group_of(problems[n].ids.tolist())] for rows in in_order([len(problems)])]
    own = getattr(recipe, "example_of", None)
    data = ChatData(cfg, encoder, own and partial(own, encoder=encoder))
    return [[data[n] for n in rows] for rows in in_order(data.sizes)]


def forward_flops(config: Any, branches: list[Any], lora: bool = False) -> tuple[float, float, float]:
    """Count a forward pass of a Llama-shaped model or Qwen3.5: in its own weights, in attention and in an adapter.

    A shared token counts once, and the head and the last layer's MLP count at targets only. Scans do not count, nor
    do the tokens after a branch's last prediction.
    """
    layout = as_tree(branches, whole=not any(b.is_target.any() for b in branches))  # a reward model has no targets
    assert layout.positions is not None
    width, inner, layers = config.hidden_size, config.intermediate_size, config.num_hidden_layers
    q, kv = config.head_dim * config.num_attention_heads, config.head_dim * config.num_key_value_heads
    tokens, targets = layout.ids.size, len(np.unique(layout.sources))
    attention_rows, mlp_rows = tokens * layers, tokens * (layers - 1) + targets
    weights = attention_rows * 2 * width * (q + kv) + mlp_rows * 3 * width * inner + targets * width * config.vocab_size
    if recurrent := (getattr(config, "layer_types", None) or []).count("linear_attention"):
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        layers -= recurrent
        weights += tokens * width * (layers * q + recurrent * (2 * keys + 3 * values - 2 * (q + kv)))  # q has a gate
    adapter = lora * LORA_R * (attention_rows * (4 * width + 2 * q + 2 * kv) + mlp_rows * 3 * (width + inner))
    return 2.0 * weights, 4.0 * layers * q * float((layout.positions + 1).sum()), 2.0 * adapter


def tower_flops(config: Any, branches: list[Any]) -> float:
    """Count a forward pass of SmolVLM's tower, once for each picture."""
    tower, patches = config.vision_config, (as_tree(branches).ids >= FIRST_PICTURE).sum() * config.scale_factor**2
    in_tile = (tower.image_size // tower.patch_size) ** 2
    per_layer = tower.hidden_size * (8 * tower.hidden_size + 4 * tower.intermediate_size + 4 * in_tile)
    return float(patches * tower.num_hidden_layers * per_layer)


def needed_flops(case: Case, examples: list[Example], student: Any, teacher: Any) -> float:
    """Count an update's arithmetic. The backward pass is twice the forward, or once through a frozen weight."""
    branches = [b for example in examples for b in example.branches]
    tower, student = tower_flops(student, branches) if case.pictures else 0, student.get_text_config()
    weights, attention, adapter = forward_flops(student, branches, case.lora)
    other = {"dpo": student, "grpo": student, "distill": teacher}.get(case.recipe)  # reference, sampler or teacher
    forward_only = tower + (sum(forward_flops(other, branches)) if other else 0)
    return (3 - case.lora) * weights + 3 * (attention + adapter) + forward_only
