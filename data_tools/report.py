"""Look at runs, finished or still going: compare their metrics, or show an update's rows or samples.

python data_tools/report.py runs/*                 # a table and a plot
python data_tools/report.py runs/sft --step 120    # the rows of that update
python data_tools/report.py runs/grpo --samples    # the best and worst sample of a group
"""

import signal
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from common import cli
from common.console import say
from common.flags import Bounded, flag
from common.launching import tool
from common.stored_run import CONFIG, LOG
from data_tools.reports import metrics, rows
from onepan.errors import require


@dataclass(kw_only=True)
class Config(Bounded):
    runs: Positional[list[str]]
    """The --out folders of runs."""
    figures: list[str] = flag([])
    """Show only these metrics, and sort by the first. min: or max: before a name says which way is better."""
    each: bool = False
    """Do not rank the runs; give each a table of its own, as for the stages of a pipeline."""
    plot: str = "report.png"
    """Where the plot goes ("": no plot)."""
    step: int | None = flag(None, at_least=1)
    """Show the rows of this update, each with its file and line. With --samples, show this step's."""
    samples: bool = False
    """Show a group's best and worst sample, at the first step and at the last."""
    max_chars: int = flag(1000, at_least=0)
    """Leave out the middle of a text that is longer than this (0: never)."""


def main(cfg: Config) -> None:
    require(cfg.runs, "name at least one run's folder")
    runs = [Path(run) for run in cfg.runs if Path(run, LOG).is_file() or Path(run, CONFIG).is_file()]
    require(runs, f"{cfg.runs[0]} is not a run's folder: it has no {LOG}")
    if others := [run for run in cfg.runs if Path(run) not in runs]:
        require(all(Path(run).exists() for run in others), f"no such folder among {', '.join(others)}")
        say(f"not runs, and left out: {', '.join(others)}")
    if cfg.samples or cfg.step:
        require(len(runs) == 1, f"--step and --samples take one run, not {len(runs)}")
    if cfg.samples:
        rows.show_samples(runs[0], cfg.step, cfg.max_chars)
    elif cfg.step:
        rows.show_update(runs[0], cfg.step, cfg.max_chars)
    else:
        metrics.show(runs, cfg.figures, cfg.plot, cfg.each)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    tool(lambda: main(cli.parse(Config)))
