"""Choose prompts for one-shot entropy minimisation: those whose right-or-wrong scores vary the most.

python data_tools/select_prompts.py --model Qwen/Qwen2.5-Math-7B --data pool.parquet --k 8 --out one.jsonl
"""

import json
from dataclasses import dataclass
from functools import partial

import numpy as np

from common.console import say
from common.flags import flag
from common.launching import launch
from common.paths import new_jsonl
from data_tools.rewards import checking
from data_tools.sets import prompts
from data_tools.shared.flags import SamplingFlags
from data_tools.shared.inference import Responder, saved_beside
from onepan import files
from onepan.errors import require


@dataclass(kw_only=True)
class Config(SamplingFlags):
    model: str
    """A hub name, or the folder of a model or an adapter."""
    data: list[str]
    """The candidates: rows with a prompt and an answer."""
    out: str
    """A new JSONL file for the chosen rows. Any images are copied beside it."""
    k: int = flag(8, at_least=2)
    """Samples per candidate."""
    count: int = flag(1, at_least=1)
    """How many prompts to keep."""
    temperature: float = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.temperature > 0, "--temperature must be above 0, or no scores would vary")


def main(cfg: Config) -> None:
    out, responder = new_jsonl(cfg.out), Responder(cfg.model, cfg)
    problems = responder.fitting(prompts.with_answers(responder.read(cfg.data)))
    records = responder.graded(problems, cfg.k, checking.is_right)
    scores = np.array([record["right"] for record in records], float).reshape(-1, cfg.k)  # NaN where it timed out
    variance = (scores == 1).sum(1) * (scores == 0).sum(1) / cfg.k**2
    chosen = [n for n in np.argsort(-variance, kind="stable")[: cfg.count] if variance[n] > 0]
    require(
        chosen, f"each prompt was always right or always wrong (accuracy {np.nanmean(scores):.3f}); try other prompts"
    )

    def write() -> None:
        rows = prompts.columns_of([problems[n] for n in chosen], partial(saved_beside, out))
        lines = [row | {"accuracy": np.nanmean(scores[n]), "variance": variance[n]} for n, row in zip(chosen, rows)]
        files.write_text(out, "".join(json.dumps(line, default=str) + "\n" for line in lines))

    responder.world.on_main(write)
    for n in chosen:
        say(f"{problems[n].where}: {(scores[n] == 1).sum()} of {cfg.k} right, variance {variance[n]:.3f}")
    say(f"wrote {len(chosen)} of {len(problems):,} prompts to {out}")


if __name__ == "__main__":
    launch(main, Config)
