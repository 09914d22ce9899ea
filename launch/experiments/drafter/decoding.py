"""Times a drafter on one prompt at a time, beside plain greedy decoding and transformers' prompt lookup.

An answer that loops is easy to draft, so those are counted apart.

python launch/experiments/drafter/decoding.py --model runs/drafter --data test.jsonl
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from benchmarks.harness import Timed, interleave, show
from common import Model, join, launch
from data_tools import PromptData
from onepan.sampling.options import Options
from onepan.sampling.scheduler import jobs_of, work
from recipes import drafter

BASELINE = "generate.py"


@dataclass(kw_only=True)
class Config:
    model: str
    data: list[str]
    limit: int = 40
    """The first so many prompts."""
    rounds: int = 1
    max_new_tokens: int = 256
    draft_tokens: int = 4
    lookup_tokens: int = 10
    """transformers' prompt_lookup_num_tokens."""
    lookup_ngram: int = 3
    """Its max_matching_ngram_size."""
    dtype: Literal["fp32", "bf16"] = "fp32"


class Answer(NamedTuple):
    ids: list[int]
    passes: int


def loops(ids: Sequence[int]) -> bool:
    """Tell whether some run of 12 tokens comes three times."""
    return max(Counter(zip(*(ids[n:] for n in range(12)))).values(), default=0) >= 3


def with_sampler(model: Model, options: Options, prompt: list[int]) -> Answer:
    (sample,) = work(model, jobs_of([prompt]), options)
    return Answer(sample.ids, len(sample.ids))


def with_drafter(writer: drafter.Writer, prompt: list[int]) -> Answer:
    sample, passes = writer.write(prompt, key=[0])
    return Answer(sample.ids, passes)


def with_transformers(lm: PreTrainedModel, options: Options, prompt: list[int], **lookup: int) -> Answer:
    calls: list[None] = []
    ids = torch.tensor([prompt], device=lm.device)
    limits = {"max_new_tokens": options.max_new_tokens, "eos_token_id": options.stop}
    with lm.register_forward_pre_hook(lambda *_: calls.append(None)):
        written = lm.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits, **lookup)
    return Answer(written[0, len(prompt) :].tolist(), len(calls))


def summary(turns: Sequence[Timed], baseline: Sequence[Timed]) -> dict[str, Any]:
    def speed(some: Sequence[Timed]) -> float:
        return sum(len(turn.value.ids) for turn in some) / sum(turn.seconds for turn in some)

    return {
        "answers": len(turns),
        "same tokens": sum(ours.value.ids == theirs.value.ids for ours, theirs in zip(turns, baseline)),
        "tokens a pass": sum(len(turn.value.ids) for turn in turns) / sum(turn.value.passes for turn in turns),
        "tokens/s": speed(turns),
        "ratio": speed(turns) / speed(baseline),
    }


def main(cfg: Config) -> None:
    lengths: dict[str, Any] = {"max_new_tokens": cfg.max_new_tokens, "draft_tokens": cfg.draft_tokens}
    flags = drafter.Config(model=cfg.model, data=cfg.data, generate=True, dtype=cfg.dtype, **lengths)
    engine, network, encoder, options = drafter.load_run(flags)
    lm = AutoModelForCausalLM.from_pretrained(cfg.model, dtype=engine.dtype).to(join().device)
    problems = PromptData.read(cfg.data, encoder, encoder.max_length - 1, None)[: cfg.limit]
    lookup: dict[str, Any] = {
        "prompt_lookup_num_tokens": cfg.lookup_tokens,
        "max_matching_ngram_size": cfg.lookup_ngram,
    }
    with engine.gathered() as model:
        decoders = {
            BASELINE: partial(with_sampler, model, options),
            "transformers": partial(with_transformers, lm, options),
            "prompt lookup": partial(with_transformers, lm, options, **lookup),
            "drafter": partial(with_drafter, drafter.Writer(model, network, options, flags)),
        }
        turns: dict[bool, dict[str, list[Timed]]] = {}
        for problem in problems:
            calls = {name: partial(decode, problem.ids.tolist()) for name, decode in decoders.items()}
            timed = interleave(calls, cfg.rounds)
            of_kind = turns.setdefault(loops(timed[BASELINE][0].value.ids), {name: [] for name in decoders})
            for name in decoders:
                of_kind[name] += timed[name]
    show(
        [
            {"loops": is_loop, "decoder": name, **summary(of_kind[name], of_kind[BASELINE])}
            for is_loop, of_kind in sorted(turns.items())
            for name in decoders
        ]
    )


if __name__ == "__main__":
    launch(main, Config)
