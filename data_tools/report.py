"""Compare runs in one table and one plot. A run that is still going shows how far it has come.

python data_tools/report.py runs/lr1 runs/lr2
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from common import cli
from common.console import say
from common.launching import tool
from common.run import curves, log
from common.run.best import Best, comparable
from common.stored_run import LOG
from data_tools.shared.table import table
from onepan.errors import require


@dataclass(kw_only=True)
class Config:
    runs: Positional[list[str]]
    """The --out folders of runs."""
    figures: list[str] = field(default_factory=list)
    """Show only these. By default, the loss and every held-out metric."""
    plot: str = "report.png"
    """Where the plot goes ("": no plot)."""


def first_and_last(lines: list[dict[str, Any]], name: str, kept: str = "") -> dict[str, Any]:
    """Return a metric's first, last and best values: held-out ones if the run has them, and otherwise training ones."""
    held_out = [line for line in lines if line["event"] != "train" and name in line]
    found = held_out or [line for line in lines if name in line]
    if not found or isinstance(found[-1][name], list):
        return {}
    first, last = ("NaN" if line[name] is None else line[name] for line in (found[0], found[-1]))
    row = {"figure": name, "on": "held out" if held_out else "train", "first": first, "last": last}
    best = Best(kept if Best(kept).name == name else name)
    for line in comparable(lines):
        best.note(line["step"], line)
    return row if best.step is None else row | {"best": best.value, "at step": best.step}


def kept_metric(run: str) -> str:
    """Return the run's --keep-best, which may say in which direction the metric is better."""
    path = Path(run, "train_config.json")
    return json.loads(path.read_bytes()).get("settings", {}).get("keep_best", "") if path.is_file() else ""


def main(cfg: Config) -> None:
    require(cfg.runs, "name at least one run's folder")
    logs = {}
    for run in cfg.runs:
        require(Path(run, LOG).is_file(), f"{run} is not a run's folder: it has no {LOG}")
        logs[run] = log.read(Path(run, LOG))
    evaluated = [name for lines in logs.values() for line in lines if line["event"] != "train" for name in line]
    names = cfg.figures or [name for name in dict.fromkeys(["loss", *evaluated]) if name not in ("event", "step")]
    records = [
        {"run": run + ("" if Path(run, "DONE").exists() else " (unfinished)"), "steps": lines[-1]["step"], **found}
        for run, lines in logs.items()
        for name in names
        if (found := first_and_last(lines, name, kept_metric(run)))
    ]
    require(records, f"these runs logged no {' or '.join(names)}")
    say(table(records))
    if cfg.plot:
        path = Path(cfg.plot)
        require(not path.exists() or curves.is_ours(path), f"--plot {path} exists, and is not an earlier report")
        path.parent.mkdir(parents=True, exist_ok=True)
        curves.plot(logs, path, names)
        say(f"plot: {path}")


if __name__ == "__main__":
    tool(lambda: main(cli.parse(Config)))
