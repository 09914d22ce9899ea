"""A semi-autoregressive export beside an autoregressive twin: wall-clock tokens/s and quality on held-out rows.

python benchmarks/seminat.py --model runs/seminat --twin runs/sft --data eval.jsonl --confidence 0 0.5 0.9
"""

import difflib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from common import Model, Source, cli
from common.console import say
from common.sampling.local import sample
from common.sampling.options import Options
from common.world import join
from data_tools.reading import rows, shapes
from data_tools.shared.table import table
from recipes import seminat_fsdp


@dataclass(kw_only=True)
class Config:
    model: str
    twin: str
    data: list[str]
    confidence: list[float] = field(default_factory=lambda: [0.0])
    batches: list[int] = field(default_factory=lambda: [1, 100])
    """Prompts decoded together."""
    limit: int = 100
    max_new_tokens: int = 96
    rounds: int = 3
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    plot: str | None = None
    """A PNG of speed against quality."""
    show: int = 2
    """Answers to print for each setting."""


def plot(records: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="tokens/s", ylabel="word overlap with the reference answer")
    for record in records:
        point = record["tokens/s"], record["overlap"]
        axes.plot(*point, "C1s" if record["decoder"] == "autoregressive" else "C0o")
        axes.annotate(record["decoder"], point, xytext=(0, 5), textcoords="offset points", fontsize=8, ha="center")
    axes.margins(0.15)
    figure.savefig(path, dpi=100)


def main(cfg: Config) -> None:
    world = join()
    flags = seminat_fsdp.Config(model=cfg.model, prompt=["-"], dtype=cfg.dtype)
    model, encoder, chunker = seminat_fsdp.load_export(flags)
    twin = Model.frozen(Source(cfg.twin), flags).to(world.device)
    held_out = list(itertools.islice(rows.read(cfg.data, shapes.COLUMNS), cfg.limit))
    prompts = [encoder.prompt(shapes.prompt(row)) for row in held_out]
    references = [shapes.conversation(row).messages[-1]["content"] for row in held_out]

    def timed(decode: Callable[[], list[list[int]]]) -> tuple[float, list[str]]:
        start = time.perf_counter()
        answers = decode()
        speed = sum(map(len, answers)) / (time.perf_counter() - start)
        return speed, encoder.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def decoder(batch: int, confidence: float | None) -> Callable[[], list[list[int]]]:
        options = Options(stop=list(chunker.stop), max_new_tokens=cfg.max_new_tokens, sample_batch=batch)
        if confidence is None:
            return lambda: [one.ids for one in sample(twin, prompts, options)]
        return lambda: [[*itertools.chain(*chunks)] for chunks in model.generate(prompts, chunker, options, confidence)]

    records = []
    for batch in cfg.batches:
        settings = [None, *cfg.confidence]
        rounds = [[timed(decoder(batch, setting)) for setting in settings] for _ in range(cfg.rounds)]
        for n, setting in enumerate(settings):
            name, pairs = (
                "autoregressive" if setting is None else f"confidence {setting}",
                list(zip(rounds[0][n][1], references)),
            )
            overlaps = [difflib.SequenceMatcher(None, ours.split(), theirs.split()).ratio() for ours, theirs in pairs]
            records.append(
                {
                    "decoder": name,
                    "batch": batch,
                    "tokens/s": round(statistics.median(results[n][0] for results in rounds)),
                    "ratio": statistics.median(results[n][0] / results[0][0] for results in rounds),
                    "exact match": statistics.fmean(ours == theirs for ours, theirs in pairs),
                    "overlap": statistics.fmean(overlaps),
                }
            )
            for ours, _ in pairs[: cfg.show * (batch == cfg.batches[0])]:
                say(f"{name}: {ours!r}")
    say(table(records))
    if cfg.plot:
        plot([record for record in records if record["batch"] == cfg.batches[0]], cfg.plot)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
