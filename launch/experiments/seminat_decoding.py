"""A semi-autoregressive export beside an autoregressive baseline: wall-clock tokens/s and quality on held-out rows.

python benchmarks/seminat.py --model runs/seminat --baseline runs/sft --data eval.jsonl --confidence 0 0.5 0.9
"""

import difflib
import itertools
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from common import Model, Source, cli
from common.console import say
from common.world import join
from data_tools import ChunkWriter
from data_tools.chat import shapes
from data_tools.rows import rows
from data_tools.shared.table import table
from launch.experiments import toy_tasks
from onepan.sampling.options import Options
from onepan.sampling.scheduler import sample
from recipes import seminat_fsdp

BASELINE = "autoregressive"


@dataclass(kw_only=True)
class Config:
    model: str
    baseline: str
    data: list[str]
    confidence: list[float] = field(default_factory=lambda: [0.0])
    passes: list[int] = field(default_factory=lambda: [1])
    temperature: float = 0.0
    sentences: bool = False
    """The rows are those of `toy_data.py --task sentences`: check the answers, since many are right."""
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


class Setting(NamedTuple):
    passes: int
    confidence: float


class Result(NamedTuple):
    tokens_per_sec: float
    tokens_per_step: float
    texts: list[str]


def quality(texts: Sequence[str], chats: Sequence[shapes.Chat], cfg: Config) -> dict[str, float]:
    if cfg.sentences:
        is_valid = [toy_tasks.is_valid(chat.messages[0]["content"], text) for chat, text in zip(chats, texts)]
        return {"distinct": len(set(texts)) / len(texts), "valid": statistics.fmean(is_valid)}
    pairs = [(text.split(), chat.messages[-1]["content"].split()) for chat, text in zip(chats, texts)]
    return {
        "exact match": statistics.fmean(ours == theirs for ours, theirs in pairs),
        "word overlap": statistics.fmean(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs),
    }


def plot(records: list[dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    measure = list(records[0])[-1]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="speed, in times the autoregressive model's", ylabel=measure)
    for name, group in itertools.groupby(records, lambda record: record["decoder"]):
        line = list(group)
        axes.plot([record["ratio"] for record in line], [record[measure] for record in line], "o-", label=name)
        for record in line:
            point = record["ratio"], record[measure]
            axes.annotate(record["confidence"], point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.legend(title="each point has its --confidence", title_fontsize=8)
    axes.margins(0.1)
    figure.savefig(path, dpi=100)


def main(cfg: Config) -> None:
    world = join()
    flags = seminat_fsdp.Config(model=cfg.model, prompt=["-"], passes=max(cfg.passes), dtype=cfg.dtype)
    model, encoder, chunker = seminat_fsdp.load_export(flags)
    baseline = Model.frozen(Source(cfg.baseline), flags).to(world.device)
    held_out = list(itertools.islice(rows.read(cfg.data, shapes.COLUMNS), cfg.limit))
    prompts = [encoder.prompt(shapes.prompt(row)) for row in held_out]
    chats = [shapes.conversation(row) for row in held_out]

    def timed(setting: Setting | None, batch: int) -> Result:
        stop = list(chunker.stop)
        options = Options(stop=stop, max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature, sample_batch=batch)
        start = time.perf_counter()
        if setting:
            answers = ChunkWriter(model, chunker, options, setting.confidence, setting.passes).write(prompts)
        else:
            answers = [[(token,) for token in one.ids] for one in sample(baseline, prompts, options)]
        seconds = time.perf_counter() - start
        ids = [list(itertools.chain(*chunks)) for chunks in answers]
        n_tokens = sum(map(len, ids))
        texts = encoder.tokenizer.batch_decode(ids, skip_special_tokens=True)
        return Result(n_tokens / seconds, n_tokens / sum(map(len, answers)), texts)

    settings = [None, *itertools.starmap(Setting, itertools.product(cfg.passes, cfg.confidence))]
    records = []
    for batch in cfg.batches:
        rounds = [{setting: timed(setting, batch) for setting in settings} for _ in range(cfg.rounds)]
        for setting, first in rounds[0].items():
            ratios = [results[setting].tokens_per_sec / results[None].tokens_per_sec for results in rounds]
            record = {
                "decoder": f"--passes {setting.passes}" if setting else BASELINE,
                "confidence": f"{setting.confidence:g}" if setting else "",
                "batch": batch,
                "tokens/s": round(statistics.median(results[setting].tokens_per_sec for results in rounds)),
                "ratio": statistics.median(ratios),
                "tokens a step": first.tokens_per_step,
            }
            records.append(record | quality(first.texts, chats, cfg))
            for text in first.texts[: cfg.show] if batch == cfg.batches[0] else ():
                say(f"{record['decoder']} {record['confidence']}: {text!r}")
    say(table(records))
    if cfg.plot:
        plot([record for record in records if record["batch"] == cfg.batches[0]], cfg.plot)


if __name__ == "__main__":
    cli.tool(lambda: main(cli.parse(Config)))
