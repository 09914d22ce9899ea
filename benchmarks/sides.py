"""The two sides of versus_trl.py. Each runs its real training loop in a process of its own, one update per turn."""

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

from benchmarks import stock, workloads
from common.example import Example
from common.world import keep_freed_memory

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


def onepan(link: Connection, case: workloads.Case, words: list[str]) -> None:
    from transformers import LlamaForCausalLM, PreTrainedTokenizerFast  # noqa: F401 (start-up is timed after these)

    from common import Batch, Engine, Model, Run, cli

    if case.lora:
        importlib.import_module("peft")
    recipe: Any = importlib.import_module(f"recipes.{case.recipe}")
    spent: Counter[str] = Counter()

    def timed(owner: Any, name: str, account: str) -> None:
        function = getattr(owner, name)

        def wrapper(*args: Any, **options: Any) -> Any:
            start = now()
            result = function(*args, **options)
            spent[account] += now() - start  # type: ignore[assignment]
            return result

        setattr(owner, name, wrapper)

    timed(Model, "forward", "model")
    timed(Engine, "backward", "model")
    timed(Engine, "step", "model")
    timed(Batch, "layout", "layout")  # runs inside the forward
    if case.recipe == "dpo":
        timed(recipe, "reference_table", "reference")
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
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16 if half else torch.float32)


def _trainer(case: workloads.Case, cfg: Any, examples: list[Example], shared: dict[str, Any], load: Load) -> Any:
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental import gkd
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    lm, tokenizer = load(cfg.model, case.lora), AutoTokenizer.from_pretrained(cfg.model)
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
        return trl.GRPOTrainer(lm, stock.reward, trl.GRPOConfig(**shared), data, processing_class=tokenizer)
    shared |= {"train_sampling_strategy": "sequential", "max_length": None}
    if case.recipe == "dpo":
        chosen, rejected = ([e.branches[n].ids[e.branches[n].is_target].tolist() for e in examples] for n in (0, 1))
        data = Dataset.from_dict({"prompt_ids": prompts, "chosen_ids": chosen, "rejected_ids": rejected})
        trl.DPOTrainer._prepare_dataset = lambda _, dataset, *__: dataset  # these are token ids already
        reference, arguments = None if case.lora else load(cfg.model, True), trl.DPOConfig(**shared)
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
    from transformers import PrinterCallback, TrainerCallback

    warnings.simplefilter("ignore")
    keep_freed_memory()  # as onepan does
    size, cuda = len(updates[0]), torch.cuda.is_available()
    micro = min(size, options.get("per_device_train_batch_size", size))
    shared = {"output_dir": f"{cfg.out}-trl", "use_cpu": not cuda, "bf16": cuda, "learning_rate": cfg.lr}
    shared |= {"lr_scheduler_type": "constant", "max_steps": len(updates), "logging_steps": 1, "save_strategy": "no"}
    shared |= {"report_to": [], "disable_tqdm": True, **options}
    shared |= {"per_device_train_batch_size": micro, "gradient_accumulation_steps": size // micro}
    trainer = _trainer(case, cfg, [example for update in updates for example in update], shared, load)
    turns, seen = Turns(link), [0.0]

    class InTurns(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.end()

        def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
            if "loss" not in logs:  # the summary at the end
                return
            seen.append(logs.get("num_tokens", 0))
            turns.end(loss=float(logs["loss"]), grad_norm=float(logs["grad_norm"]), tokens=seen[-1] - seen[-2])

    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(InTurns())
    trainer.train()
