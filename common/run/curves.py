"""A picture of one or more runs' logs, with a panel for each metric."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

MAKER = "onepan"  # in the PNG's metadata
_COUNTS = ("step", "tokens", "elapsed_sec", "n")


def plot(logs: Mapping[str, Sequence[dict[str, Any]]], path: Path, metrics: Collection[str] = ()) -> None:
    """Draw a panel for each metric. `logs` maps each run's label to its lines. Held-out metrics are dots."""
    from matplotlib.figure import Figure

    panels: dict[str, dict[tuple[int, bool], list[tuple[int, float]]]] = {}
    for run, lines in enumerate(logs.values()):
        for line in lines:
            for name, value in line.items():
                wanted = name in metrics if metrics else name.rpartition("/")[2] not in _COUNTS
                if wanted and isinstance(value, int | float):
                    curve = panels.setdefault(name, {}).setdefault((run, line["event"] != "train"), [])
                    curve.append((line["step"], value))
    labels, columns = list(logs), max(1, min(3, len(panels)))
    rows = max(1, math.ceil(len(panels) / columns))
    figure = Figure(figsize=(max(6, 4 * columns), 2.8 * rows))
    figure.subplots_adjust(left=0.09, right=0.98, top=1 - 0.15 / rows, bottom=0.2 / rows, hspace=0.5, wspace=0.25)
    for place, (name, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step")
        axes.set_title(name, parse_math=False)
        names = []
        for (run, held_out), points in curves.items():
            colour = f"C{run if len(logs) > 1 else int(held_out)}"
            axes.plot(*zip(*points), "o--" if held_out else "-", color=colour, linewidth=1, markersize=3)
            names.append(f"{labels[run]} {'held out' if held_out else 'train'}".strip())
        for text in axes.legend(axes.lines, names, fontsize="x-small").get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=80, format="png", metadata={"Software": MAKER})


def is_ours(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"Software\0" + MAKER.encode() in stream.read(256)
