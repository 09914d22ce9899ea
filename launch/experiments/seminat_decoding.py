"""Measures a semi-autoregressive export's speed and quality on held-out rows, beside an autoregressive baseline.

python launch/experiments/seminat_decoding.py --model runs/seminat --baseline runs/sft --data eval.jsonl
"""

import difflib
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from benchmarks.harness import Timed, interleave, show
from common import Model, Source, join, launch, say
from data_tools.chat import shapes
from data_tools.rows import rows
from launch.experiments import toy_tasks
from onepan.sampling.options import Options
from onepan.sampling.scheduler import jobs_of, work
from recipes import seminat_fsdp
from recipes.seminat_fsdp import ChunkWriter

BASELINE = "autoregressive"


@dataclass(kw_only=True)
class Config:
    model: str
    baseline: str
    data: list[str]
    confidence: list[float] = field(default_factory=list)
    """By default the recipe's, as for --passes."""
    passes: list[int] = field(default_factory=list)
    temperature: float = 0.0
    sentences: bool = False
    """The rows are those of `toy_data.py --task sentences`: check the answers, since many are right."""
    batches: list[int] = field(default_factory=lambda: [1, 100])
    """Prompts decoded together."""
    limit: int = 100
    max_new_tokens: int = 96
    rounds: int = 3
    dtype: Literal["auto", "fp32", "bf16"] = "auto"
    show: int = 2
    """Answers to print for each setting."""


class Setting(NamedTuple):
    passes: int
    confidence: float


def tokens_per_sec(turns: Sequence[Timed]) -> np.ndarray:
    return np.array([sum(len(chunk) for chunks in answers for chunk in chunks) / seconds for seconds, answers in turns])


def quality(texts: Sequence[str], chats: Sequence[shapes.Chat], cfg: Config) -> dict[str, float]:
    if cfg.sentences:
        is_valid = [toy_tasks.is_valid(chat.messages[0]["content"], text) for chat, text in zip(chats, texts)]
        return {"distinct": len(set(texts)) / len(texts), "valid": statistics.fmean(is_valid)}
    pairs = [(text.split(), chat.messages[-1]["content"].split()) for chat, text in zip(chats, texts)]
    return {
        "exact match": statistics.fmean(ours == theirs for ours, theirs in pairs),
        "word overlap": statistics.fmean(difflib.SequenceMatcher(None, *pair).ratio() for pair in pairs),
    }


def main(cfg: Config) -> None:
    world = join()
    flags = seminat_fsdp.Config(model=cfg.model, prompt=["-"], dtype=cfg.dtype)
    model, encoder, chunker = seminat_fsdp.load_export(flags)
    baseline = Model.frozen(Source(cfg.baseline), flags).to(world.device)
    held_out = list(itertools.islice(rows.read(cfg.data, shapes.COLUMNS), cfg.limit))
    prompts = [encoder.prompt(shapes.prompt(row)) for row in held_out]
    chats = [shapes.conversation(row) for row in held_out]

    def decode(setting: Setting | None, batch: int) -> Sequence[Sequence[Sequence[int]]]:
        stop = list(chunker.stop)
        options = Options(stop=stop, max_new_tokens=cfg.max_new_tokens, temperature=cfg.temperature, sample_batch=batch)
        if setting:
            return ChunkWriter(model, chunker, options, setting.confidence, setting.passes).write(prompts)
        return [[(token,) for token in one.ids] for one in work(baseline, jobs_of(prompts), options)]

    usual = seminat_fsdp.settings_of(model.shape, flags)
    grid = itertools.product(cfg.passes or [usual.passes], cfg.confidence or [usual.confidence])
    settings = [None, *itertools.starmap(Setting, grid)]
    records = []
    for batch in cfg.batches:
        turns = interleave({setting: partial(decode, setting, batch) for setting in settings}, cfg.rounds)
        for setting in settings:
            speeds, answers = tokens_per_sec(turns[setting]), turns[setting][0].value
            ids = [list(itertools.chain(*chunks)) for chunks in answers]
            texts = encoder.tokenizer.batch_decode(ids, skip_special_tokens=True)
            record = {
                "decoder": f"--passes {setting.passes}" if setting else BASELINE,
                "confidence": f"{setting.confidence:g}" if setting else "",
                "batch": batch,
                "tokens/s": round(np.median(speeds)),
                "ratio": np.median(speeds / tokens_per_sec(turns[None])),
                "tokens a step": sum(map(len, ids)) / sum(map(len, answers)),
            }
            records.append(record | quality(texts, chats, cfg))
            for text in texts[: cfg.show] if batch == cfg.batches[0] else ():
                say(f"{record['decoder']} {record['confidence']}: {text!r}")
    show(records)


if __name__ == "__main__":
    launch(main, Config)
