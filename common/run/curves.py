"""A plot of one or more runs' logs, with a panel for each metric."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

MAKER = "onepan"  # in the PNG's metadata
_COUNTS = ("step", "tokens", "elapsed_sec", "n")
_STYLES = ("-", "--", ":", "-.")  # for each ten runs, which have ten colours

Logs = Mapping[str, Sequence[dict[str, Any]]]  # each run's label, and its lines
Curves = dict[str, list[tuple[int, float]]]  # by their names in the legend


def _panels(logs: Logs, metrics: Collection[str]) -> dict[str, Curves]:
    """Sort the points into panels. One run's training and held-out curves share a panel, and several runs' do not."""
    panels: dict[str, Curves] = {}
    for label, lines in logs.items():
        for line in lines:
            split = "train" if line["event"] == "train" else "held out"
            for name, value in line.items():
                is_wanted = name in metrics if metrics else name.rpartition("/")[2] not in _COUNTS
                if is_wanted and type(value) in (int, float):
                    title, curve = (name, split) if len(logs) == 1 else (f"{name}, {split}", label)
                    panels.setdefault(title, {}).setdefault(curve, []).append((line["step"], value))
    titles = [f"{name}{split}" for name in metrics for split in ("", ", held out", ", train")] or panels
    return {title: panels[title] for title in titles if title in panels}


def plot(logs: Logs, path: Path, metrics: Collection[str] = (), best: tuple[str, int, float] | None = None) -> None:
    """Draw a panel for each metric, and one legend beside them. A star marks the `best` metric, step and value."""
    import matplotlib
    from matplotlib.figure import Figure

    panels, labels = _panels(logs, metrics), list(logs) if len(logs) > 1 else ["train", "held out"]
    columns, (width, height) = (2, (6, 4.5)) if len(logs) > 1 else (3, (4.5, 3))
    columns = max(1, min(columns, len(panels)))
    rows, legend = max(1, math.ceil(len(panels) / columns)), {}
    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
        for place, (title, curves) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(rows, columns, place, title=title, xlabel="step")
            axes.locator_params(axis="x", integer=True, min_n_ticks=1, nbins=6)
            for label, points in curves.items():
                is_held_out = label == "held out" or title.endswith("held out")
                n, marker = labels.index(label), "o" if is_held_out or len(points) == 1 else ""
                style, on_top = f"C{n % 10}{marker}{_STYLES[n // 10 % 4]}", 3 - n / len(labels)
                (legend[label],) = axes.plot(*zip(*points), style, markersize=3, linewidth=1.2, zorder=on_top)
            values = [value for points in curves.values() for _, value in points]
            if len(logs) > 1 and min(values) > 0 and max(values) > 10 * statistics.median(values):  # a run has diverged
                axes.set_yscale("log", base=2)
                axes.set_ylabel("log scale")
                axes.yaxis.set_major_formatter("{x:.3g}")
            if best and title in (best[0], f"{best[0]}, held out"):
                (legend[f"best: step {best[1]}"],) = axes.plot(*best[1:], "k*", markersize=12, zorder=4)
        names = sorted(legend, key=lambda name: labels.index(name) if name in labels else len(labels))
        figure.legend([legend[name] for name in names], names, loc="upper left", bbox_to_anchor=(1, 1))
        figure.savefig(path, dpi=90, format="png", bbox_inches="tight", metadata={"Software": MAKER})


def is_ours(path: Path) -> bool:
    with path.open("rb") as stream:
        return b"Software\0" + MAKER.encode() in stream.read(256)
