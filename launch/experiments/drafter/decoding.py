"""Times a drafter on one prompt at a time, beside transformers' greedy decoding and its prompt lookup.

Each answer is compared with that of onepan's sampler. One that loops is easy to draft, so those are counted apart.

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
from common import join, launch
from data_tools import PromptData
from onepan.sampling.options import Options
from onepan.sampling.scheduler import jobs_of, work
from recipes import drafter

BASELINE = "transformers"


@dataclass(kw_only=True)
class Config:
    model: str
    data: list[str]
    limit: int = 20
    """The first so many prompts."""
    rounds: int = 1
    max_new_tokens: int = 192
    draft_tokens: int = 4
    lookup_tokens: int = 4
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


def summary(turns: Sequence[Timed], baseline: Sequence[Timed], expected: Sequence[list[int]]) -> dict[str, Any]:
    def speed(some: Sequence[Timed]) -> float:
        return sum(len(turn.value.ids) for turn in some) / sum(turn.seconds for turn in some)

    return {
        "answers": len(turns),
        "same tokens": sum(turn.value.ids == ids for turn, ids in zip(turns, expected)),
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
            BASELINE: partial(with_transformers, lm, options),
            "prompt lookup": partial(with_transformers, lm, options, **lookup),
            "drafter": partial(with_drafter, drafter.Writer(model, network, options, flags)),
        }
        prompts = [problem.ids.tolist() for problem in problems]
        expected = [sample.ids for sample in work(model, jobs_of(prompts), options)]
        with model.prepared():
            timed = [
                interleave({name: partial(decode, prompt) for name, decode in decoders.items()}, cfg.rounds)
                for prompt in prompts
            ]
    records = []
    for is_loop in sorted(set(map(loops, expected))):
        chosen = [n for n, ids in enumerate(expected) if loops(ids) == is_loop]
        turns = {name: [turn for n in chosen for turn in timed[n][name]] for name in decoders}
        answers = [expected[n] for n in chosen for _ in range(cfg.rounds)]
        for name in decoders:
            records.append({"loops": is_loop, "decoder": name, **summary(turns[name], turns[BASELINE], answers)})
    show(records)


if __name__ == "__main__":
    launch(main, Config)
