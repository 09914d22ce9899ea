"""A LoRA curriculum on Sudoku: learn each empty cell's set of candidates, one stage of look-ahead at a time.

    S1(G, c) = the digits absent from c's row, column and box
    Si(G, c) = the v in S1(G, c) such that, with v written in c, S(i-1) is non-empty for every empty cell
    loss     = mean cross-entropy over the tokens of {"values":[...]} and the end token, for every empty cell

A puzzle is one example: its cells meet in one update and share the board's tokens. --data holds puzzles, as lines
of 16 or 81 characters, CSV or the published JSONL. launch/sudoku_curriculum.sh chains the stages.

    torchrun recipes/sft_lora_sudoku.py --model Qwen/Qwen2.5-0.5B-Instruct --data puzzles.txt --out runs/stage1
"""

import os
import zlib
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

from common import chat, cli, experts, models, sampling, sources
from common import engine as engines
from common.export import export
from common.flags import Flags
from common.messages import require, say
from common.run import Run
from common.schedule import Plan, hold_out
from common.shapes import Chat
from common.tree import Example
from common.world import World, join
from data_tools import sudoku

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
class Config(Flags):
    stage: int = 1
    init_adapter_dir: str = ""
    """Continue this adapter on --model. Naming the adapter as --model does the same."""
    total_empties_hint: int = 0
    """A rough number of empty cells to state in the prompt."""
    limit_train_rows: int = 0
    """Read only this many puzzles (0: all)."""
    eval_rows: int = 100
    """Evaluate on at most this many puzzles (0: all of --eval-data)."""
    multi_value_oversample_factor: int = 1
    """Count a cell with several candidates this many times."""
    train_target_size_min: int = 0
    """Keep only cells with at least this many candidates (0: no bound); likewise the next three."""
    train_target_size_max: int = 0
    eval_target_size_min: int = 0
    eval_target_size_max: int = 0
    max_completion_length: int = 32
    sample_batch: int = 128
    """Cells decoded together in evaluation."""
    sample_sharded: bool = False
    """Under fsdp or zero3, decode without gathering the weights."""
    debug_print_limit: int = 0
    """Print this many predictions at each evaluation."""

    eval_exact_set_match_stop: float = 0.0
    """Stop once an evaluation reaches this (0: never); likewise the next three."""
    eval_value_precision_stop: float = 0.0
    """Given together, precision and recall must both hold."""
    eval_value_recall_stop: float = 0.0
    eval_solve_rate_stop: float = 0.0
    min_steps_before_stop: int = 0
    max_wall_clock_seconds: float = 0.0
    """End the run, with its export, after this much training (0: never)."""
    gpu_id: int | None = None
    """The GPU of a run with one process."""

    batch_size: int = 1
    grad_accum: int = 8
    lr: float = 2e-4
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0
    lora_r: int = 16
    lora_dropout: float = 0.05

    def __post_init__(self) -> None:
        super().__post_init__()
        cli.at_least(self, 1, "stage", "multi_value_oversample_factor", "max_completion_length", "sample_batch")
        cli.at_least(self, 0, "limit_train_rows", "eval_rows", "total_empties_hint", "debug_print_limit")
        cli.between(self, -1, 1, *STOPS)


def reached(cfg: Config, figures: dict[str, float]) -> bool:
    rules = [
        {"exact_set_match_rate": cfg.eval_exact_set_match_stop},
        {"solve_rate": cfg.eval_solve_rate_stop},
        {"value_precision": cfg.eval_value_precision_stop, "value_recall": cfg.eval_value_recall_stop},
    ]
    return any(max(rule.values()) > 0 and all(figures[name] >= bar for name, bar in rule.items()) for rule in rules)


def cells_of(puzzle: sudoku.Puzzle, cfg: Config, low: int, high: int) -> list[Cell]:
    return [
        c for c in sudoku.cells(puzzle, cfg.stage, cfg.total_empties_hint) if low <= len(c["values"]) <= (high or 9)
    ]


def read_puzzles(cfg: Config) -> tuple[list[sudoku.Puzzle], list[list[Cell]]]:
    """The puzzles to train on, and the cells of each held-out puzzle."""
    held = sudoku.read(cfg.eval_data, cfg.stage, cfg.eval_rows) if cfg.eval_data else []
    train = sudoku.read(cfg.data, cfg.stage, cfg.limit_train_rows)
    if not held:
        held = [train[n] for n in hold_out(np.array([zlib.crc32(bytes(p.grid)) for p in train]), cfg.eval_rows)[1]]
    grids = {puzzle.grid for puzzle in held}
    kept = [puzzle for puzzle in train if puzzle.grid not in grids]
    if cfg.eval_data and len(kept) < len(train):
        say(f"{len(train) - len(kept):,} puzzles of --data are also evaluated on, and are not trained on")
    if cfg.train_target_size_min or cfg.train_target_size_max:
        kept = [p for p in kept if cells_of(p, cfg, cfg.train_target_size_min, cfg.train_target_size_max)]
    require(kept, "no puzzle is left to train on; check --eval-data and --train-target-size-min and -max")
    held_cells = [
        cells for p in held if (cells := cells_of(p, cfg, cfg.eval_target_size_min, cfg.eval_target_size_max))
    ]
    require(held_cells or not held, "--eval-target-size-min and -max leave no cell to evaluate")
    if any(getattr(cfg, name) > 0 for name in STOPS):
        require(held_cells and cfg.eval_steps, "a stop threshold needs held-out puzzles and --eval-steps")
    return kept, held_cells


def under_adapter(source: models.Source, folder: str) -> models.Source:
    """That adapter on this model, whichever base the adapter itself names."""
    adapter = replace(source, name=folder)
    require(adapter.is_adapter, f"{folder} is not a LoRA adapter: it has no adapter_config.json")
    adapter.base = source.base
    return adapter


def on_gpu(world: World, index: int | None) -> World:
    """Move a world of one to another GPU. With more ranks, each has its own already."""
    if index is None or world.size > 1 or world.device.type != "cuda":
        return world
    require(0 <= index < torch.cuda.device_count(), f"--gpu-id {index}: this machine has no such GPU")
    torch.cuda.set_device(index)
    os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed picks its device from this
    return replace(world, device=torch.device("cuda", index))


def main(cfg: Config) -> None:
    world = on_gpu(join(), cfg.gpu_id)
    source = models.Source.of(cfg)
    if cfg.init_adapter_dir:
        source = under_adapter(source, cfg.init_adapter_dir)
    train, held_out = world.on_main(lambda: read_puzzles(cfg))
    encoder = chat.Encoder(source.tokenizer, source.context)
    plan = Plan(cfg, world.size, [len(train)])
    inputs = {"data": sources.fingerprint(cfg.data), "eval_data": sources.fingerprint(cfg.eval_data)}
    free = [*STOPS, "min_steps_before_stop", "max_wall_clock_seconds", "debug_print_limit", "gpu_id"]
    free += ["sample_batch", "sample_sharded", "init_adapter_dir"]
    run = Run("sft_lora_sudoku", cfg, world, plan, {"model": source.fingerprint(), **inputs}, free)
    model = models.trainable(source, cfg, world)
    stop = chat.teach_stopping(model, encoder, world)
    engine = engines.start(model, cfg, world)
    greedy = sampling.Options(stop=stop, max_new_tokens=cfg.max_completion_length, sample_batch=cfg.sample_batch)

    def example_of(cell: Cell) -> Example:
        turns = [{"role": "user", "content": cell["prompt"]}, {"role": "assistant", "content": cell["completion"]}]
        example = encoder.example(Chat(turns, plain=True))
        require(example, f"a puzzle does not fit the context of {source.name}")
        assert example
        return example

    def examples_of(puzzle: sudoku.Puzzle) -> list[Example]:
        cells = cells_of(puzzle, cfg, cfg.train_target_size_min, cfg.train_target_size_max)
        repeats = [cfg.multi_value_oversample_factor if len(cell["values"]) > 1 else 1 for cell in cells]
        return [example for cell, count in zip(cells, repeats) for example in [example_of(cell)] * count]

    eval_cells = [cell for cells in held_out for cell in cells]
    eval_examples = [example_of(cell) for cell in eval_cells]
    eval_prompts = [b.ids[: b.is_target.argmax()].tolist() for e in eval_examples for b in e.branches]

    def evaluate() -> dict[str, float]:
        if not eval_cells:
            return {}
        nats = -sum(engine(batch).score.double().sum() for batch in engine.evaluate(eval_examples))
        samples = sampling.sample_on_ranks(engine, eval_prompts, greedy, sharded=cfg.sample_sharded)
        texts = [sample.text(source.tokenizer) for sample in samples]
        for cell, text in zip(eval_cells[: cfg.debug_print_limit], texts):
            say(f"cell {cell['cell']}: expected {cell['completion']}, got {text}")
        scores = [sudoku.score(text, cell) for text, cell in zip(texts, eval_cells)]
        exact = np.array([score["exact_set_match_rate"] for score in scores])
        several = exact[[len(cell["values"]) > 1 for cell in eval_cells]]
        by_puzzle = np.split(exact, np.cumsum([len(cells) for cells in held_out])[:-1])
        return {
            "loss": world.sum(nats)[0] / sum(example.n_targets for example in eval_examples),
            **{name: float(np.mean([score[name] for score in scores])) for name in scores[0]},
            **({"multi_value_exact_set_match_rate": float(several.mean())} if len(several) else {}),
            "solve_rate": float(np.mean([marks.all() for marks in by_puzzle])),
        }

    if not run.resume(engine):
        run.log_eval("initial_eval", evaluate())
    for step in run.steps():
        examples = [example for row in plan.rows(step) for example in examples_of(train[row])]
        n_targets = sum(example.n_targets for example in examples)
        routing = experts.Tally(cfg.balance_coef, len(examples))
        total = 0.0
        for batch in engine.accumulate(examples):
            out = engine(batch, summed=True)  # the sum of the targets' log-probabilities
            loss = -out.score / n_targets + routing.loss(out)
            engine.backward(loss)
            total += loss.detach()
        grad_norm = engine.step(plan.lr(step))
        tokens = sum(example.n_tokens for example in examples)
        run.log_train(loss=world.sum(total)[0], grad_norm=grad_norm, tokens=tokens, **routing.figures(world))
        good_enough = False
        if run.eval_due() and (figures := evaluate()):
            run.log_eval("eval", figures)
            good_enough = step >= cfg.min_steps_before_stop and reached(cfg, figures)
        out_of_time = 0 < cfg.max_wall_clock_seconds < run.elapsed
        if good_enough or out_of_time:
            say(f"stopping at step {step}: {'the threshold is reached' if good_enough else 'the time is up'}")
        run.end_step(engine, stop=good_enough or out_of_time)
    run.log_eval("final_eval", evaluate())
    export(engine, source.tokenizer, cfg.out)
    run.finish()


if __name__ == "__main__":
    cli.launch(main, Config, ALIASES)
