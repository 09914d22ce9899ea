"""The two sides of a race. Each runs its real training loop in a process of its own, one update per turn."""

import contextlib
import importlib
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.reward import reward
from common import Example, Source
from common.world import keep_freed_memory
from onepan.weights.loading import compute_dtype

Load = Callable[[str, bool], Any]  # a model by its name, and whether it is frozen


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_megabytes() -> float:
    """Of the whole process, libraries and weights included; on a GPU, of its memory."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10


class Turns:
    """Reports an update, and then waits until no other side is running."""

    def __init__(self, link: Connection) -> None:
        self.link, self.start = link, now()

    def end(self, **figures: Any) -> None:
        self.link.send({"seconds": now() - self.start, "megabytes": peak_megabytes(), **figures})
        self.link.recv()
        self.start = now()


def _count_time(owner: Any, name: str, spent: Counter[str], account: str) -> None:
    function = getattr(owner, name)

    def wrapper(*args: Any, **options: Any) -> Any:
        start = now()
        result = function(*args, **options)
        spent[account] += now() - start  # type: ignore[assignment]
        return result

    setattr(owner, name, wrapper)


def onepan(link: Connection, case: workloads.Case, words: list[str]) -> None:
    from common import Batch, Engine, Model, Run, cli

    recipe: Any = importlib.import_module(f"recipes.{case.recipe}")
    spent: Counter[str] = Counter()
    _count_time(Model, "forward", spent, "model")
    _count_time(Engine, "backward", spent, "model")
    _count_time(Engine, "step", spent, "model")
    _count_time(Batch, "layout", spent, "layout")  # runs inside the forward
    if case.recipe == "dpo":
        _count_time(recipe, "reference_table", spent, "reference")
        reference_table = recipe.reference_table

        def warmed_up(engine: Engine, data: Any, *args: Any) -> Any:
            for batch in engine.evaluate([data[0]]):  # so that compiling is not timed
                engine(batch)
            return reference_table(engine, data, *args)

        recipe.reference_table = warmed_up
    turns, steps, log = Turns(link), Run.remaining_steps, Run.log
    logged: dict[str, Any] = {}

    def in_turns(self: Run) -> Iterator[int]:
        turns.end(reference=spent["reference"])
        spent.clear()
        for step in steps(self):
            yield step
            turns.end(inside=spent["model"] - spent["layout"], **logged)
            spent.clear()

    def noted(self: Run, **figures: Any) -> None:
        logged.update({name: figures[name] for name in ("loss", "grad_norm", "tokens")})
        log(self, **figures)

    Run.remaining_steps, Run.log = in_turns, noted  # type: ignore[method-assign]
    Run.resume = lambda *_: True  # type: ignore[method-assign]  # so there is no first evaluation
    cfg = cli.parse(recipe.Config, words)
    cfg.max_steps += 1  # never reached: the last step would save
    with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
        recipe.main(cfg)


def _from_files(name: str, frozen: bool) -> Any:
    from transformers import AutoModelForCausalLM

    half = frozen and torch.cuda.is_available()  # as onepan holds it
    lm = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if half else torch.float32)
    lm.config.use_cache = False  # an unused cache would need a compiled graph for each layer; sampling asks for its own
    return lm


def _classifier(cfg: Any) -> Any:
    """With the head that the recipe starts from."""
    from transformers import AutoModelForSequenceClassification

    classifier = AutoModelForSequenceClassification.from_pretrained(cfg.model, num_labels=1, dtype=torch.float32)
    classifier.score = importlib.import_module("recipes.reward_model").make_head(classifier, Source.of(cfg), cfg.seed)
    return classifier


def _trainer(case: workloads.Case, cfg: Any, examples: list[Example], shared: dict[str, Any], load: Load) -> Any:
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental import gkd
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    lm = _classifier(cfg) if case.recipe == "reward_model" else load(cfg.model, case.lora)
    tokenizer = AutoTokenizer.from_pretrained(cfg.model)
    if case.lora:
        from peft import LoraConfig, get_peft_model

        torch.manual_seed(cfg.seed)
        lm = get_peft_model(
            lm, LoraConfig("CAUSAL_LM", r=cfg.lora_r, lora_alpha=2 * cfg.lora_r, target_modules="all-linear")
        )
    prompts = [e.branches[0].ids[~e.branches[0].is_target].tolist() for e in examples]
    if case.recipe == "grpo":
        data = Dataset.from_dict({"prompt": tokenizer.batch_decode(prompts[:: cfg.group_size])})
        shared |= {"num_generations": cfg.group_size, "max_completion_length": cfg.max_new_tokens}
        shared |= {"generation_kwargs": {"suppress_tokens": cfg.suppress_tokens}, "shuffle_dataset": False}
        return trl.GRPOTrainer(lm, reward, trl.GRPOConfig(**shared), data, processing_class=tokenizer)
    shared |= {"train_sampling_strategy": "sequential", "max_length": None}
    if case.recipe == "reward_model":
        pairs = [{"chosen_ids": e.branches[0].ids, "rejected_ids": e.branches[1].ids} for e in examples]
        data = Dataset.from_list(pairs)
        return trl.RewardTrainer(lm, trl.RewardConfig(**shared), train_dataset=data, processing_class=tokenizer)
    if case.recipe == "dpo":
        chosen, rejected = ([e.branches[n].ids[e.branches[n].is_target].tolist() for e in examples] for n in (0, 1))
        data = Dataset.from_dict({"prompt_ids": prompts, "chosen_ids": chosen, "rejected_ids": rejected})
        trl.DPOTrainer._prepare_dataset = lambda _, dataset, *__: dataset  # these are token ids already
        arguments = trl.DPOConfig(**shared)
        reference = None if case.lora or arguments.precompute_ref_log_probs else load(cfg.model, True)
        return trl.DPOTrainer(lm, reference, arguments, train_dataset=data, processing_class=tokenizer)
    rows = [example.branches[0] for example in examples]
    data = Dataset.from_list(
        [
            {"input_ids": b.ids, "labels": torch.as_tensor(b.ids).where(torch.as_tensor(b.is_target), -100).numpy()}
            for b in rows
        ]
    )
    if case.recipe == "distill":
        pad = DataCollatorForLanguageModeling(tokenizer.pad_token_id)
        arguments = gkd.GKDConfig(lmbda=0.0, beta=0.0, temperature=1.0, **shared)
        return gkd.GKDTrainer(lm, load(cfg.teacher, True), arguments, pad, data, processing_class=tokenizer)
    arguments = trl.SFTConfig(dataset_kwargs={"skip_prepare_dataset": True}, **shared)
    return trl.SFTTrainer(lm, arguments, train_dataset=data, processing_class=tokenizer)


def peer(
    link: Connection,
    case: workloads.Case,
    cfg: Any,
    updates: list[list[Example]],
    options: dict[str, Any],
    load: Load = _from_files,
) -> None:
    """TRL, given the same token ids in the same order. `options` go to its config."""
    import trl
    from transformers import PrinterCallback, TrainerCallback

    warnings.simplefilter("ignore")
    # For torch_compile: layer by layer and for any shape, as onepan compiles.
    os.environ.update(ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION="1", ACCELERATE_DYNAMO_USE_DYNAMIC="1")
    spent: Counter[str] = Counter()
    _count_time(trl.DPOTrainer, "_precompute_ref_logps", spent, "reference")
    keep_freed_memory()  # as onepan does
    size, cuda = len(updates[0]), torch.cuda.is_available()
    micro = min(size, options.get("per_device_train_batch_size", size))
    shared = {"output_dir": f"{cfg.out}-trl", "use_cpu": not cuda, "learning_rate": cfg.lr}
    shared["bf16"] = compute_dtype(cfg.dtype, torch.device("cuda" if cuda else "cpu")) == torch.bfloat16
    shared |= {"lr_scheduler_type": "constant", "max_steps": len(updates), "logging_steps": 1, "save_strategy": "no"}
    shared |= {"report_to": [], "disable_tqdm": True, **options}
    shared |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro}
    trainer = _trainer(case, cfg, [example for update in updates for example in update], shared, load)
    turns, seen = Turns(link), [0.0]

    class InTurns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.end(reference=spent["reference"])

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" not in logs:  # the summary at the end
                return
            seen.append(logs.get("num_tokens", 0))
            turns.end(loss=float(logs["loss"]), grad_norm=float(logs["grad_norm"]), tokens=seen[-1] - seen[-2])

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(InTurns())
    trainer.train()
