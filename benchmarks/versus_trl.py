"""Each recipe beside TRL: the same model, rows, precision and global batch, taking turns update by update.

    python -m benchmarks.versus_trl --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json

Both run at the fastest setting that search.py has found. It fails if the sides' losses and gradient norms differ, or
in GRPO their tokens.
"""

import json
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks import workloads
from benchmarks.race import SETTINGS, Race, RaceFlags, Record, matmul_rate
from common import cli
from common.console import say
from common.flags import flag
from data_tools.shared.table import table
from onepan import files
from onepan.errors import require

OURS, BEST, USUAL, BESIDE = "onepan", "TRL best", "TRL usual", "other checkout"
RESAMPLES = 10_000


@dataclass(kw_only=True)
class Config(RaceFlags):
    updates: int = flag(10, at_least=1)
    """Timed updates, after one that is not timed."""
    settings: str = str(SETTINGS)
    """What search.py has written."""
    usual_updates: int = 0
    """Also time so many of TRL as people usually set it: one padded batch, and its default gradient checkpointing."""
    trl_best: list[str] = field(default_factory=list)
    """Settings of TRL's config to try in place of the search's, as JSON, without gradient checkpointing."""
    micro_tokens: int = 0
    """For onepan, in place of the search's."""
    beside: str | None = None
    """Another checkout of onepan, which takes turns too in the cases of the mean."""
    beside_compiles: bool = True
    """Whether it gets --compile where onepan does. It always gets onepan's --micro-tokens."""
    out: str | None = None
    """A JSON file for every update's figures. Cases that it has already are not run again."""
    plot: str | None = None
    """A PNG of the speeds."""


def measure(race: Race, searched: Record, cfg: Config) -> Record:
    ours = searched["onepan"] + (["--micro-tokens", str(cfg.micro_tokens)] if cfg.micro_tokens else [])
    given = [{"gradient_checkpointing": False, **json.loads(text)} for text in cfg.trl_best]
    candidates = {json.dumps(setting): setting for setting in given or [searched["trl"]]}
    settings: Record = {OURS: ours} | candidates | ({USUAL: {}} if cfg.usual_updates else {})
    rates = []
    with ExitStack() as stack:
        sides = {name: stack.enter_context(race.side(setting)) for name, setting in settings.items()}
        if cfg.beside and race.name in workloads.CORE:
            words = [word for word in ours if cfg.beside_compiles or word != "--compile"]
            sides[BESIDE] = stack.enter_context(race.side(words, Path(cfg.beside)))
        for update in range(cfg.updates + 1):
            rates.append(matmul_rate(cfg.dtype))
            for name in list(sides)[:: -1 if update % 2 else 1]:
                if name != USUAL or update <= cfg.usual_updates:
                    sides[name].update()
    runs = {name: side.records for name, side in sides.items()}
    for name in runs.keys() - {OURS}:
        race.check_same_work(runs[OURS], runs[name])
    best = min(candidates, key=lambda name: seconds(runs[name]).sum())
    runs[BEST] = runs.pop(best)
    return {"runs": runs, "best": best, "ours": ours, "flops": race.flops, "rate": statistics.median(rates)}


def seconds(records: list[Record]) -> np.ndarray:
    return np.array([record["seconds"] for record in records[1:]])


def speed_ups(result: Record, side: str, seed: int = 0) -> np.ndarray:
    """The side's time over onepan's: first of the updates as they ran, and then of bootstrap resamples of them."""
    theirs = seconds(result["runs"][side])
    ours = seconds(result["runs"][OURS])[: len(theirs)]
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
        lines.append(line | {"onepan's setting": " ".join(result.get("ours", ())), "TRL's setting": result["best"]})
    if results.keys() >= workloads.CORE.keys():
        core = [results[name] for name in workloads.CORE]
        mean = {"case": "geometric mean"}
        for side in (BEST, USUAL, BESIDE):
            if all(side in result["runs"] for result in core):
                logs = [np.log(speed_ups(result, side, seed)) for seed, result in enumerate(core)]
                mean[f"times {side}"] = with_interval(np.exp(np.mean(logs, axis=0)))
        lines.append(mean)
    return lines


def costs(name: str, result: Record) -> Record:
    line, runs = {"case": name}, result["runs"]
    for side in (OURS, BEST):
        line[f"peak MB, {side}"] = f"{runs[side][-1]['megabytes']:,.0f}"
    for side in (OURS, BEST):
        line[f"matmul share, {side}"] = f"{sum(result['flops'][1:]) / seconds(runs[side]).sum() / result['rate']:.0%}"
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
    results = json.loads(Path(cfg.out).read_text()) if cfg.out and Path(cfg.out).exists() else {}
    searched = json.loads(Path(cfg.settings).read_text())
    for name in cfg.chosen():
        if name not in searched:
            say(f"{name} is left out: {cfg.settings} has no settings for it, so run benchmarks.search first")
        elif name not in results:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = measure(Race(name, cfg, cfg.updates, Path(folder)), searched[name], cfg)
            if cfg.out:
                files.write_json(Path(cfg.out), results)
    require(results, "give at least one of --text, --gsm8k, --sudoku and --llmbar")
    results = {name: results[name] for name in workloads.CASES if name in results}
    say(table(speed_table(results)) + "\n")
    say(table([costs(name, result) for name, result in results.items()]))
    if cfg.plot:
        plot(results, cfg.plot)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
