"""A LoRA curriculum on Sudoku: learn each empty cell's set of candidates, one stage of look-ahead at a time.

    S1(G, c) = the digits absent from c's row, column and box
    Si(G, c) = the v in S1(G, c) such that, with v written in c, S(i-1) is non-empty for every empty cell
    loss     = mean cross-entropy over the tokens of {"values":[...]} and the end token, for every empty cell

A puzzle is one example: its cells meet in one update and share the board's tokens. --data holds puzzles, as lines
of 16 or 81 characters, CSV or the published JSONL. launch/sudoku_curriculum.sh chains the stages.
With --scratchpad the prompt also lists every cell's S(i-1): the true sets in training, the model's own in evaluation.

    torchrun recipes/sft_lora_sudoku.py --model Qwen/Qwen2.5-0.5B-Instruct --data puzzles.txt --out runs/stage1

The task is stated only here. For a copy, give data_tools/sudoku.py --recipe mine.py, and GRPO --reward mine.py:reward.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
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
from data_tools import Encoder, Puzzle, PuzzleData, Row, TemplateFlags
from data_tools.puzzles.board import Grid, peers, place, side, solutions

# A grid is a tuple of digits in row-major order, with 0 for an empty cell. A cell goes by its index there.
Sets = dict[int, list[int]]  # each empty cell's candidates, ascending
Moves = frozenset[tuple[int, int]]  # the cells and digits that are written in while looking ahead
Cell = dict[str, Any]  # one question and its answer; see cells_of
Ask = Callable[[list[str]], list[str]]  # a model, as a function from prompts to answers


@dataclass(kw_only=True)
class TaskFlags:
    """The flags that shape a question. `sudoku.py evaluate` and `solve` take them from the model's run."""

    stage: int = flag(1, at_least=1)
    """The curriculum's stage. At 1, a cell's candidates are the digits that none of its peers has."""
    scratchpad: bool = False
    """List every empty cell's set at the stage before in the prompt."""
    total_empties_hint: int = flag(0, at_least=0)
    """A rough number of empty cells to state in the prompt."""


# The rule for the sets.


def first_sets(grid: Grid) -> Sets:
    """Compute S1: the digits that none of a cell's peers has."""
    size = side(grid)
    digits = set(range(1, size + 1))
    empty = [cell for cell, digit in enumerate(grid) if not digit]
    return {cell: sorted(digits - {grid[peer] for peer in peers(size)[cell]}) for cell in empty}


def sets_after(sets: Sets, cell: int, digit: int, size: int) -> Sets:
    """Update S1 for a digit that is written in."""
    after = sets.copy()
    del after[cell]
    for peer in peers(size)[cell]:
        if peer in after and digit in after[peer]:
            after[peer] = after[peer].copy()
            after[peer].remove(digit)
    return after


def check_depth(grid: Grid, stage: int) -> None:
    """Refuse a grid whose sets would take more than about a second."""
    size, empties = side(grid), grid.count(0)
    visits = empties * size * math.comb(empties, min(stage - 1, empties // 2))
    require(visits <= 2_000_000, f"stage {stage} is too deep to compute for {size}x{size} with {empties} empty cells")


def stage_sets(grid: Grid, stage: int) -> Sets:
    """Compute every empty cell's set: the digits after which each other cell still has one at the stage before."""
    check_depth(grid, stage)
    size = side(grid)
    is_viable: dict[Moves, bool] = {}  # the same moves come up in every order

    def is_solvable(moves: Moves) -> bool:
        written = dict(moves)
        return any(solutions(tuple(written.get(cell, digit) for cell, digit in enumerate(grid))))

    def survivors(sets: Sets, moves: Moves, cell: int) -> Iterator[int]:
        for digit in sets[cell]:
            tried = moves | {(cell, digit)}
            if len(tried) < stage and tried not in is_viable:
                rest = sets_after(sets, cell, digit, size)
                is_viable[tried] = all(rest.values()) and (
                    len(tried) == stage - 1
                    or (stage > 3 and is_solvable(tried))  # a solution survives any depth, and is quicker to find
                    or all(any(survivors(rest, tried, other)) for other in rest)
                )
            if len(tried) == stage or is_viable[tried]:
                yield digit

    start = first_sets(grid)
    return {cell: list(survivors(start, frozenset(), cell)) for cell in start}


# The prompt.


def label(cell: int, size: int) -> str:
    """Name a cell. Rows, columns and boxes have letters of their own, so seeing a shared one is matching one token."""
    row, column, box = place(cell, size)
    return f"{'ABCDEFGHI'[row]} {'abcdefghi'[column]} {'RSTUVWXYZ'[box]}"


def entry(cell: int, values: Sequence[int], size: int) -> str:
    """Write a cell's digits. A settled cell looks like a given, so what is learned about givens holds for it too."""
    return label(cell, size) + ("=" if len(values) == 1 else "?") + "".join(map(str, values))


def prompts_of(grid: Grid, stage: int, scratchpad: Sets, task: TaskFlags) -> dict[int, str]:
    """Write each empty cell's prompt. The cell comes last, so a puzzle's prompts share all the rest."""
    size = side(grid)
    givens = ", ".join(entry(cell, [digit], size) for cell, digit in enumerate(grid) if digit)
    hint = f", about {task.total_empties_hint} empty cells" if task.total_empties_hint else ""
    board = f"Sudoku {size}x{size}{hint}. Givens (row column box=digit): {givens}."
    if scratchpad:
        board += f" Before: {', '.join(entry(cell, values, size) for cell, values in scratchpad.items())}."
    empty = [cell for cell, digit in enumerate(grid) if not digit]
    return {cell: f"{board} Stage {stage} candidates for {label(cell, size)}" for cell in empty}


# The answer's format.


def write_answer(values: Sequence[int]) -> str:
    return json.dumps({"values": list(values)}, separators=(",", ":"))


def parse_answer(text: str, size: int) -> list[int] | None:
    """Return the digits, if the whole text is {"values": [distinct digits in range]}."""
    try:
        found = json.loads(text, object_pairs_hook=tuple)  # a dict would hide a repeated key
    except (ValueError, RecursionError):
        return None
    match found:
        case tuple([("values", list(values))]) if all(type(v) is int and 1 <= v <= size for v in values):
            return values if len(set(values)) == len(values) else None
    return None


def cells_of(puzzle: Puzzle, stage: int, task: TaskFlags) -> list[Cell]:
    """Make each empty cell's question and answer, with true sets as the scratchpad. `sudoku.py cells` writes these."""
    size = side(puzzle.grid)
    scratchpad = stage_sets(puzzle.grid, stage - 1) if task.scratchpad and stage > 1 else {}
    prompts = prompts_of(puzzle.grid, stage, scratchpad, task)
    return [
        {
            "prompt": prompts[cell],
            "completion": write_answer(values),
            "cell": [cell // size + 1, cell % size + 1],
            "values": values,
            "solution": puzzle.solution[cell],
            "stage": stage,
            "size": size,
        }
        for cell, values in stage_sets(puzzle.grid, stage).items()
    ]


# Scoring an answer, and GRPO's reward.


def without_empty_reasoning(text: str) -> str:
    """Remove the empty block that Qwen3's template puts before every answer."""
    return re.sub(r"^<think>\s*</think>\s*", "", text)


def score_cell(text: str, cell: Cell) -> dict[str, float]:
    """Compute one answer's part in each logged mean, and its reward."""
    text = without_empty_reasoning(text)
    values = parse_answer(text, cell["size"])
    predicted, target = set(values or ()), set(cell["values"])
    good, bad = len(predicted & target), len(predicted - target)
    too_sure = cell["stage"] == 1 and len(predicted) == 1 and len(target) > 1
    earned = good * (good + 1) / 2 - 1.75 * bad - 0.5 * (not predicted) - 1.5 * too_sure
    return {
        "parse_rate": values is not None,
        "strict_canonical_rate": values is not None and text == write_answer(values),
        "exact_set_match_rate": values is not None and predicted == target,
        "includes_ground_truth_rate": cell.get("solution") in predicted,
        "value_precision": good / max(1, len(predicted)),
        "value_recall": good / max(1, len(target)),
        "avg_predicted_set_size": len(predicted),
        "avg_num_i_consistent_values": good,
        "avg_num_non_i_consistent_values": bad,
        "reward": -4 if values is None else earned,
    }


def reward(
    prompts: Sequence[Any],
    completions: Sequence[Any],
    values: Sequence[list[int]],
    stage: Sequence[int] | None = None,
    size: Sequence[int] | None = None,
    log_metric: Callable[[str, float], None] | None = None,
    **columns: Any,
) -> list[float]:
    """Reward GRPO's samples, given the columns of the rows that `sudoku.py cells` writes."""
    scores = []
    for n, completion in enumerate(completions):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        cell = {"values": values[n], "stage": stage[n] if stage else 1, "size": size[n] if size else 9}
        scores.append(score_cell(text, cell))
    if log_metric:
        for name in ("parse_rate", "exact_set_match_rate", "value_precision", "value_recall"):
            log_metric(name, sum(score[name] for score in scores) / len(scores))
    return [float(score["reward"]) for score in scores]


# Asking a model. No prompt here holds a true set.


def answers_to(prompts: list[str], sampler: Sampler, encoder: Encoder) -> list[str]:
    ids = [encoder.prompt(encoder.question(Row("a puzzle", prompt))) for prompt in prompts]
    return [sample.text(encoder.tokenizer) for sample in sampler.sample(ids)]


def own_scratchpads(ask: Ask, grids: Sequence[Grid], stage: int, task: TaskFlags) -> list[Sets]:
    if task.scratchpad and stage > 1:
        return predicted_sets(ask, grids, stage - 1, task)
    return [{} for _ in grids]


def predicted_sets(ask: Ask, grids: Sequence[Grid], stage: int, task: TaskFlags) -> list[Sets]:
    """Ask for the sets of each grid. An answer that does not parse counts as the empty set."""
    scratchpads = own_scratchpads(ask, grids, stage, task)
    asked = [prompts_of(grid, stage, scratchpad, task) for grid, scratchpad in zip(grids, scratchpads)]
    texts = map(without_empty_reasoning, ask([prompt for prompts in asked for prompt in prompts.values()]))
    return [
        {cell: sorted(parse_answer(next(texts), side(grid)) or ()) for cell in prompts}
        for grid, prompts in zip(grids, asked)
    ]


def cells_to_evaluate(puzzle: Puzzle, task: TaskFlags) -> list[Cell]:
    """Add to each cell its `grid`, its `index` there and, after stage 1, its set at the stage `before`."""
    empty = [index for index, digit in enumerate(puzzle.grid) if not digit]
    before = stage_sets(puzzle.grid, task.stage - 1) if task.stage > 1 else {}
    return [
        cell | {"grid": puzzle.grid, "index": index, "before": before.get(index)}
        for index, cell in zip(empty, cells_of(puzzle, task.stage, task))
    ]


def score_model(ask: Ask, puzzles: Sequence[Sequence[Cell]], task: TaskFlags, show: int = 0) -> dict[str, float]:
    """Ask about each puzzle's cells, and average the scores. The first `show` answers are printed."""
    cells = [cell for puzzle in puzzles for cell in puzzle]
    grids = [puzzle[0]["grid"] for puzzle in puzzles]
    scratchpads = dict(zip(grids, own_scratchpads(ask, grids, task.stage, task)))
    asked = {grid: prompts_of(grid, task.stage, scratchpads[grid], task) for grid in grids}
    texts = ask([asked[cell["grid"]][cell["index"]] for cell in cells])
    for cell, text in zip(cells[:show], texts):
        say(f"cell {cell['cell']}: expected {cell['completion']}, got {text}")

    scores = [score_cell(text, cell) for text, cell in zip(texts, cells)]
    found = {name: float(np.mean([score[name] for score in scores])) for name in scores[0]}
    is_exact = np.array([score["exact_set_match_rate"] for score in scores])
    has_several = np.array([len(cell["values"]) > 1 for cell in cells])
    if has_several.any():
        found["multi_value_exact_set_match_rate"] = float(is_exact[has_several].mean())
    by_puzzle = np.split(is_exact, np.cumsum([len(puzzle) for puzzle in puzzles])[:-1])
    found["solve_rate"] = float(np.mean([exact.all() for exact in by_puzzle]))
    if task.stage == 1:
        return found

    is_changed = np.array([cell["values"] != cell["before"] for cell in cells])
    found["stage_before_exact_set_match_rate"] = float(np.mean(~is_changed))
    if is_changed.any():
        found["changed_exact_set_match_rate"] = float(is_exact[is_changed].mean())
    if task.scratchpad:
        is_noted_right = [scratchpads[cell["grid"]][cell["index"]] == cell["before"] for cell in cells]
        found["scratchpad_exact_set_match_rate"] = float(np.mean(is_noted_right))
    return found


# Training.


@dataclass(kw_only=True)
class TrainingFlags(TaskFlags, TemplateFlags, SamplerFlags, Flags):
    """Config, at the end of the file, adds the published script's flags to these."""

    rehearsal: float = flag(0.25, at_least=0, at_most=1)
    """With --scratchpad, also train on this share of each earlier stage's cells, which the model must still answer."""
    limit_train_rows: int = flag(0, at_least=0)
    """Read only this many puzzles (0: all)."""
    eval_rows: int = flag(100, at_least=0)
    """Evaluate on at most this many puzzles (0: all of --eval-data)."""
    multi_value_oversample_factor: int = flag(1, at_least=1)
    """Count a cell with several candidates this many times."""
    train_target_size_min: int = 0
    """Train only on cells with at least this many candidates (0: no bound)."""
    train_target_size_max: int = 0
    """Train only on cells with at most this many candidates (0: no bound)."""
    eval_target_size_min: int = 0
    """As --train-target-size-min, for evaluation."""
    eval_target_size_max: int = 0
    """As --train-target-size-max, for evaluation."""
    max_completion_length: int = flag(32, at_least=1)
    """The most tokens in an answer."""
    debug_print_limit: int = flag(0, at_least=0, may_change=True)
    """Print this many predictions at each evaluation."""

    batch_size: int = 1
    grad_accum: int = 8
    lr: float = 2e-4
    schedule: Literal["cosine", "constant", "linear", "wsd"] = "constant"
    warmup_ratio: float = 0.0
    lora_r: int = 16
    lora_dropout: float = 0.05


def sized(cells: Sequence[Cell], low: int, high: int) -> list[Cell]:
    """Keep the cells with `low` to `high` candidates (0: no bound)."""
    return [cell for cell in cells if low <= len(cell["values"]) <= (high or 9)]


def cells_to_train(puzzle: Puzzle, cfg: TrainingFlags) -> list[Cell]:
    return sized(cells_of(puzzle, cfg.stage, cfg), cfg.train_target_size_min, cfg.train_target_size_max)


def example_of(cell: Cell, encoder: Encoder) -> Example:
    example = encoder.exchange(cell["prompt"], cell["completion"])
    require(example, f"a puzzle does not fit the context of {encoder.source.name}")
    assert example
    return example


def examples_of(data: PuzzleData, row: int, step: int, encoder: Encoder, cfg: TrainingFlags) -> list[Example]:
    """Encode a puzzle's cells at this stage and, for a scratchpad, a draw of those at the stages before."""
    examples = []
    for cell in cells_to_train(data[row], cfg):
        repeats = cfg.multi_value_oversample_factor if len(cell["values"]) > 1 else 1
        examples += [example_of(cell, encoder)] * repeats
    if cfg.scratchpad:
        random = np.random.default_rng([cfg.seed, step, row])
        earlier = [cell for stage in range(1, cfg.stage) for cell in cells_of(data[row], stage, cfg)]
        examples += [example_of(cell, encoder) for cell in earlier if random.random() < cfg.rehearsal]
    return examples


def read_data(cfg: TrainingFlags, encoder: Encoder) -> tuple[PuzzleData, list[int]]:
    """Read the puzzles, and list the rows with a cell to train on. Each held-out puzzle becomes a list of cells."""
    check = partial(check_depth, stage=cfg.stage)
    data = PuzzleData(cfg.data, cfg.eval_data, cfg.limit_train_rows, cfg.eval_rows, check, encoder.old_rules)
    rows = list(range(len(data)))
    if cfg.train_target_size_min or cfg.train_target_size_max:
        rows = [row for row in rows if cells_to_train(data[row], cfg)]
    require(rows, "no puzzle is left to train on; check --eval-data and --train-target-size-min and -max")

    for n, puzzle in enumerate(data.held_out):
        data.held_out[n] = sized(cells_to_evaluate(puzzle, cfg), cfg.eval_target_size_min, cfg.eval_target_size_max)
    left = [n for n, cells in enumerate(data.held_out) if cells]
    require(left or not data.held_out, "--eval-target-size-min and -max leave no cell to evaluate")
    data.held_out = data.held_out.only(left)
    return data, rows


def make_optimizer(parameters: dict[str, Tensor], cfg: TrainingFlags) -> torch.optim.Optimizer:
    return torch.optim.AdamW(decay_groups(parameters, cfg.weight_decay), cfg.lr, cfg.betas, cfg.eps, fused=True)


def evaluate(
    engine: Engine, sampler: Sampler, encoder: Encoder, puzzles: Sequence[Sequence[Cell]], cfg: TrainingFlags
) -> dict[str, float]:
    examples = [example_of(cell, encoder) for puzzle in puzzles for cell in puzzle]
    metrics = Metrics()
    for batch in engine.evaluate(examples):
        metrics.add(loss=-engine(batch).logp)
    found = metrics.pop(per=sum(example.n_targets for example in examples))
    ask = partial(answers_to, sampler=sampler, encoder=encoder)
    return found | score_model(ask, puzzles, cfg, show=cfg.debug_print_limit)


def main(cfg: "Config") -> None:
    choose_gpu(cfg.gpu_id)
    source = Source.of(cfg)
    if cfg.init_adapter_dir:
        source = under_adapter(source, cfg.init_adapter_dir)
    encoder = Encoder.of(cfg, source)
    data, rows = read_data(cfg, encoder)
    if stop_rules(cfg):
        require(data.held_out and cfg.eval_steps, "a stop threshold needs held-out puzzles and --eval-steps")
    plan = Plan(cfg, join().size, [len(rows)])
    if cfg.dry_run:
        puzzles = [examples_of(data, row, 1, encoder, cfg) for row in rows[:20]]
        lengths = [sum(example.n_tokens for example in examples) for examples in puzzles]
        return Run.preview(cfg, plan, source, lengths, longest=max(e.n_tokens for cells in puzzles for e in cells))
    trace = SimpleNamespace(sources=data.sources, where=lambda n: data.places[rows[n]])  # for report.py --step
    run = Run("sft_lora_sudoku", cfg, plan, {"model": source.fingerprint(), **data.fingerprints}, trace)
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
                loss = -out.logp / n_targets + out.router_loss
                engine.backward(loss)
                metrics.add(loss=loss)
            grad_norm = engine.step(plan.lr(step))
            run.log(grad_norm=grad_norm, **metrics.pop())
            good_enough = False
            if run.eval_due() and data.held_out:
                found = held_out_metrics()
                run.log_eval("eval", found)
                good_enough = step >= cfg.min_steps_before_stop and reached(cfg, found)
            out_of_time = join().any(0 < cfg.max_wall_clock_seconds < run.elapsed)  # the ranks' clocks differ
            stop = good_enough or out_of_time
            if run.save_due() or stop:
                run.save(engine, last=stop)  # which ends the loop
            if stop:
                say(f"stopping at step {step}: {'the threshold is reached' if good_enough else 'the time is up'}")

    run.log_eval("final_eval", held_out_metrics())
    run.export(engine)
    run.finish()


# The published script's flags: other ways to choose the adapter and the GPU, and to stop.


@dataclass(kw_only=True)
class Config(TrainingFlags):
    init_adapter_dir: str = flag("", may_change=True)
    """Continue this adapter on --model. Naming the adapter as --model does the same."""
    gpu_id: int | None = flag(None, may_change=True)
    """The GPU of a run with one process."""
    eval_exact_set_match_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """Stop once an evaluation's exact_set_match_rate reaches this (0: never)."""
    eval_value_precision_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """The same for value_precision. Given together, precision and recall must both hold."""
    eval_value_recall_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """The same for value_recall."""
    eval_solve_rate_stop: float = flag(0.0, at_least=-1, at_most=1, may_change=True)
    """The same for solve_rate."""
    min_steps_before_stop: int = flag(0, may_change=True)
    """Ignore those four thresholds before this step."""
    max_wall_clock_seconds: float = flag(0.0, may_change=True)
    """End the run, with its export, after this much training (0: never)."""


def under_adapter(source: Source, folder: str) -> Source:
    """Put that adapter on this model, whichever base the adapter itself names."""
    adapter = replace(source, name=folder, on_base=source.base)
    require(adapter.is_adapter, f"{folder} is not a LoRA adapter: it has no adapter_config.json")
    return adapter


def choose_gpu(index: int | None) -> None:
    """Move a world of one to another GPU. With more ranks, each has its own already."""
    if index is not None and join().size == 1 and join().device.type == "cuda":
        require(0 <= index < torch.cuda.device_count(), f"--gpu-id {index}: this machine has no such GPU")
        torch.cuda.set_device(index)
        os.environ["LOCAL_RANK"] = str(index)  # DeepSpeed picks its device from this


def stop_rules(cfg: Config) -> list[dict[str, float]]:
    """List the sets of thresholds that are given. Each ends the run alone."""
    rules = [
        {"exact_set_match_rate": cfg.eval_exact_set_match_stop},
        {"solve_rate": cfg.eval_solve_rate_stop},
        {"value_precision": cfg.eval_value_precision_stop, "value_recall": cfg.eval_value_recall_stop},
    ]
    return [rule for rule in rules if max(rule.values()) > 0]


def reached(cfg: Config, metrics: dict[str, float]) -> bool:
    return any(all(metrics[name] >= bar for name, bar in rule.items()) for rule in stop_rules(cfg))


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

if __name__ == "__main__":
    launch(main, Config, ALIASES)
