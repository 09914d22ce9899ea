"""Recurrent layers, sinks and chunked attention give one process's padded rows' result under every engine."""

import pytest

from helpers import runs, tiny
from helpers.cases import ARCHITECTURES, reworded, rotated
from helpers.runs import assert_same_log, samples


@pytest.fixture(scope="module")
def forking(tmp_path_factory):
    """Pairs on prompts long enough to fork a state, and so uneven that the ranks make unlike numbers of scans."""
    rows = [
        dict(prompt=tiny.TEXT[90 * n : 90 * n + length], chosen=tiny.TEXT[:answer], rejected="No.")
        for n, (length, answer) in enumerate([(90, 20), (5, 130), (120, 6)])
    ]
    return runs.jsonl(tmp_path_factory.mktemp("forking") / "pairs.jsonl", rows)


@pytest.mark.parametrize(("family", "engine"), rotated(ARCHITECTURES, ["fsdp", "zero3", "ddp", "zero2", "zero1"]))
def test_two_ranks_equal_padded_rows(ranks, flags_of, alone, saved, forking, family, engine, tmp_path):
    """The models take turns at the engines, at LoRA and at gradient checkpointing."""
    n = ARCHITECTURES.index(family)
    changes = dict(
        model=saved(family), data=forking, eval_data=reworded(forking), eval_rows=1, global_batch=3, max_steps=2
    )
    changes |= dict(lora_r=2 * (n % 2))
    checkpointing = n % 4 < 2
    flags = flags_of("dpo", **changes, engine=engine, micro_tokens=100, gradient_checkpointing=checkpointing)
    assert "runs with" not in ranks.run("dpo", **flags, out=tmp_path)
    assert_same_log(tmp_path, alone("dpo", **changes, disable="tree"))


@pytest.mark.parametrize(("family", "engine"), [("qwen3_5_text", "fsdp"), ("falcon_h1", "zero3"), ("gpt_oss", "ddp")])
def test_grpo_draws_the_samples_of_the_models_own_cache(ranks, flags_of, alone, saved, family, engine, tmp_path):
    ranks.run("grpo", **flags_of("grpo", model=saved(family), engine=engine), sample_sharded=True, out=tmp_path)
    hf = alone("grpo", model=saved(family), disable=("tree", "decoder"))
    assert samples(tmp_path) == samples(hf)
    assert_same_log(tmp_path, hf, rel=1e-3)  # Adam enlarges the rounding some thirty times a step
