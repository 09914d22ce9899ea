"""The runs in format1/ and format2/, each stopped after two of four updates. Paths are relative to that folder.

The runs of format 2 read the model and the data of format1/.
"""

SHARED = dict(model="model", max_steps=4, global_batch=4, lr=1e-2)
LORA = dict(lora_r=2, lora_targets=["q_proj"])
SAMPLES = dict(data="rows.jsonl", max_new_tokens=4)
GROUPS = SAMPLES | dict(group_size=2, reward="rewards.py:varied")
PUZZLES = dict(data="puzzles.txt", eval_data="eval_puzzles.txt", max_completion_length=3, global_batch=2)
SEMINAT = dict(data="rows.jsonl", eval_data="rows.jsonl", decoder_layers=1, new_parts_lr=3e-2, engine="ddp")

# folder: recipe, flags
FORMAT_1 = {
    "cpt_packed": ("cpt_packed", dict(data="packed")),
    "sft": ("sft", dict(data="many_rows.jsonl", weight_decay=0.1)),
    "sft_lora": ("sft", LORA | dict(data="rows.jsonl", merge=True, engine="zero2")),
    "sft_lora_sudoku": ("sft_lora_sudoku", LORA | PUZZLES),
    "dpo": ("dpo", LORA | dict(data="rows.jsonl")),
    "dpo_held_out": ("dpo", LORA | dict(data="many_rows.jsonl", nll_coef=0.2, engine="fsdp")),
    "grpo": ("grpo", LORA | GROUPS | dict(updates_per_rollout=4)),
    "grpo_reference": ("grpo", LORA | GROUPS | dict(updates_per_rollout=3, beta=0.1, data="many_rows.jsonl")),
    "one_shot_em": ("one_shot_em", LORA | SAMPLES | dict(eval_data="rows.jsonl")),
    "distill": ("distill", LORA | dict(data="many_rows.jsonl", teacher="seminat")),
    "distill_samples": ("distill", LORA | SAMPLES | dict(teacher="seminat", student_samples=True)),
    "seminat_fsdp": ("seminat_fsdp", SEMINAT),
}
# A flag that is None is left at its default, which later releases have changed.
FORMAT_2 = {
    "cpt_muon": ("cpt_packed", dict(data="packed", optimizer="muon")),
    "sft_best": ("sft", dict(data="many_rows.jsonl", keep_best="loss", eval_steps=1, engine="zero3")),
    "sft_default_rate": ("sft", LORA | dict(data="rows.jsonl", lr=None, merge=True)),
    "sft_unmatched_target": ("sft", LORA | dict(data="rows.jsonl", lora_targets=["q_proj", "qkv_proj"])),
    "sft_frozen_end_token": ("sft", LORA | dict(data="rows.jsonl", model="untrained_end")),
    "sudoku": ("sft_lora_sudoku", LORA | PUZZLES),
    "dpo_adapter": ("dpo", LORA | dict(data="many_rows.jsonl", engine="fsdp")),
    "reward_model": ("reward_model", LORA | dict(data="many_rows.jsonl")),
    "grpo_default_length": ("grpo", LORA | GROUPS | dict(max_new_tokens=None, updates_per_rollout=4, global_batch=2)),
    "entropy": ("one_shot_em", LORA | SAMPLES | dict(eval_data="rows.jsonl")),
    "distill_adapter": ("distill", LORA | dict(data="many_rows.jsonl", teacher="seminat")),
    "seminat_sharded": ("seminat_fsdp", SEMINAT | dict(engine="fsdp")),
}
