"""Every engine gives the result of one process, and resumes exactly."""

import json
import subprocess
import sys
from functools import partialmethod

import numpy as np
import pytest
import torch

from common.checkpoint.export import export
from common.world import join
from helpers import tiny
from helpers.cases import ENGINES, rotated, start
from helpers.runs import ROOT, assert_identical, assert_same_log, column, log, run, weights, words
from onepan.errors import Failure
from onepan.tree.example import Example, branch

OFFLOADS = [dict(engine=name, offload=True) for name in ENGINES[1:]] + [dict(engine="zero3", offload_params=True)]


@pytest.fixture(scope="module")
def flags(packed, saved):
    """Four steps reach a short last update and the second epoch."""
    return dict(model=saved("tied"), data=packed, global_batch=8, max_steps=4, lr=1e-3, warmup_ratio=0.3)


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    """The one-process run with these changes, made once."""
    made = {}

    def get(**changes):
        if (key := str(changes)) not in made:
            made[key] = tmp_path_factory.mktemp("alone")
            run("cpt_packed", **flags | changes, out=made[key])
        return made[key]

    return get


def assert_close_weights(a, b):
    for name, value in weights(a).items():
        assert (value - weights(b)[name]).abs().mean() < 2e-6, name


@pytest.mark.parametrize("layout", [dict(engine=name) for name in ENGINES] + OFFLOADS, ids=str)
def test_two_ranks_equal_one_process(ranks, flags, alone, layout, tmp_path):
    ranks.run("cpt_packed", **flags, **layout, micro_tokens=32, out=tmp_path)  # four micro-batches a rank
    assert_same_log(tmp_path, alone())
    assert_close_weights(tmp_path, alone())


@pytest.mark.parametrize("micro_tokens", [1, 70])
def test_micro_tokens_do_not_change_the_result(flags, alone, micro_tokens, tmp_path):
    run("cpt_packed", **flags, micro_tokens=micro_tokens, out=tmp_path)
    assert_same_log(tmp_path, alone())


@pytest.mark.parametrize(
    ("case", "engine"), rotated(["moe", "alibi", "lora"], ["ddp", "fsdp", "zero2", "zero3"], each=2)
)
def test_other_models_with_gradient_checkpointing_and_an_idle_rank(ranks, flags, alone, saved, engine, case, tmp_path):
    changes = dict(lora_r=4) if case == "lora" else dict(model=saved(case), balance_coef=0.5)
    changes |= dict(global_batch=3, max_steps=3)
    ranks.run(
        "cpt_packed", **flags | changes, engine=engine, micro_tokens=32, gradient_checkpointing=True, out=tmp_path
    )
    assert_same_log(tmp_path, alone(**changes))
    assert_close_weights(tmp_path, alone(**changes))


def test_an_expert_without_tokens(ranks, flags, alone, saved, tmp_path):
    lm = tiny.model("moe", moe_num_experts=64)
    lm.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    changes = dict(model=tmp_path / "model", global_batch=2, max_steps=2, balance_coef=0.5)
    assert min(column(alone(**changes), "expert_load_min")) == 0
    for engine in ("ddp", "fsdp", "zero3"):
        ranks.run("cpt_packed", **flags | changes, engine=engine, out=tmp_path / engine)
        assert_same_log(tmp_path / engine, alone(**changes), ("loss", "grad_norm", "balance_loss"))


@pytest.mark.parametrize("layout", [dict(engine=name) for name in ENGINES] + OFFLOADS[2::2], ids=str)
def test_resume_in_the_second_epoch_is_exact_with_dropout(ranks, flags, saved, layout, tmp_path):
    flags = flags | layout | dict(model=saved("dropout"), max_steps=6, eval_steps=2)
    ranks.run("cpt_packed", **flags, out=tmp_path / "whole")
    ranks.run_until(4, "cpt_packed", **flags, out=tmp_path / "broken")
    assert not (tmp_path / "broken" / "DONE").exists()
    assert "checkpoint-4" in ranks.run("cpt_packed", **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_small_steps_on_a_bf16_checkpoint_move_the_norms_and_survive_a_resume(ranks, flags, engine, tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    flags = flags | dict(model=tmp_path / "model", lr=1e-6, dtype="bf16", engine=engine, max_steps=2)
    flags["export_dtype"] = "fp32"
    ranks.run("cpt_packed", **flags, out=tmp_path / "whole")
    ranks.run_until(1, "cpt_packed", **flags, out=tmp_path / "broken")
    ranks.run("cpt_packed", **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert 1e-7 < (weights(tmp_path / "whole")["model.norm.weight"] - 1).abs().mean() < 3e-6


@pytest.mark.parametrize("engine", ["fsdp", "zero1", "zero2", "zero3"])
def test_bf16_compute_does_not_round_an_fp32_model(ranks, flags, engine, tmp_path):
    ranks.run(
        "cpt_packed", **flags | dict(lr=0, max_steps=1, export_dtype="fp32"), engine=engine, dtype="bf16", out=tmp_path
    )
    assert all(torch.equal(value, weights(flags["model"])[name]) for name, value in weights(tmp_path).items())


@pytest.mark.parametrize(("engine", "case"), rotated(["ddp", "fsdp", "zero2", "zero3"], ["moe", "lora"]))
def test_bf16_stays_near_fp32(ranks, flags, alone, saved, engine, case, tmp_path):
    changes = dict(max_steps=2) | (dict(lora_r=4) if case == "lora" else dict(model=saved(case)))
    ranks.run("cpt_packed", **flags | changes, engine=engine, dtype="bf16", micro_tokens=64, out=tmp_path)
    assert_same_log(tmp_path, alone(**changes), rel=0.08)


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2"])
def test_fp16_loses_no_update(ranks, flags, alone, saved, engine, tmp_path):
    changes = dict(max_steps=4, lr=0.0, model=saved(sharp=50.0))
    try:
        ranks.run("cpt_packed", **flags | changes, engine=engine, dtype="fp16", out=tmp_path)
    except Failure as failure:
        assert "DeepSpeed has no --dtype fp16" in str(failure)
        pytest.skip("DeepSpeed has no fp16 on this CPU")
    assert column(tmp_path, "grad_norm") == pytest.approx(column(alone(**changes), "grad_norm"), rel=0.02)


def test_fp16_scales_a_small_gradient_up_and_gives_way_to_an_overflow(saved, capsys):
    engine = start(saved(), dtype="fp16")

    def update(factor):
        for batch in engine.accumulate([Example.of(range(9))]):
            engine.backward(factor * engine(batch, summed=True).logp)
        return engine.step(0.0)

    first = update(1e-3)
    assert 2**11 < first * engine.loss_scale <= 2**12 and update(1e-3) == pytest.approx(first, rel=0.01)
    scale = engine.loss_scale
    assert not np.isfinite(update(1.0)) and engine.loss_scale == scale / 2 and "overflow" in capsys.readouterr().out


def poisoned_updates(model, name):
    """Rank 1 alone gets a NaN. Returns whether weights moved in a bad and a good update, and the final message."""
    engine = start(model, engine=name)
    examples = [Example([branch(np.arange(n, n + 9))]) for n in range(2)]

    def update(factor):
        before = engine.read("model.norm.weight").clone()
        for batch in engine.accumulate(examples):
            engine.backward(-engine(batch).score.sum() * (factor if engine.world.rank else 1))
        engine.step(1e-2)
        after = engine.read("model.norm.weight")
        assert after.isfinite().all()
        return not torch.equal(before, after)

    moved = [update(float("nan")), update(1), update(float("inf")), update(1)]
    with pytest.raises(Failure, match="NaN or infinite 5 times"):
        for _ in range(5):
            update(float("nan"))
    return moved


@pytest.mark.parametrize("engine", ENGINES)
def test_all_ranks_skip_a_gradient_that_is_not_finite(ranks, saved, engine):
    assert ranks.call(poisoned_updates, saved(), engine) == [[False, True, False, True]] * 2


def adapter_after_other_seeds(model, name):
    engine = start(model, engine=name, lora_r=4, seed=join().rank)
    return [engine.read(name).tolist() for name in engine.trained]


def test_ranks_start_from_one_adapter(ranks, saved):
    first, second = ranks.call(adapter_after_other_seeds, saved(), "ddp")
    assert first == second and np.any(first[0])


def live_logits_and_exports(model, name, folder):
    engine = start(model, engine=name, lora_r=4)
    examples = [Example([branch(np.arange(10, 30))])] * 2
    for batch in engine.accumulate(examples):
        engine.backward(-engine(batch).score.sum())
    engine.step(0.05)
    export(engine, folder / "adapter", torch.float32)
    export(engine, folder / "merged", torch.float32, merge=True)
    return [value for batch in engine.evaluate(examples) for value in engine(batch).score.tolist()][:19]


STOCK_READER = """
import json, sys, torch, peft, transformers
ids, found = torch.arange(10, 30)[None], []
for folder in sys.argv[1:]:
    reader = peft.AutoPeftModelForCausalLM if folder.endswith("adapter") else transformers.AutoModelForCausalLM
    found.append(reader.from_pretrained(folder)(ids).logits[0].log_softmax(-1)[range(19), ids[0, 1:]].tolist())
print(json.dumps(found))
"""


def test_hf_readers_in_a_new_process_get_the_live_models_logits(ranks, saved, tmp_path):
    live = {
        name: ranks.call(live_logits_and_exports, saved("tied"), name, tmp_path / name) for name in ("fsdp", "zero3")
    }
    folders = [tmp_path / name / kind for name in live for kind in ("adapter", "merged")]
    printed = subprocess.check_output([sys.executable, "-c", STOCK_READER, saved("tied"), *folders], text=True)
    untrained, *exported = json.loads(printed.splitlines()[-1])
    for folder, scores in zip(folders, exported):
        assert scores == pytest.approx(max(live[folder.parent.name], key=len), abs=2e-4)
        assert scores != pytest.approx(untrained, abs=0.1)


def test_an_fsdp_export_reads_the_same_in_older_readers(ranks, flags, tmp_path):
    rope = dict(rope_type="default", rope_theta=500000.0)
    model = tiny.save(tmp_path / "model", rope_parameters=rope, use_cache=False)
    ranks.run("cpt_packed", **flags | dict(model=model, max_steps=1), engine="fsdp", out=tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"] and config["use_cache"] is True
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500000
    assert "onepan" not in json.dumps(config)


@pytest.mark.parametrize("blocks", [1, 3, 7])
def test_few_blocks_on_two_ranks(ranks, flags, alone, blocks, tmp_path):
    np.save(tmp_path / "a.npy", np.random.RandomState(0).randint(0, 60, (blocks, 16)))
    shards = [{"path": "a.npy", "blocks": blocks}]
    (tmp_path / "manifest.json").write_text(json.dumps(dict(seq_len=16, train_shards=shards, eval_shards=shards)))
    changes = dict(data=tmp_path, max_steps=0)
    for engine in ("fsdp", "zero3"):
        ranks.run("cpt_packed", **flags | changes, engine=engine, micro_tokens=16, out=tmp_path / engine)
        assert_same_log(tmp_path / engine, alone(**changes))
    assert len(log(alone(**changes))) == 1


@pytest.mark.slow
def test_compile_gives_the_same_result_and_new_shapes_need_no_new_graph(flags, alone, tmp_path):
    run("cpt_packed", **flags, compile=True, out=tmp_path)
    assert_same_log(tmp_path, alone())
    # Without gradients, a CPU multiplies up to 32 tokens in another way, which has a graph of its own.
    run("cpt_packed", **flags, compile=True, micro_tokens=32, out=tmp_path / "few tokens")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    run("cpt_packed", **flags, compile=True, micro_tokens=70, seed=1, out=tmp_path / "other trees")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs > 0


@pytest.mark.slow
def test_compile_with_lora_checkpointing_and_sampling_stays_within_its_limit(flags_of, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend="eager"))
    torch._dynamo.reset()
    flags = flags_of("grpo", model=saved("qwen3"), lora_r=4, gradient_checkpointing=True, micro_tokens=60)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=8):
        run("grpo", **flags, compile=True, out=tmp_path / "compiled")
    run("grpo", **flags, out=tmp_path / "plain")
    assert_same_log(tmp_path / "compiled", tmp_path / "plain", rel=1e-3)


@pytest.mark.slow
def test_a_copied_recipe_runs_with_plain_python_under_a_sharding_engine(flags, alone, tmp_path):
    (tmp_path / "mine.py").write_text((ROOT / "recipes" / "cpt_packed.py").read_text())
    subprocess.run([sys.executable, "mine.py", *words(**flags, engine="zero3", out="out")], cwd=tmp_path, check=True)
    assert_same_log(tmp_path / "out", alone())
