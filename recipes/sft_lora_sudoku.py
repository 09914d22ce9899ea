"""A LoRA curriculum on Sudoku: learn each empty cell's set of candidates, one stage of look-ahead at a time.

    S1(G, c) = the digits absent from c's row, column and box
    Si(G, c) = the v in S1(G, c) such that, with v written in c, S(i-1) is non-empty for every empty cell
    loss     = mean cross-entropy over the tokens of {"values":[...]} and the end token, for every empty cell

A puzzle is one example: its cells meet in one update and share the board's tokens. --data holds puzzles, as lines
of 16 or 81 characters, CSV or the published JSONL. launch/sudoku_curriculum.sh chains the stages.
With --scratchpad the prompt also lists every cell's S(i-1): the true sets in training, the model's own in evaluation.

    torchrun recipes/sft_lora_sudoku.py --model Qwen/Qwen2.5-0.5B-Instruct --data puzzles.txt --out runs/stage1
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from common import (
    Engine,
    Example,
    Flags,
    Metrics,
    Model,
    Plan,
    Run,
    Sampler,
    SamplerFlags,
    Source,
    decay_groups,
    flag,
    join,
    launch,
    require,
    say,
)
from data_tools import Candidates, Encoder, PuzzleData

Cell = dict[str, Any]

ALIASES = {
    "model_name": "model",
    "train_jsonl": "data",
    "eval_jsonl": "eval_data",
    "output_dir": "out",
    "stage_i": "stage",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "num_epochs": "epochs",
    "learning_rate": "lr",
    "enable_gradient_checkpointing": "gradient_checkpointing",
    "logging_steps": "log_steps",
}
STOPS = ("eval_exact_set_match_stop", "eval_value_precision_stop", "eval_value_recall_stop", "eval_solve_rate_stop")


@dataclass(kw_only=True)
class Config(SamplerFlags, Flags):
    stage: int = flag(1, at_least=1)
    scratchpad: bool = False
    """List every empty cell's set at the stage before in the prompt."""
    rehearsal: float = flag(0.25, at_least=0, at_most=1)
    """With --scratchpad, also train on this share of each earlier stage's cells, which the model must still answer."""
    init_adapter_dir: str = flag("", may_change=True)
    """Continue this adapter on --model. Naming the adapter as --model does the same."""
    total_empties_hint: int = flag(0, at_least=0)
    """A rough number of empty cells to state in the prompt."""
    limit_train_rows: int = flag(0, at_least=0)
    """Read only this many puzzles (0: all)."""
    eval_rows: int = flag(100, at_least=0)
    """Evaluate on at most this many puzzles (0: all of --eval-data)."""
    multi_value_oversample_factor: int = flag(1, at_least=1)
    """Count a cell with several candidates this many times."""
    train_target_size_min: int = 0
    """Keep only cells with at least this many candidates (0: no bound); likewise the next three."""
    train_target_size_max: int = 0
    eval_target_size_min: int = 0
    eval_target_size_max: int = 0
    max_completion_length: int = flag(32, at_least=1)
    debug_print_limit: int = flag(0, at_least=0, may_change=True)
    """Print this many predictions at each evaluation."""

    eval_exact_set_match_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """Stop once an evaluation reaches this (0: never); likewise the next three."""
    eval_value_precision_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """Given together, precision and recall must both hold."""
    eval_value_recall_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    eval_solve_rate_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    min_steps_before_stop: int = flag(0, may_change=True)
    max_wall_clock_seconds: float = flag(0.0, may_change=True)
    """End the run, with its export, after this much training (0: never)."""
    gpu_id: int | None = flag(None, may_change=True)
    """The GPU of a run with one process."""
    chat_template_kwargs: str | None = None
    """A JSON object for the chat template, such as '{"enable_thinking": false}'."""
    dry_run: bool = False
    """Read the puzzles, say what the run would take, fetch the model, and stop."""

    batch_size: int = 1
    grad_accum: int = 8
    lr: float = 2e-4
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0
    lora_r: int = 16
    lora_dropout: float = 0.05


def reached(cfg: Config, figures: dict[str, float]) -> bool:
    rules = [
        {"exact_set_match_rate": cfg.eval_exact_set_match_stop},
        {"solve_rate": cfg.eval_solve_rate_stop},
        {"value_precision": cfg.eval_value_precision_stop, "value_recall": cfg.eval_value_recall_stop},
    ]
    return any(max(rule.values()) > 0 and all(figures[name] >= bar for name, bar in rule.items()) for rule in rules)


def sized(cells: Sequence[Cell], low: int, high: int) -> list[Cell]:
    """Those with `low` to `high` candidates (0: no bound)."""
    return [cell for cell in cells if low <= len(cell["values"]) <= (high or 9)]


def example_of(cell: Cell, encoder: Encoder) -> Example:
    example = encoder.exchange(cell["prompt"], cell["completion"])
    require(example, f"a puzzle does not fit the context of {encoder.source.name}")
    assert example
    return example


def examples_of(data: PuzzleData, row: int, step: int, encoder: Encoder, cfg: Config) -> list[Example]:
    """A puzzle's cells at this stage and, for a scratchpad, a draw of those at the stages before."""
    examples = []
    for cell in sized(data[row], cfg.train_target_size_min, cfg.train_target_size_max):
        repeats = cfg.multi_value_oversample_factor if len(cell["values"]) > 1 else 1
        examples += [example_of(cell, encoder)] * repeats
    if cfg.scratchpad:
        random = np.random.default_rng([cfg.seed, step, row])
        earlier = [cell for stage in range(1, cfg.stage) for cell in data.at_stage(row, stage)]
        examples += [example_of(cell, encoder) for cell in earlier if random.random() < cfg.rehearsal]
    return examples


def usable(data: PuzzleData, cfg: Config) -> list[int]:
    """The rows with a cell to train on. Of the held-out puzzles, only the cells to evaluate stay."""
    rows = list(range(len(data)))
    if cfg.train_target_size_min or cfg.train_target_size_max:
        rows = [row for row in rows if sized(data[row], cfg.train_target_size_min, cfg.train_target_size_max)]
    require(rows, "no puzzle is left to train on; check --eval-data and --train-target-size-min and -max")
    data.held_out[:] = [sized(cells, cfg.eval_target_size_min, cfg.eval_target_size_max) for cells in data.held_out]
    left = [n for n, cells in enumerate(data.held_out) if cells]
    require(left or not data.held_out, "--eval-target-size-min and -max leave no cell to evaluate")
    if any(getattr(cfg, name) > 0 for name in STOPS):
        require(left and cfg.eval_steps, "a stop threshold needs held-out puzzles and --eval-steps")
    data.held_out = data.held_out.only(left)
    return rows


def under_adapter(source: Source, folder: str) -> Source:
    """That adapter on this model, whichever base the adapter itself names."""
    adapter = replace(source, name=folder, on_base=source.base)
    require(adapter.is_adapter, f"{folder} is not a LoRA adapter: it has no adapter_config.json")
    return adapter


def choose_gpu(index: int | None) -> None:
    """Move a world of one to another GPU. With more ranks, each has its own already."""
    if index is not None and join().size == 1 and join().device.type == "cuda":
        require(0 <= index < torch.cuda.device_count(), f"--gpu-id {index}: this machine has no such GPU")
        torch.cuda.set_device(index)
        os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed picks its device from this


def make_optimizer(parameters: dict[str, Tensor], cfg: Config) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(
    engine: Engine, sampler: Sampler, encoder: Encoder, puzzles: Sequence[Sequence[Cell]], cfg: Config
) -> dict[str, float]:
    if not puzzles:
        return {}
    examples = [example_of(cell, encoder) for puzzle in puzzles for cell in puzzle]
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        metrics.add(loss=-engine(batch).logp)
    found = metrics.pop(per=sum(example.n_targets for example in examples))

    def complete(prompts: list[str]) -> list[str]:
        exchanges = [example_of({"prompt": prompt, "completion": "{}"}, encoder) for prompt in prompts]
        asked = [ids[: is_target.argmax()] for example in exchanges for ids, is_target in example.branches]
        return [sample.text(encoder.tokenizer) for sample in sampler.sample(asked)]

    candidates = Candidates(complete, cfg.stage, cfg.scratchpad, cfg.total_empties_hint)
    return found | candidates.score(puzzles, show=cfg.debug_print_limit)


def main(cfg: Config) -> None:
    choose_gpu(cfg.gpu_id)
    source = Source.of(cfg)
    if cfg.init_adapter_dir:
        source = under_adapter(source, cfg.init_adapter_dir)
    encoder = Encoder.of(cfg, source)
    options = cfg.stage, cfg.limit_train_rows, cfg.eval_rows, cfg.total_empties_hint, cfg.scratchpad
    data = PuzzleData(cfg.data, cfg.eval_data, *options, old_rules=encoder.old_rules)
    rows = usable(data, cfg)
    plan = Plan(cfg, join().size, [len(rows)])
    if cfg.dry_run:
        puzzles = [examples_of(data, row, 1, encoder, cfg) for row in rows[:20]]
        lengths = [sum(example.n_tokens for example in examples) for examples in puzzles]
        return Run.preview(cfg, plan, source, lengths, longest=max(e.n_tokens for cells in puzzles for e in cells))
    run = Run("sft_lora_sudoku", cfg, plan, {"model": source.fingerprint(), **data.fingerprints})
    if run.finished:
        return
    engine = Engine(Model.load(encoder.source, cfg), cfg, partial(make_optimizer, cfg=cfg))
    sampler = Sampler(engine, cfg, max_new_tokens=cfg.max_completion_length)
    held_out_metrics = partial(data.held_out.by_source, partial(evaluate, engine, sampler, encoder, cfg=cfg))
    metrics = Metrics()
    if not run.resume(engine):
        run.log_eval("initial_eval", held_out_metrics())

    with run.saving_on_outage(engine):
        for step in run.remaining_steps():
            examples = [example for n in plan.rows(step) for example in examples_of(data, rows[n], step, encoder, cfg)]
            n_targets = sum(example.n_targets for example in examples)
            for batch in engine.accumulate(examples):
                out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
                balance = out.balance / len(examples)  # 0, unless the model is a mixture of experts
                loss = -out.logp / n_targets + cfg.balance_coef * balance
                engine.backward(loss)
                metrics.add(loss=loss)
                metrics.add_routing(balance, out.load)
            grad_norm = engine.step(plan.lr(step))
            run.log(grad_norm=grad_norm, tokens=sum(example.n_tokens for example in examples), **metrics.pop())
            good_enough = False
            if run.eval_due() and data.held_out:
                found = held_out_metrics()
                run.log_eval("eval", found)
                good_enough = step >= cfg.min_steps_before_stop and reached(cfg, found)
            out_of_time = join().any(0 < cfg.max_wall_clock_seconds < run.elapsed)  # the ranks' clocks differ
            stop = good_enough or out_of_time
            if run.save_due() or stop:
                run.save(engine, last=stop)
            if run.interrupted():
                run.exit()
            if stop:
                say(f"stopping at step {step}: {'the threshold is reached' if good_enough else 'the time is up'}")
                break

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


if __name__ == "__main__":
    launch(main, Config, ALIASES)
