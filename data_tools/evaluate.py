"""Accuracy on questions with checkable answers, for several models in one table, on one rank or many.

A gain can be one of format alone, so each model runs with and without its chat template, and the table shows how
many answers could be parsed and how many were cut off. --tools, --environment and --reward are those of grpo.py.

    python data_tools/evaluate.py --models Qwen/Qwen2.5-Math-7B runs/em/step-* --data math500.jsonl
"""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from common.console import say
from common.flags import flag
from common.launching import launch
from common.paths import new_jsonl
from common.run.log import plain
from data_tools.agent.flags import AgentFlags
from data_tools.rewards import checking
from data_tools.rewards.functions import Rewards
from data_tools.rows.rows import for_evaluation
from data_tools.sets import prompts
from data_tools.shared.flags import SamplingFlags
from data_tools.shared.inference import Responder
from data_tools.shared.table import table
from onepan import files
from onepan.errors import require

ALIASES = {"model": "models"}


@dataclass(kw_only=True)
class Config(AgentFlags, SamplingFlags):
    models: list[str]
    """Hub names, folders or adapters."""
    data: list[str]
    """Rows with a question and its answer."""
    k: int = flag(1, at_least=1)
    """Samples per question, for avg@k and pass@k. Above 1 it needs a --temperature."""
    template: Literal["both", "chat", "none"] = "both"
    """Ask with the chat template, without it, or in both ways."""
    check: Literal["math", "exact"] = "math"
    """math compares values, and exact compares text."""
    out: str | None = None
    """Write every sample and its score to this new JSONL file."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.k == 1 or self.temperature, "--k above 1 needs a --temperature, or the samples are all the same")
        if self.tools or self.environment:
            require(self.template != "none", "tools need the chat template")
            self.template = "chat"


def wilson(share: float, count: int, z: float = 1.96) -> tuple[float, float]:
    """Return the 95% Wilson interval. `count` is questions, not samples, so with k above 1 it errs on the wide side."""
    centre, spread = share + z * z / (2 * count), z * math.sqrt(share * (1 - share) / count + (z / (2 * count)) ** 2)
    return max(0.0, (centre - spread) / (1 + z * z / count)), (centre + spread) / (1 + z * z / count)


def summary(records: Sequence[dict[str, Any]], k: int, too_long: int = 0) -> dict[str, Any]:
    """Summarise records as a table row. `too_long` questions count as wrong, and grading timeouts do not count."""
    right = np.array([record["right"] for record in records] + [False] * k * too_long, float).reshape(-1, k)
    share = float(np.nanmean(right))
    accuracy = {
        "accuracy" if k == 1 else f"avg@{k}": share,
        "95% interval": "{:.3f} to {:.3f}".format(*wilson(share, len(right))),
        **({f"pass@{k}": float((right == 1).any(1).mean())} if k > 1 else {}),
        "parsable": sum(record["parsable"] for record in records) / right.size,
        "timed out": int(np.isnan(right).sum()),
    }
    row: dict[str, Any] = {"questions": len(right), "too long": too_long}
    if "reward" not in records[0] or all(record["answer"] for record in records):
        row |= accuracy
    if "reward" in records[0]:
        row["reward"] = float(np.nanmean([record["reward"] for record in records]))
    return row | {"cut off": float(np.mean([record["cut_off"] for record in records]))}


def main(cfg: Config) -> None:
    out = new_jsonl(cfg.out) if cfg.out else None
    names = sorted(cfg.models, key=lambda name: _order(name, cfg.models))
    responders = [Responder(name, cfg) for name in names]  # a wrong name fails now, not after an hour
    rows, lines = [], []
    for name in names:
        responder = responders.pop(0)  # so that its weights are freed before the next model's load
        has_template = bool(responder.tokenizer.chat_template)
        require(has_template or cfg.template != "chat", f"{name} has no chat template")
        for template in ["chat"] * (has_template and cfg.template != "none") + ["none"] * (cfg.template != "chat"):
            if template == "none" and responder.source.processor:  # the pass with the template has found pictures
                continue
            problems = responder.read(for_evaluation(cfg.data), template == "chat")
            if Rewards.need_answers(cfg.reward) or not responder.has_rewards:
                problems = prompts.with_answers(problems)
            asked = responder.fitting(problems)
            records = responder.graded(asked, cfg.k, checking.is_right if cfg.check == "math" else checking.is_exact)
            rows.append({"model": name, "template": template, **summary(records, cfg.k, len(problems) - len(asked))})
            lines += [json.dumps(plain({"model": name, "template": template, **record})) + "\n" for record in records]
        responder.close()
    if out:
        responder.world.on_main(lambda: files.write_text(out, "".join(lines)))
    say(table(rows))


def _order(name: str, names: Sequence[str]) -> tuple[int, int]:
    """Return a sort key that keeps the given order, but puts step-5 before step-10, unlike a shell's glob."""
    match = re.fullmatch(r"(.*(?:step-|step_|checkpoint-))(\d+)/?", name)
    if not match:
        return names.index(name), 0
    return next(n for n, other in enumerate(names) if other.startswith(match[1])), int(match[2])


if __name__ == "__main__":
    launch(main, Config, ALIASES)
