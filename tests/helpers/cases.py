"""A few seconds' run of each recipe, on tiny models."""

import itertools
import json
from pathlib import Path

import torch

from common import Engine, Flags, Model, Source, decay_groups
from common.checkpoint import contents, store
from helpers import runs, tiny

ENGINES = ["ddp", "fsdp", "zero1", "zero2", "zero3"]
RECIPES = ["cpt_packed", "sft", "sft_lora_sudoku", "grpo", "one_shot_em", "seminat_fsdp", "dpo", "distill"]
RECIPES += ["reward_model", "kto", "self_distill"]  # those that train a Hugging Face model
RECURRENT = ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid", "kimi_linear"]  # gated delta nets
RECURRENT += ["granitemoehybrid", "nemotron_h", "falcon_h1", "jamba", "lfm2", "lfm2_moe"]  # Mamba; convolutions
ARCHITECTURES = [*RECURRENT, "gpt_oss", "llama4_text"]  # sinks; chunked attention
SAMPLING = ["grpo", "one_shot_em"]
REWARDS = Path(__file__).with_name("example_rewards.py")
_WORDS = tiny.TEXT.split()
# Seven rows that every chat recipe can read, with answers of 1 to 40 words or so.
ROWS = [
    {
        "prompt": f"Say {n}:",
        "completion": " ".join(_WORDS[n : n + length]),
        "chosen": " ".join(_WORDS[n : n + length]),
        "rejected": " ".join(_WORDS[n + 50 : n + 55]),
        "label": n % 3 != 1,
    }
    for n, length in enumerate([1, 3, 12, 2, 7, 1, 20])
]


def rotated(items, choices, each=1, start=0):
    """Pairs of every item with `each` of the choices, in turn: all of both occur, without their whole product."""
    turns = itertools.islice(itertools.cycle(choices), start, None)
    return [(item, next(turns)) for item in items for _ in range(each)]


def adamw(parameters):
    return torch.optim.AdamW(decay_groups(parameters, 0.0), 2e-5)


def start(model, make_optimizer=adamw, extras=None, **changes):
    """The model in that folder under an engine, without a recipe."""
    cfg = Flags(model=model, data=["unused"], out="unused", **changes)
    return Engine(Model.load(Source(model), cfg), cfg, make_optimizer, extras)


def save_checkpoint(out, step, engine):
    contents.save(out, step, engine, {}, lambda state: store.commit(out, state, keep=1), {}).wait()


def packed(folder, model):
    """21 blocks of 32 tokens to train on and 3 held out, from documents of many lengths."""
    start = 0
    for n in range(21):
        length = 5 + n * 37 % 130
        (folder / f"{n:02d}.txt").write_text(tiny.TEXT[start : start + length])
        start += length
    runs.run("data_tools.pack", data=folder, tokenizer=model, seq_len=32, out=folder / "out", eval_fraction=0.125)
    return folder / "out"


def pairs(folder):
    return runs.jsonl(folder / "pairs.jsonl", ROWS)


def reworded(path, count=None):
    """Beside a JSONL file, the same rows under other prompts, to evaluate on."""
    rows = [json.loads(line) for line in path.read_text().splitlines()[:count]]
    for row in rows:
        holder, name = (row["messages"][0], "content") if "messages" in row else (row, "prompt")
        name = name if name in holder else "question"
        holder[name] = holder[name].lower() + "!"
    return runs.jsonl(path.with_stem(f"{path.stem}-reworded{count or ''}"), rows)


def flags_by_recipe(folder, model, teacher, packed, pairs):
    (folder / "a.txt").write_text("\n".join("0" * n + "1234341221434321"[n:12] + "4320" for n in range(1, 4)))
    (folder / "b.txt").write_text("0004341221434321")
    reward = f"{REWARDS}:varied"
    own = {
        "cpt_packed": dict(data=packed, eval_data=None, eval_rows=None, global_batch=8),
        "sft_lora_sudoku": dict(data=folder / "a.txt", eval_data=folder / "b.txt", global_batch=2, lora_dropout=0)
        | dict(max_completion_length=3),
        "grpo": dict(reward=reward, group_size=3, max_new_tokens=5, updates_per_rollout=2, beta=0.1, global_batch=5),
        "one_shot_em": dict(max_new_tokens=5, sample_temp=1.5, temperature=2),
        "dpo": dict(nll_coef=0.2, label_smoothing=0.1),
        "reward_model": dict(center_coef=0.01),
        "distill": dict(teacher=teacher, temperature=2),
        "kto": dict(undesirable_weight=0.5),
        "self_distill": dict(max_new_tokens=5, teacher_rate=0.5, hint="{answer} {question}"),
    }
    shared = dict(
        model=model,
        data=pairs,
        eval_data=pairs != "-" and reworded(pairs, 3),
        eval_rows=3,
        global_batch=6,
        max_steps=3,
        lr=1e-4,
    )
    return {recipe: shared | dict(engine="ddp") | own.get(recipe, {}) for recipe in RECIPES}
