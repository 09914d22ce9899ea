"""Each recipe beside TRL: the same model, rows, precision and global batch, taking turns update by update.

TRL runs as people usually set it (one padded batch, and its default gradient checkpointing) and at the fastest
of --trl-best. A case runs if its file is given. It fails if the sides' losses and gradient norms differ, or in
GRPO their tokens.

    python -m benchmarks.versus_trl --text input.txt --gsm8k train.jsonl --sudoku puzzles.txt --llmbar natural.json
"""

import contextlib
import importlib
import io
import json
import math
import multiprocessing
import os
import statistics
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from benchmarks import shapes, sides, workloads
from common import Source, cli
from common.console import say
from common.errors import Failure, require
from common.flags import Bounded, flag
from common.models.loading import compute_dtype
from common.world import join
from data_tools.shared.table import table

OURS, BEST, USUAL = "onepan", "TRL best", "TRL usual"
Record = dict[str, Any]


@dataclass(kw_only=True)
class Config(Bounded):
    text: str | None = None
    gsm8k: str | None = None
    sudoku: str | None = None
    llmbar: str | None = None
    cases: list[str] = field(default_factory=lambda: list(workloads.CASES))
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    teacher: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    updates: int = flag(3, at_least=1)
    """Timed updates, after one that is not timed."""
    usual_updates: int = 1
    """The same for TRL's usual setting, which takes most of the time (0: leave it out)."""
    trl_best: list[str] = field(default_factory=list)
    """Settings of TRL's config to try, as JSON, without gradient checkpointing; by default each case's own."""
    scale: int = flag(1, at_least=1)
    """Multiplies the batches, which are sized for a CPU."""
    micro_tokens: int = 0
    """For onepan (0: each case's own)."""
    out: str | None = None
    """A JSON file for every update's figures. Cases that it has already are not run again."""
    plot: str | None = None
    """A PNG of the speeds."""


def matmul_rate() -> float:
    """Floating-point operations a second in a large product, at its best."""
    device = join().device
    size = 2048 if device.type == "cpu" else 8192
    x = torch.randn(size, size, device=device, dtype=compute_dtype("auto", device))

    def seconds() -> float:
        start = sides.now()
        x @ x.T
        return sides.now() - start

    return 2 * size**3 / min(seconds() for _ in range(4))


def check_same_work(name: str, ours: list[Record], theirs: list[Record]) -> None:
    figures = ["tokens"] if name.startswith("grpo") else ["loss", "grad_norm"]  # the two samplers draw different tokens
    for mine, other in zip(ours, theirs):
        for figure in figures:
            tolerance = 0 if figure == "tokens" else 0.05 if torch.cuda.is_available() else 2e-3
            if not math.isclose(mine[figure], other[figure], rel_tol=tolerance):
                raise Failure(f"{name}: the work differs: {figure} is {mine[figure]} here and {other[figure]} in TRL")


def measure(name: str, cfg: Config, folder: Path) -> Record:
    case = workloads.CASES[name]
    with contextlib.redirect_stdout(io.StringIO()):
        model = shapes.saved_qwen3_5(cfg.model, folder / "model") if case.hybrid else cfg.model
        words = workloads.flags_of(case, getattr(cfg, case.data), model, cfg.teacher, case.batch * cfg.scale, folder)
        words += ["--max-steps", str(cfg.updates + 1), "--micro-tokens", str(cfg.micro_tokens or case.micro_tokens)]
        flags = cli.parse(importlib.import_module(f"recipes.{case.recipe}").Config, words)
        updates = workloads.updates_of(case, flags)
    candidates = cfg.trl_best or case.trl
    settings = {text: {"gradient_checkpointing": False, **json.loads(text)} for text in candidates}
    settings |= {USUAL: {}} if cfg.usual_updates else {}
    jobs: Record = {OURS: (sides.onepan, case, words)}
    jobs |= {side: (sides.peer, case, flags, updates, options) for side, options in settings.items()}
    links: Record = {}
    processes, rates = [], []
    found: dict[str, list[Record]] = {side: [] for side in jobs}

    def wait_for(side: str) -> None:
        try:
            found[side].append(links[side].recv())
        except EOFError:
            raise Failure(f"{name}: the side {side} has died") from None

    try:
        for side, (function, *args) in jobs.items():
            links[side], far_end = multiprocessing.Pipe()
            processes.append(multiprocessing.get_context("spawn").Process(target=function, args=(far_end, *args)))
            processes[-1].start()
            far_end.close()
            if side == OURS:  # its start-up is timed, so it starts alone
                wait_for(side)
        for side in settings:
            wait_for(side)
        for update in range(cfg.updates + 1):
            rates.append(matmul_rate())
            for side in list(jobs)[:: -1 if update % 2 else 1]:
                if side != USUAL or update <= cfg.usual_updates:
                    links[side].send("go")
                    wait_for(side)
    finally:
        for process in processes:
            process.kill()
    start, runs = found[OURS][0], {side: records[1:] for side, records in found.items()}
    student, teacher = (Source(name).config for name in (model, cfg.teacher))
    flops = [workloads.needed_flops(case, update, student, teacher) for update in updates]
    for record, work in zip(runs[OURS], flops):  # DPO's reference pass ran ahead, for all the updates
        share = start["reference"] * work / sum(flops)
        record |= {"seconds": record["seconds"] + share, "inside": record["inside"] + share}
    for side in settings:
        check_same_work(name, runs[OURS], runs[side])
    totals = {side: sum(record["seconds"] for record in runs[side][1:]) for side in candidates}
    best = min(totals, key=totals.__getitem__)
    runs[BEST] = runs.pop(best)
    start_up = start["seconds"] - start["reference"]
    return {"runs": runs, "best": best, "flops": flops, "rate": statistics.median(rates), "start_up": start_up}


def spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def ratios(result: Record, side: str) -> list[float]:
    """Updates differ in size, so each is compared with the same update."""
    return [b["seconds"] / a["seconds"] for a, b in zip(result["runs"][OURS][1:], result["runs"][side][1:])]


def summary(name: str, result: Record) -> list[Record]:
    lines = []
    for side in sorted(result["runs"], key=[OURS, BEST, USUAL, *result["runs"]].index):
        timed = result["runs"][side][1:]
        shares = [work / record["seconds"] / result["rate"] for record, work in zip(timed, result["flops"][1:])]
        line = {"case": name, "side": side, "s/update": spread([record["seconds"] for record in timed], 1)}
        line |= {"onepan's speed-up": "" if side == OURS else spread(ratios(result, side), 2)}
        lines.append(
            line | {"peak MB": f"{timed[-1]['megabytes']:,.0f}", "matmul share": f"{statistics.median(shares):.0%}"}
        )
    return lines


def overheads(name: str, result: Record) -> Record:
    outside = statistics.median(1 - record["inside"] / record["seconds"] for record in result["runs"][OURS][1:])
    line = {"case": name, "outside model and optimizer": f"{outside:.1%}", "start-up s": f"{result['start_up']:.1f}"}
    return line | {"matmul GFLOP/s": f"{result['rate'] / 1e9:,.0f}", "TRL best": result["best"]}


def plot(results: dict[str, Record], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="onepan's speed, in times TRL's")
    for side, shift, colour in ((BEST, -0.2, "C0"), (USUAL, 0.2, "0.7")):
        found = {n: ratios(result, side) for n, result in enumerate(results.values()) if side in result["runs"]}
        medians = [statistics.median(values) for values in found.values()]
        bars = axes.barh([n + shift for n in found], [m - 1 for m in medians], 0.4, 1, color=colour, label=side)
        axes.bar_label(bars, [f"{median:.2f}" for median in medians], padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xticks([1, 2, 5, 10, 20], ["1", "2", "5", "10", "20"])
    axes.invert_yaxis()
    axes.legend()
    figure.savefig(path, dpi=100)


def main(cfg: Config) -> None:
    require(set(cfg.cases) <= set(workloads.CASES), f"--cases are {', '.join(workloads.CASES)}")
    results = json.loads(Path(cfg.out).read_text()) if cfg.out and Path(cfg.out).exists() else {}
    for name in cfg.cases:
        if name not in results and getattr(cfg, workloads.CASES[name].data):
            with tempfile.TemporaryDirectory() as folder:
                os.environ["ONEPAN_CACHE"] = f"{folder}/cache"  # so that start-up includes the encoding
                results[name] = measure(name, cfg, Path(folder))
            if cfg.out:
                Path(cfg.out).write_text(json.dumps(results))
    require(results, "give at least one of --text, --gsm8k, --sudoku and --llmbar")
    results = {name: results[name] for name in workloads.CASES if name in results}
    say(table([line for name, result in results.items() for line in summary(name, result)]) + "\n")
    say(table([overheads(name, result) for name, result in results.items()]))
    if cfg.plot:
        plot(results, cfg.plot)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
