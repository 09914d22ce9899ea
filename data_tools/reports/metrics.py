"""Runs' metrics as a table and a plot: a row for each metric of one run, or for each run of a sweep."""

import math
import re
import statistics
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from common.console import say
from common.credentials import hidden
from common.flags import spelled
from common.run import curves, log
from common.run.best import EVENTS, Best, comparable
from common.stored_run import DONE, LOG, flags_of, record_of
from data_tools.shared.table import table
from onepan.errors import require

_NAMES_ONLY = ("out", "wandb_run_name")  # flags that differ between any two runs
_HIGHER_IS_BETTER = re.compile(r"^(reward|margin)$|accuracy|(^|_)(avg|pass)@|exact|precision|recall|solve_rate")
EARLIER = 5  # steps, whose median loss a spike is measured from
SPIKE = 8  # times the median change. For normal noise, that is five standard deviations.


def _has_direction(metric: str) -> bool:
    """Say whether the metric's name, or a min: or max: before it, tells which way is better."""
    best = Best(metric)
    return best.name != metric or best.is_lowest or bool(_HIGHER_IS_BETTER.search(metric.rpartition("/")[2]))


class Logged:
    """A run's flags and log."""

    def __init__(self, folder: Path) -> None:
        self.name = str(folder) + ("" if (folder / DONE).exists() else " (unfinished)")
        self.lines = log.read(folder / LOG)
        record = record_of(folder) or {"settings": {}}
        self.flags = {"recipe": record.get("recipe"), "ranks": record.get("ranks"), **hidden(flags_of(record))}
        self.is_rl = (folder / log.SAMPLES).exists() and any("reward" in line for line in self.lines)
        self.summary = cache(self._summary)
        self.steps = self.lines[-1]["step"] if self.lines else 0

    def _summary(self, metric: str) -> dict[str, Any]:
        """Return a metric's first and last value, held out if it can be, and the best if it has a direction."""
        best = Best(metric)
        found = [line for line in self.lines if best.name in line and not isinstance(line[best.name], list)]
        held_out = [line for line in found if line["event"] in EVENTS]
        values = [math.nan if line[best.name] is None else line[best.name] for line in held_out or found]
        if not values:
            return {}
        row = {"on": "held out" if held_out else "train", "first": values[0], "last": values[-1]}
        for line in comparable(self.lines) if _has_direction(metric) else ():
            best.note(line["step"], line)
        return row if best.step is None else row | {"best": best.value, "at step": best.step}

    def spike(self) -> str | None:
        """Describe the training loss that lies furthest above those before it. A loss of RL has no such meaning."""
        train = [line for line in self.lines if line["event"] == "train" and not self.is_rl]
        losses = [math.inf if line["loss"] is None else line["loss"] for line in train]
        usual = {n: statistics.median(losses[max(0, n - EARLIER) : n]) for n in range(1, len(losses))}
        rises = {n: losses[n] - usual[n] for n in usual if math.isfinite(usual[n])}
        if len(rises) < EARLIER:
            return None
        n = max(rises, key=rises.__getitem__)
        if rises[n] <= SPIKE * statistics.median(map(abs, rises.values())):
            return "the training loss has no clear spike"
        step = train[n]["step"]
        return f"the loss spikes at step {step}, from about {usual[n]:.4f} to {losses[n]:.4f}; see --step {step}"


def _usual_metrics(runs: Sequence[Logged]) -> list[str]:
    """List the held-out metrics. The first ranks the runs: --keep-best, or else the reward, or else the loss."""
    evaluated = [name for run in runs for line in run.lines if line["event"] in EVENTS for name in line]
    kept = [run.flags["keep_best"] for run in runs if run.flags.get("keep_best")][:1]
    kept = [("min:" if best.is_lowest else "max:") + best.name for best in map(Best, kept)]
    has_reward = all(run.is_rl for run in runs if run.steps) and any(run.is_rl for run in runs)
    names = dict.fromkeys(["reward" if has_reward else "loss", *evaluated, *["tied_share"] * has_reward])
    copies = ["loss"] * has_reward + ["ppl"] * (len(runs) > 1)  # which only restate the reward, and the loss
    left_out = ("event", "step", "n", *copies, *(Best(one).name for one in kept))
    return kept + [name for name in names if name not in left_out]


def _differing(runs: Sequence[Logged]) -> list[str]:
    """List the flags of which two runs have different values."""
    names = dict.fromkeys(name for run in runs for name in run.flags if name not in _NAMES_ONLY)
    return [name for name in names if len({repr(run.flags[name]) for run in runs if name in run.flags}) > 1]


def _shown(value: object) -> str:
    """Write a flag's value on one line."""
    parts = value if isinstance(value, list) else [] if value is None else [value]
    return " ".join(word for part in parts for word in str(part).split())


def _rank(run: Logged, metric: str) -> list[float]:
    """Order by the best value and then by the last. A run without one comes after all that have one."""
    summary, sign = run.summary(metric), 1 if Best(metric).is_lowest or not _has_direction(metric) else -1
    values = [summary.get(name, math.nan) for name in ("best", "last")]
    return [math.inf if math.isnan(value) else sign * value for value in values]


def _sweep(runs: Sequence[Logged], metrics: Sequence[str]) -> str:
    main, *others = metrics
    name, flags, records = Best(main).name, _differing(runs), []
    for run in runs:
        summary = run.summary(main)
        record: dict[str, Any] = {"run": run.name}
        for flag in flags:
            record[flag if flag in ("recipe", "ranks") else spelled(flag)] = _shown(run.flags.get(flag))
        record |= {"steps": run.steps, f"best {name}": summary.get("best", ""), "at step": summary.get("at step", "")}
        for metric in (main, *others):
            found = run.summary(metric)
            record |= {f"last {'train ' * (found['on'] == 'train')}{Best(metric).name}": found["last"]} if found else {}
        records.append(record)
    used = {column for record in records for column, cell in record.items() if cell != ""}
    return table([{column: cell for column, cell in record.items() if column in used} for record in records])


def _labels(runs: Sequence[Logged]) -> list[str]:
    """Label each run for the legend: by the flags that differ, if those are short and tell the runs apart."""
    flags = _differing(runs)
    labels = [", ".join(f"{flag} {_shown(run.flags.get(flag))}".replace("_", "-") for flag in flags) for run in runs]
    return labels if len(set(labels)) == len(runs) and max(map(len, labels)) <= 50 else [run.name for run in runs]


def _describe(run: Logged, metrics: Sequence[str]) -> None:
    held_out = run.summary("n")
    say(f"{run.name}, at step {run.steps:,}" + (f", with {held_out['last']} held out" if held_out else ""))
    if records := [{"metric": Best(metric).name, **found} for metric in metrics if (found := run.summary(metric))]:
        say(table(records))


def show(folders: Sequence[Path], wanted: Sequence[str], plot: str, each: bool) -> None:
    runs = list(map(Logged, folders))
    metrics = [metric for metric in wanted or _usual_metrics(runs) if any(run.summary(metric) for run in runs)]
    require(metrics, f"these runs have logged no {' or '.join(wanted) or 'loss'}")
    if lacking := [metric for metric in wanted if metric not in metrics]:
        say(f"no run has logged {' or '.join(lacking)}")
    ranked = sorted(runs, key=lambda run: _rank(run, metrics[0]))
    leader = ranked[0].summary(metrics[0])
    if each or len(runs) == 1:
        for run in runs:
            _describe(run, metrics)
            if not wanted and (spike := run.spike()):
                say(spike)
    else:
        say(f"ranked by the {'training' if leader.get('on') == 'train' else 'held-out'} {Best(metrics[0]).name}:")
        say(_sweep(ranked, metrics))
    if plot:
        path, names = Path(plot), [Best(metric).name for metric in metrics]
        require(not path.exists() or curves.is_ours(path), f"--plot {path} exists, and is not an earlier report")
        path.parent.mkdir(parents=True, exist_ok=True)
        star = (names[0], leader["at step"], leader["best"]) if "best" in leader and not each else None
        curves.plot({label: run.lines for label, run in zip(_labels(ranked), ranked)}, path, names, star)
        say(f"plot: {path}")
