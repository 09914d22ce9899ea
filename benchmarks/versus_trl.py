"""Times each recipe beside TRL, or beside another checkout: the same model, rows and precision, update by update.

    python -m benchmarks.versus_trl --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json

Both run at the fastest setting that search.py has found. It fails if the sides' losses and gradient norms differ, or
in GRPO their tokens.
"""

import json
import statistics
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads
from benchmarks.harness import Record, interleave, show
from benchmarks.race import SETTINGS, Race, RaceFlags
from common import flag, launch, require, say

OURS, BEST, BESIDE = "onepan", "TRL best", "other checkout"
RESAMPLES = 10_000


@dataclass(kw_only=True)
class Config(RaceFlags):
    updates: int = flag(10, at_least=1)
    """Timed updates, after one that is not timed."""
    settings: str = str(SETTINGS)
    """What search.py has written."""
    trl: bool = True
    """Whether TRL takes turns."""
    beside: str | None = None
    """Another checkout of onepan, which takes turns too, with the same flags."""
    compile: bool = True
    """Whether onepan and the other checkout get --compile where the search has chosen it."""
    out: str | None = None
    """A JSON file for every update's metrics. Cases that it has already are not run again."""
    plot: str | None = None
    """A PNG of the speeds."""


def measure(race: Race, searched: Record, cfg: Config) -> Record:
    ours = [word for word in searched["onepan"] if cfg.compile or word != "--compile"]
    with ExitStack() as stack:
        sides: dict[str, Callable[[], Any]] = {OURS: stack.enter_context(race.side(ours))}
        if cfg.trl:
            sides[BEST] = stack.enter_context(race.side(searched["trl"]))
        if cfg.beside:
            sides[BESIDE] = stack.enter_context(race.side(ours, Path(cfg.beside).absolute()))
        turns = interleave({"matmul": race.matmul_rate, **sides}, 1 + cfg.updates)
    rate = statistics.median(turn.value for turn in turns.pop("matmul"))
    runs = {side: [turn.value for turn in turns[side]] for side in turns}
    for side in runs.keys() - {OURS}:
        race.check_same_work(runs[OURS], runs[side])
    settings = {"onepan's setting": " ".join(ours)} | ({"TRL's setting": searched["trl"]} if cfg.trl else {})
    return {"runs": runs, "settings": settings, "flops": race.flops, "rate": rate}


def seconds(records: list[Record]) -> np.ndarray:
    return np.array([record["seconds"] for record in records[1:]])


def speed_ups(result: Record, side: str, seed: int = 0) -> np.ndarray:
    """Return the side's time over onepan's: first of the updates as they ran, and then of bootstrap resamples."""
    ours, theirs = seconds(result["runs"][OURS]), seconds(result["runs"][side])
    picks = np.random.default_rng(seed).integers(len(theirs), size=(RESAMPLES, len(theirs)))
    return np.append(theirs.sum() / ours.sum(), theirs[picks].sum(1) / ours[picks].sum(1))


def with_interval(values: np.ndarray) -> str:
    low, high = np.percentile(values[1:], [2.5, 97.5])
    return f"{values[0]:.2f} ({low:.2f}-{high:.2f})"


def speed_table(results: dict[str, Record]) -> list[Record]:
    lines = []
    for name, result in results.items():
        line = {"case": name, "s/update": f"{seconds(result['runs'][OURS]).mean():.1f}"}
        line |= {f"times {side}": with_interval(speed_ups(result, side)) for side in result["runs"] if side != OURS}
        lines.append(line | result["settings"])
    if results.keys() >= workloads.CORE.keys():
        core = [results[name] for name in workloads.CORE]
        mean = {"case": "geometric mean"}
        for side in (BEST, BESIDE):
            if all(side in result["runs"] for result in core):
                logs = [np.log(speed_ups(result, side, seed)) for seed, result in enumerate(core)]
                mean[f"times {side}"] = with_interval(np.exp(np.mean(logs, axis=0)))
        lines.append(mean)
    return lines


def costs(name: str, result: Record) -> Record:
    line, runs = {"case": name}, result["runs"]
    for side, records in runs.items():
        line[f"peak MB, {side}"] = f"{records[-1]['megabytes']:,.0f}"
        line[f"matmul share, {side}"] = f"{sum(result['flops'][1:]) / seconds(records).sum() / result['rate']:.0%}"
    inside = sum(record["inside"] for record in runs[OURS][1:]) / seconds(runs[OURS]).sum()
    return line | {"matmul GFLOP/s": f"{result['rate'] / 1e9:,.0f}", "outside model and optimizer": f"{1 - inside:.1%}"}


def plot(results: dict[str, Record], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 1 + 0.25 * len(results)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="onepan's speed in times TRL's best, with the 95% interval")
    for n, (name, result) in enumerate(results.items()):
        measured, *resampled = speed_ups(result, BEST)
        low, high = np.percentile(resampled, [2.5, 97.5])
        axes.barh(n, measured - 1, 0.7, left=1, color="C0" if name in workloads.CORE else "0.7")
        axes.plot([low, high], [n, n], color="black", linewidth=1)
        axes.annotate(f"{measured:.2f}", (max(high, 1), n), (4, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xticks([1, 2, 5, 10], ["1", "2", "5", "10"])
    axes.set_xticks([], minor=True)
    axes.margins(x=0.08)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main(cfg: Config) -> None:
    require(cfg.trl or not cfg.plot, "--plot shows the speed beside TRL, so it does not go with --no-trl")
    require(not cfg.beside or Path(cfg.beside, "recipes").is_dir(), f"--beside {cfg.beside} is no checkout of onepan")
    results = json.loads(Path(cfg.out).read_text()) if cfg.out and Path(cfg.out).exists() else {}
    searched = json.loads(Path(cfg.settings).read_text())
    for name in cfg.chosen():
        if name not in searched:
            say(f"{name} is left out: {cfg.settings} has no settings for it, so run benchmarks.search first")
        elif name not in results:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = measure(Race(name, cfg, cfg.updates, Path(folder)), searched[name], cfg)
            if cfg.out:
                Path(cfg.out).write_text(json.dumps(results))
    results = {name: results[name] for name in workloads.CASES if name in results}
    show(speed_table(results))
    show([costs(name, result) for name, result in results.items()])
    if cfg.plot:
        plot(results, cfg.plot)


if __name__ == "__main__":
    launch(main, Config)
