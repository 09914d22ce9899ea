"""Small updates survive half precision, under every engine and in everything that leaves one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from common import Example, Model, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.cases import ENGINES, rotated, start
from helpers.runs import assert_identical, column, run, run_until, weights
from onepan.weights import lazy, rounding
from recipes import seminat_fsdp

BF16 = torch.bfloat16
EXAMPLES = [Example.of(list(range(10 + 7 * n, 30 + 9 * n))) for n in range(6)]
MATRIX = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A model on bf16's grid."""
    folder = tmp_path_factory.mktemp("published")
    tiny.model().bfloat16().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def surviving_share(found, exact, before):
    """How much of the update is left in the rounded weights: 1 without bias, and near 0 with rounding to nearest."""
    pairs = [
        (found[name].double() - before[name].double(), exact[name].double() - before[name].double()) for name in found
    ]
    return float(
        sum((left * update).sum() for left, update in pairs) / sum(update.square().sum() for _, update in pairs)
    )


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_rounding_gives_a_neighbour_without_bias_and_keeps_what_is_on_the_grid(dtype):
    torch.manual_seed(0)
    grid = torch.cat([torch.randn(10**6), torch.tensor([0.0, -0.0, torch.inf, -torch.inf])]).to(dtype)
    assert rounding.rounded(grid.float(), dtype, "w").view(torch.int16).equal(grid.view(torch.int16))
    low = grid[grid.isfinite() & (grid.abs() > 0.01)]
    high = (low.view(torch.int16) + 1).view(dtype)
    for share in (0.02, 0.3, 0.9):
        found = rounding.rounded(low.float().lerp(high.float(), share), dtype, "w")
        assert ((found == low) | (found == high)).all()
        assert (found == high).double().mean() == pytest.approx(share, abs=0.002)


def test_the_dither_follows_from_the_name_and_the_index():
    values = torch.randn(3 * rounding.CPU_CHUNK, generator=torch.Generator().manual_seed(0))
    whole = rounding.rounded(values, BF16, MATRIX)
    for first in (1, 70_001, rounding.CPU_CHUNK + 5):
        assert rounding.rounded(values[first:], BF16, MATRIX, first).equal(whole[first:])
    wrapped = "lm.base_model.model.model.language_model.layers.1.mlp.up_proj.base_layer.weight"
    assert rounding.rounded(values, BF16, wrapped).equal(whole)
    assert not rounding.rounded(values, BF16, MATRIX.replace("1", "0")).equal(whole)


def used_and_exact(model, engine, dtype="bf16", **flags):
    """After two small updates: the weights in the forward pass, those in the sampler's copy, and the masters."""
    started = start(model, engine=engine, dtype=dtype, micro_tokens=40, **flags)
    for _ in range(2):
        for batch in started.accumulate(EXAMPLES):
            started.backward(-started(batch, summed=True).logp)
        started.step(2e-5)
    used, hooks = {}, []
    for path, module in started.inner.base.named_modules():

        def note(module, *_, path=path):
            for name, weight in module._parameters.items():
                if f"{path}.{name}" in started.trained:
                    used[f"{path}.{name}"] = weight.detach().clone()

        hooks.append(module.register_forward_pre_hook(note))
    for batch in started.evaluate(EXAMPLES):
        started(batch)
    for hook in hooks:
        hook.remove()
    with started.gathered() as copy:
        sampled = {name: weight.detach().clone() for name, weight in copy.base.named_parameters() if name in used}
    return [{name: x.float().numpy().copy() for name, x in found.items()} for found in (used, sampled)] + [
        {name: started.read(name).numpy().copy() for name in started.trained}
    ]


def as_tensors(results):
    return [{name: torch.tensor(x) for name, x in found.items()} for found in results]


LAYOUTS = [dict(engine=engine) for engine in ENGINES]
LAYOUTS += [dict(engine=engine, offload=True) for engine in ("fsdp", "zero2")] + [
    dict(engine="zero3", offload_params=True)
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_forward_pass_and_the_sampler_see_small_updates(ranks, published, layout):
    used, sampled, exact = as_tensors(ranks.call(used_and_exact, published, **layout)[1])
    assert used.keys() == exact.keys()
    for name in exact:
        expected = rounding.rounded(exact[name], BF16, name).float()
        assert used[name].equal(expected) and sampled[name].equal(expected), name
    before = weights(published)
    assert surviving_share(used, exact, before) == pytest.approx(1, abs=0.1)
    assert surviving_share({name: x.bfloat16() for name, x in exact.items()}, exact, before) < 0.3


def test_fp16_sees_them_too(published):
    used, _, exact = as_tensors(used_and_exact(published, "ddp", "fp16"))
    assert used[MATRIX].equal(rounding.rounded(exact[MATRIX], torch.float16, MATRIX).float())


def router_errors(model, engine):
    """Of a router's logits against the product in fp32, after an update; and how far that moved the router."""
    started, name, errors = start(model, engine=engine, dtype="bf16"), "model.layers.1.mlp.gate.weight", []
    before = started.read(name).clone()
    for batch in started.accumulate(EXAMPLES):
        started.backward(-started(batch, summed=True).logp)
    norm, exact = started.step(2e-5), started.read(name).clone()

    def compare(_, inputs, outputs):
        expected = inputs[0].double().flatten(0, -2) @ exact.double().T
        errors.append(float((outputs[0] - expected).norm() / expected.norm()))

    started.inner.base.get_submodule(name.removesuffix(".weight")).register_forward_hook(compare)
    for batch in started.evaluate(EXAMPLES):
        started(batch)
    with started.gathered() as copy:
        assert copy.base.get_parameter(name).equal(exact)
    return max(errors), float((exact - before).abs().mean()), norm


@pytest.mark.parametrize(("engine", "family"), rotated(ENGINES, ["moe", "deepseek_v3"]))
def test_a_router_that_transformers_keeps_in_fp32_is_never_rounded(ranks, saved, family, engine):
    first, second = ranks.call(router_errors, saved(family), engine)
    _, moved, norm = router_errors(saved(family), "ddp")
    assert max(first[0], second[0]) < 1e-5 and first[1] == second[1] == pytest.approx(moved, rel=0.05)
    assert first[2] == pytest.approx(norm, rel=0.03)


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_weights_are_rounded_once_an_update_and_again_if_they_are_changed(published, engine):
    started = start(published, engine=engine, dtype="bf16", micro_tokens=40, gradient_checkpointing=True)

    def logp():
        return sum(float(started(batch).logp.sum()) for batch in started.evaluate(EXAMPLES))

    def casts_in_an_update():
        with torch.profiler.profile(record_shapes=True) as profile:
            for batch in started.accumulate(EXAMPLES):
                started.backward(-started(batch, summed=True).logp)
        wanted = ("aten::bitwise_and_", [48 * 32])
        return sum((event.name, *event.input_shapes[:1]) == wanted for event in profile.events())

    assert len(started._batches(EXAMPLES, padded=False)) > 3 and casts_in_an_update() == 6  # the matrices of two MLPs
    assert casts_in_an_update() == 0
    before = logp()
    started.write(MATRIX, started.read(MATRIX) * 2)
    assert logp() != before
    with torch.no_grad():
        started.parameters[MATRIX].div_(2)
    assert logp() == before


@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero2", "zero3"])
def test_a_resume_in_bf16_equals_an_unbroken_run(ranks, flags_of, published, engine, tmp_path):
    flags = flags_of("sft", model=published, dtype="bf16", engine=engine, lr=2e-5)
    ranks.run("sft", **flags, out=tmp_path / "whole")
    ranks.run_until(1, "sft", **flags, out=tmp_path / "broken")
    ranks.run("sft", **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    run("sft", **flags | dict(engine="ddp"), out=tmp_path / "alone")
    assert column(tmp_path / "whole", "loss") == pytest.approx(column(tmp_path / "alone", "loss"), rel=2e-3)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_export_of_a_bf16_model_is_bf16_and_holds_the_update(flags_of, published, dtype, tmp_path):
    flags = flags_of("sft", model=published, dtype=dtype, lr=2e-5, out=tmp_path / "run")
    run("sft", **flags)
    exact, exported = weights(tmp_path / "run" / "checkpoint-3"), weights(tmp_path / "run")
    assert {x.dtype for x in exact.values()} == {torch.float32} and {x.dtype for x in exported.values()} == {BF16}
    served = AutoModelForCausalLM.from_pretrained(tmp_path / "run", dtype=BF16).state_dict()
    assert surviving_share(served, exact, weights(published)) == pytest.approx(1, abs=0.1)

    moved = shutil.copytree(tmp_path / "run" / "checkpoint-3", tmp_path / "moved")
    run("data_tools.export", moved, out=tmp_path / "again")
    frozen = Model.frozen(Source(str(moved)), ModelFlags(dtype="bf16")).base
    for found in (weights(tmp_path / "again"), {name: lazy.whole(x) for name, x in frozen.named_parameters()}):
        torch.testing.assert_close(found, exported, rtol=0, atol=0)
    run("sft", **flags | dict(model=moved, dtype="fp32", out=tmp_path / "next"))
    assert json.loads((tmp_path / "next" / "config.json").read_text())["dtype"] == "bfloat16"
    run("sft", **flags, export_dtype="fp32")
    torch.testing.assert_close(weights(tmp_path / "run"), exact, rtol=0, atol=0)


def test_an_fp32_model_is_exported_in_bf16_only_after_a_run_in_bf16(alone):
    assert weights(alone("sft"))[MATRIX].dtype == torch.float32
    assert weights(alone("sft", dtype="bf16"))[MATRIX].dtype == BF16


def test_an_export_keeps_a_router_in_fp32(flags_of, saved, tmp_path):
    run("sft", **flags_of("sft", model=saved("moe"), dtype="bf16"), out=tmp_path)
    router = "model.layers.1.mlp.gate.weight"
    assert weights(tmp_path)[router].equal(weights(tmp_path / "checkpoint-3")[router])


@pytest.mark.parametrize("export_dtype", ["auto", "fp32"])
@pytest.mark.parametrize("engine", ["ddp", "fsdp", "zero3"])
def test_merge_in_bf16_starts_from_the_exact_base_as_export_py_does(flags_of, engine, export_dtype, tmp_path):
    flags = flags_of("sft", dtype="bf16", engine=engine, lora_r=2, lora_targets="q_proj", lora_modules_to_save="norm")
    run("sft", **flags, merge=True, export_dtype=export_dtype, out=tmp_path / "run")
    run("data_tools.export", tmp_path / "run", dtype=export_dtype, out=tmp_path / "exported")
    merged = weights(tmp_path / "run" / "merged")
    torch.testing.assert_close(merged, weights(tmp_path / "exported"), rtol=0, atol=0)
    assert merged[MATRIX].equal(weights(flags["model"])[MATRIX]) == (export_dtype == "fp32")


def test_a_merged_adapter_holds_a_small_update(flags_of, published, tmp_path):
    flags = flags_of("sft", model=published, dtype="bf16", lora_r=8, lr=2e-5, merge=True, out=tmp_path / "run")
    run_until(2, "sft", **flags)
    run("sft", **flags)
    run("data_tools.export", tmp_path / "run", dtype="fp32", out=tmp_path / "exact")
    merged, exact = weights(tmp_path / "run" / "merged"), weights(tmp_path / "exact")
    assert surviving_share(merged, exact, weights(published)) == pytest.approx(1, abs=0.15)


def test_seminats_new_parts_keep_a_small_update_when_they_generate_in_bf16(alone, tmp_path):
    folder = shutil.copytree(alone("seminat_fsdp"), tmp_path / "export")
    path = folder / seminat_fsdp.WEIGHTS_FILE
    save_file({name: torch.full_like(x, 1.001) for name, x in load_file(path).items()}, path)
    model, *_ = seminat_fsdp.load_export(seminat_fsdp.Config(model=str(folder), prompt=["Say"], dtype="bf16"))
    found = torch.nn.utils.parameters_to_vector(model.new.parameters())
    assert found.dtype == BF16 and (found.float() - 1).mean().item() == pytest.approx(0.001, rel=0.1)
