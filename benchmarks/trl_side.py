"""TRL's side of a comparison: its own trainers, on a recipe's token ids in the same order, one update a turn."""

import json
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.harness import Record, Stopwatch, Turns, set_up_process
from benchmarks.hf_side import Load, prompt_of, with_lora
from benchmarks.reward import reward
from common import Example, Plan, Source
from onepan import parts


def _from_files(name: str, frozen: bool, half: bool) -> Any:
    from transformers import AutoModelForCausalLM

    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if frozen and half else torch.float32)
    lm.config.use_cache = False  # an unused cache would need a compiled graph for each layer; sampling asks for its own
    return lm


def _classifier(cfg: Any) -> Any:
    """Load a reward model, with the head that the recipe starts from."""
    from transformers import AutoModelForSequenceClassification

    from recipes.reward_model import make_head

    classifier = AutoModelForSequenceClassification.from_pretrained(cfg.model, num_labels=1, dtype=torch.float32)
    classifier.score = make_head(classifier, Source.of(cfg), cfg.seed)
    return classifier


def _seeing(name: str, dtype: torch.dtype) -> Any:
    """Load a vision-language model with its tower frozen, as in the recipes."""
    from transformers import AutoModelForImageTextToText

    lm = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    for tower in parts.towers(lm):
        lm.get_submodule(tower).requires_grad_(False)
    return lm


def _trainer_with_pictures(recipe: str, cfg: Any, shared: Record) -> Any:
    """Make a trainer on the recipe's rows in the recipe's order. TRL takes no token ids with pictures."""
    import datasets
    import trl
    from transformers import AutoProcessor

    rows = [json.loads(line) for line in Path(cfg.data[0]).read_text().splitlines()]
    plan = Plan(cfg, 1, [len(rows)])
    data = datasets.Dataset.from_list([rows[n] for step in range(cfg.max_steps) for n in plan.rows(step + 1)])
    data = data.cast_column("image", datasets.Image())
    lm = _seeing(cfg.model, torch.float32)
    processor = AutoProcessor.from_pretrained(cfg.model, size={"longest_edge": cfg.max_image_size})
    if recipe == "grpo":
        return trl.GRPOTrainer(lm, reward, trl.GRPOConfig(**shared, **_sampling(cfg)), data, processing_class=processor)
    arguments = trl.DPOConfig(**shared, train_sampling_strategy="sequential", max_length=None)
    reference = _seeing(cfg.model, torch.bfloat16 if arguments.bf16 else torch.float32)
    return trl.DPOTrainer(lm, reference, arguments, train_dataset=data, processing_class=processor)


def _sampling(cfg: Any) -> Record:
    options = {"num_generations": cfg.group_size, "max_completion_length": cfg.max_new_tokens}
    return options | {"generation_kwargs": {"suppress_tokens": cfg.suppress_tokens}, "shuffle_dataset": False}


def _trainer(recipe: str, cfg: Any, examples: list[Example], shared: Record, load: Load) -> Any:
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental import gkd
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    lm = _classifier(cfg) if recipe == "reward_model" else load(cfg.model, cfg.lora_r > 0)
    tokenizer = AutoTokenizer.from_pretrained(cfg.model)
    lm = with_lora(lm, cfg) if cfg.lora_r else lm
    prompts = [prompt_of(example) for example in examples]
    if recipe == "grpo":
        data = Dataset.from_dict({"prompt": tokenizer.batch_decode(prompts[:: cfg.group_size])})
        return trl.GRPOTrainer(lm, reward, trl.GRPOConfig(**shared, **_sampling(cfg)), data, processing_class=tokenizer)
    shared |= {"train_sampling_strategy": "sequential", "max_length": None}
    if recipe == "reward_model":
        pairs = [{"chosen_ids": e.branches[0].ids, "rejected_ids": e.branches[1].ids} for e in examples]
        data = Dataset.from_list(pairs)
        return trl.RewardTrainer(lm, trl.RewardConfig(**shared), train_dataset=data, processing_class=tokenizer)
    if recipe == "dpo":
        chosen, rejected = ([e.branches[n].ids[e.branches[n].is_target].tolist() for e in examples] for n in (0, 1))
        data = Dataset.from_dict({"prompt_ids": prompts, "chosen_ids": chosen, "rejected_ids": rejected})

        class OnTokenIds(trl.DPOTrainer):
            def _prepare_dataset(self, dataset: Dataset, *others: object) -> Dataset:
                return dataset

        arguments = trl.DPOConfig(**shared)
        reference = None if cfg.lora_r > 0 or arguments.precompute_ref_log_probs else load(cfg.model, True)
        return OnTokenIds(lm, reference, arguments, train_dataset=data, processing_class=tokenizer)
    rows = [example.branches[0] for example in examples]
    data = Dataset.from_list([{"input_ids": b.ids, "labels": np.where(b.is_target, b.ids, -100)} for b in rows])
    if recipe == "distill":
        pad = DataCollatorForLanguageModeling(tokenizer.pad_token_id)
        arguments = gkd.GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **shared)
        return gkd.GKDTrainer(lm, load(cfg.teacher, True), arguments, pad, data, processing_class=tokenizer)
    arguments = trl.SFTConfig(dataset_kwargs={"skip_prepare_dataset": True}, **shared)
    return trl.SFTTrainer(lm, arguments, train_dataset=data, processing_class=tokenizer)


def train(
    turns: Turns, recipe: str, cfg: Any, updates: list[list[Example]], options: Record, load: Load | None = None
) -> None:
    """End a turn once the trainer is ready, and then after each update. `options` go to its config."""
    import trl
    from transformers import PrinterCallback, TrainerCallback

    warnings.simplefilter("ignore")
    # For torch_compile: layer by layer and for any shape, as onepan compiles.
    os.environ.update(ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="1", ACCELERATE_DYNAMO_USE_DYNAMIC="1")
    reference = Stopwatch()
    reference.watch(trl.DPOTrainer, "_precompute_ref_logps")
    size, cuda = len(updates[0]), torch.cuda.is_available()
    micro = min(size, options.get("per_device_train_batch_size", size))
    shared = {"output_dir": f"{cfg.out}-trl", "use_cpu": not cuda, "learning_rate": cfg.lr}
    shared |= {"lr_scheduler_type": "constant", "max_steps": len(updates), "logging_steps": 1, "save_strategy": "no"}
    shared |= {"report_to": [], "disable_tqdm": True, **options}
    shared |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro}
    load = load or partial(_from_files, half=options.get("bf16", False))  # a frozen model is held as onepan holds it
    if vars(cfg).get("max_image_size"):
        trainer = _trainer_with_pictures(recipe, cfg, shared)
    else:
        trainer = _trainer(recipe, cfg, [example for update in updates for example in update], shared, load)
    turns.save, seen = trainer.save_model, [0.0]

    class InTurns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.end(reference=reference.pop())

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" not in logs:  # the summary at the end
                return
            seen.append(logs.get("num_tokens", 0))
            turns.end(loss=float(logs["loss"]), grad_norm=float(logs["grad_norm"]), tokens=seen[-1] - seen[-2])

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(InTurns())
    trainer.train()


def train_alone(turns: Turns, *args: Any) -> None:
    """Call `train` in a process of its own, with onepan's malloc settings and torch's default kernels."""
    set_up_process()
    torch.use_deterministic_algorithms(False)
    train(turns, *args)
