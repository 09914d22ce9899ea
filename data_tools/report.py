"""A table of runs' held-out figures, before and after training.

python data_tools/report.py --runs runs/pretrain runs/sft
"""

from dataclasses import dataclass, field
from pathlib import Path

from common import cli, runlog
from common.messages import require, say
from data_tools.table import table


@dataclass(kw_only=True)
class Config:
    runs: list[str]
    """The --out folders of runs."""
    figures: list[str] = field(default_factory=list)
    """Show only these figures."""


def main(cfg: Config) -> None:
    records = []
    for run in cfg.runs:
        path = Path(run) / runlog.LOG
        require(path.is_file(), f"{run} has no {runlog.LOG}")
        lines = [line for line in runlog.read(path) if line["event"] != "train"]
        for name, after in lines[-1].items() if lines else ():
            if isinstance(after, float) and (name in cfg.figures or not cfg.figures):
                before = lines[0].get(name, "") if lines[0]["step"] == 0 else ""
                records.append(
                    {"run": run, "steps": lines[-1]["step"], "figure": name, "before": before, "after": after}
                )
    require(records, f"these runs logged no held-out {' or '.join(cfg.figures) or 'figure'}")
    say(table(records))


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
