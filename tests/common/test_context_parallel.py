"""--context-parallel gives one rank's losses and gradients."""

import pytest
import torch

from common import Engine, Example, Flags, Model, Source, join
from helpers import cases, tiny
from helpers.cases import ENGINES
from helpers.oracle import hf_logp, random_examples
from helpers.ranks import Job
from helpers.runs import assert_same_gradients, assert_same_log, samples, words
from onepan.errors import UserError

LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, original_max_position_embeddings=64, factor=1.0)
LONG_ROPE |= dict(short_factor=[1.0] * 4, long_factor=[5.0] * 4)
LONG = [Example.of([*range(20, 91), 1, 2], [*range(20, 91), 3, 4])]  # 75 tokens, or 73 without the last ones
MIXTURES = {"mixtral", "qwen3_5_moe_text", "qwen3_next", "kimi_linear", "granitemoehybrid", "nemotron_h", "jamba"}
MIXTURES |= {"lfm2_moe", "gpt_oss", "llama4_text"}


def gradients_and_tokens(folder, examples):
    cfg, fed = Flags(model=folder, data=["unused"], out="unused", context_parallel=2), []
    model = Model.load(Source(folder), cfg)
    model.base.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    model.tokenwise_edits = True
    engine, found = Engine(model, cfg, cases.adamw), []
    fed.clear()
    for batch in engine.accumulate(examples):
        logp = engine(batch).logp
        engine.backward(logp.sum())
        found.append((batch, logp))
    gradients = {name: p.grad.numpy() for name, p in engine.parameters.items() if p.grad is not None}
    return engine.collect(found), gradients, join().gather(fed)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", dict(num_key_value_heads=1)),
        ("llama", dict(hidden_size=36, num_attention_heads=9, num_key_value_heads=3)),
        ("llama", dict(num_attention_heads=1, num_key_value_heads=1)),
        ("llama", dict(max_position_embeddings=64, rope_parameters=LONG_ROPE)),  # which only the last rank exceeds
        *((family, {}) for family in ("gemma2", "gpt2", "mixtral", *cases.ARCHITECTURES)),
    ],
    ids=str,
)
def test_log_probabilities_and_gradients_equal_the_hf_models(ranks, family, changes, tmp_path):
    changes = changes | (dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0) if family == "gpt2" else {})
    folder = tiny.save(tmp_path, family, **changes)
    runs_last_tokens = family in MIXTURES or "rope_parameters" in changes
    for examples in (LONG, random_examples(2)):
        (logp, gradients, fed), _ = ranks.call(gradients_and_tokens, folder, examples)
        lm = tiny.model(family, **changes)
        expected = hf_logp(lm, [b for example in examples for b in example.branches])
        expected.sum().backward()
        torch.testing.assert_close(torch.tensor([x for one in logp for x in one]), expected, rtol=1e-5, atol=5e-5)
        assert_same_gradients({name: torch.tensor(value) for name, value in gradients.items()}, lm, rel=3e-5)
        assert fed[0] == fed[1] and (examples is not LONG or fed[0] == [39 + 1 if runs_last_tokens else 37 + 1])


TOKEN_LEVEL = [recipe for recipe in cases.RECIPES if recipe != "seminat_fsdp"]


@pytest.mark.parametrize(("recipe", "engine"), cases.rotated(TOKEN_LEVEL, ENGINES))
def test_every_recipe_equals_one_process(ranks, flags_of, alone, recipe, engine, tmp_path):
    flags = flags_of(recipe, engine=engine, context_parallel=2, gradient_checkpointing=engine in ("fsdp", "zero2"))
    ranks.run(recipe, **flags, micro_tokens=60 if "sudoku" in recipe else 24, out=tmp_path)
    assert_same_log(tmp_path, alone(recipe))
    if recipe in cases.SAMPLING:
        assert samples(tmp_path) == samples(alone(recipe))


def test_a_run_resumes_with_another_split(ranks, flags_of, alone, saved, tmp_path):
    changes = dict(model=saved("moe"), balance_coef=0.5)
    ranks.run_until(1, "sft", **flags_of("sft", **changes), out=tmp_path)
    ranks.run_until(2, "sft", **flags_of("sft", **changes, engine="fsdp"), context_parallel=2, out=tmp_path)
    ranks.run("sft", **flags_of("sft", **changes, engine="zero2"), out=tmp_path)
    assert_same_log(tmp_path, alone("sft", **changes), ("loss", "grad_norm", "balance_loss"))


@pytest.mark.slow
@pytest.mark.parametrize("split", [2, 4])
def test_four_ranks_with_two_key_heads(flags_of, alone, split, tmp_path):
    flags = flags_of("dpo", engine="fsdp", context_parallel=split, micro_tokens=20, out=tmp_path / "run")
    job = Job.of("dpo", words(**flags), tmp_path / "printed", size=4)
    assert job.finish() == [0] * 4, job.printed[-3000:]
    assert_same_log(tmp_path / "run", alone("dpo"))


def test_what_cannot_be_split_is_refused_by_name(ranks, flags_of, saved, tmp_path):
    with pytest.raises(UserError, match=f"cannot split {saved('alibi')}, which runs with padded rows"):
        ranks.run("sft", **flags_of("sft", model=saved("alibi")), context_parallel=2, out=tmp_path / "a")
    with pytest.raises(UserError, match="3 does not divide the number of ranks, 2"):
        ranks.run("sft", **flags_of("sft"), context_parallel=3, out=tmp_path / "b")
    with pytest.raises(UserError, match="runs on chunks"):
        ranks.run("seminat_fsdp", **flags_of("seminat_fsdp"), context_parallel=2, out=tmp_path / "c")
