"""--quantize nf4 against transformers with bitsandbytes and PEFT; and files in FP8 and MXFP4."""

import json
import shutil

import pytest
import torch
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, FineGrainedFP8Config, Mxfp4Config

from common import Batch, Model, Source
from common.flags import ModelFlags
from helpers import cases, tiny
from helpers.cases import rotated
from helpers.oracle import CPU, hf_logp, random_examples
from helpers.runs import assert_identical, assert_same_gradients, assert_same_log, column, run, weights
from onepan.errors import UserError
from onepan.weights import lazy, loading

BATCH = Batch(random_examples(0), range(8), CPU)


def hf_nf4(folder, dtype=torch.float32):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
    lm = AutoModelForCausalLM.from_pretrained(folder, quantization_config=settings, dtype=dtype, device_map="cpu")
    for layer in lm.modules():
        if isinstance(layer, Linear4bit):  # or evaluation would repack it for a kernel without a backward pass
            layer.support_avx512bf16_for_cpu = False
    return lm


@pytest.mark.parametrize(("family", "dora"), [("qwen2", False), ("qwen2", True), ("qwen3_5_text", False)])
def test_gradients_equal_the_hf_librarys_after_an_evaluation(saved, flags_of, family, dora, tmp_path):
    changes = dict(model=saved(family), quantize="nf4", lora_r=2, dora=dora, lr=1e-2)
    run("sft", **flags_of("sft", **changes), out=tmp_path)
    model = Model.load(Source(str(tmp_path)), ModelFlags(quantize="nf4"))
    assert model.tree and not any(isinstance(m, torch.nn.Linear) for n, m in model.named_modules() if "base_layer" in n)
    with torch.no_grad():
        model.eval()(BATCH)
    hf = PeftModel.from_pretrained(hf_nf4(saved(family)), tmp_path, is_trainable=True)
    found, expected = model.train()(BATCH).logp, hf_logp(hf, BATCH.branches)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=5e-5)
    (found.sum() + expected.sum()).backward()
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, hf, rel=3e-5)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_weights_are_quantised_as_they_are_read_in_any_part(dtype, tmp_path):
    tiny.model().to(loading.DTYPES[dtype]).save_pretrained(tmp_path)
    model = Model.frozen(Source(str(tmp_path)), ModelFlags(quantize="nf4", dtype=dtype))
    layer = model.base.model.layers[1].mlp.up_proj
    assert (
        isinstance(layer.packed, lazy.LazyParameter)
        and layer.packed.numel() * layer.packed.itemsize == 32 * 48 * 4.5 / 8
    )
    whole = lazy.whole(layer.packed).flatten()
    for span in (slice(0, 0), slice(4, 5), slice(7, 100), slice(200, None)):
        assert lazy.part(layer.packed, span).view(torch.uint8).equal(whole[span].view(torch.uint8))
    theirs = hf_nf4(tmp_path, loading.DTYPES[dtype]).model.layers[1].mlp.up_proj.weight
    assert whole.view(torch.uint8).view(-1, 36)[:, :32].flatten().equal(theirs.data.flatten())


def loss_with_a_gpus_copy(flags):
    """On a GPU, FSDP's copy of floats gives every NaN the same bits."""
    copy = torch._foreach_copy_

    def as_on_a_gpu(targets, sources, *more):
        copy(targets, sources, *more)
        for target in targets:
            if target.is_floating_point():
                target.masked_fill_(target.isnan(), torch.nan)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "_foreach_copy_", as_on_a_gpu)
        run("sft", **flags)
    return column(flags["out"], "loss", "initial_eval")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_codes_survive_a_gpus_copy_under_fsdp(ranks, flags_of, dtype, tmp_path):
    flags = flags_of("sft", quantize="nf4", lora_r=2, dtype=dtype, max_steps=1, engine="fsdp")
    ranks.run("sft", **flags, out=tmp_path / "plain")
    found = ranks.call(loss_with_a_gpus_copy, flags | dict(out=tmp_path / "copied"))[0]
    assert found == column(tmp_path / "plain", "loss", "initial_eval")


def test_a_torch_that_cannot_shard_bytes_is_refused(saved, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.11.0"))
    with pytest.raises(UserError, match=r"torch before 2\.13 cannot shard"):
        cases.start(saved(), quantize="nf4", lora_r=2, engine="fsdp")


@pytest.mark.parametrize(("recipe", "engine"), rotated(cases.RECIPES, ["ddp", "fsdp"], start=1))
def test_every_recipe_on_two_ranks(ranks, flags_of, alone, recipe, engine, tmp_path):
    changes = dict(quantize="nf4", lora_r=2, max_steps=2)
    ranks.run(recipe, **flags_of(recipe, **changes, engine=engine), gradient_checkpointing=True, out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, **changes))
    assert column(tmp_path, "grad_norm")[0] != column(alone(recipe, lora_r=2, max_steps=2), "grad_norm")[0]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_resume_is_exact_and_the_adapter_merges_into_the_unquantised_base(ranks, flags_of, saved, dtype, tmp_path):
    flags = flags_of("sft", quantize="nf4", lora_r=2, lr=1e-2, engine="fsdp", dtype=dtype, merge=True)
    flags["export_dtype"] = "fp32"
    ranks.run("sft", **flags, out=tmp_path / "whole")
    ranks.run_until(1, "sft", **flags, out=tmp_path / "broken")
    ranks.run("sft", **flags, out=tmp_path / "broken")
    assert_identical(tmp_path / "whole", tmp_path / "broken")
    assert column(tmp_path / "whole", "loss", "final_eval") < column(tmp_path / "whole", "loss", "initial_eval")
    hf = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved()), tmp_path / "whole")
    expected = hf.merge_and_unload().state_dict()
    run("data_tools.export", tmp_path / "whole", dtype="fp32", out=tmp_path / "exported")
    torch.testing.assert_close(weights(tmp_path / "exported"), expected)
    torch.testing.assert_close(weights(tmp_path / "whole" / "merged"), expected)


def test_a_new_dora_adapter_changes_nothing(saved):
    adapted = Model.load(Source(saved()), ModelFlags(quantize="nf4", lora_r=2, dora=True))
    torch.testing.assert_close(
        adapted(BATCH).logp, Model.frozen(Source(saved()), ModelFlags(quantize="nf4"))(BATCH).logp
    )


def test_a_module_that_is_trained_whole_merges(flags_of, tmp_path):
    changes = dict(quantize="nf4", lora_r=2, lora_targets="q_proj", lora_modules_to_save="down_proj", merge=True)
    run("sft", **flags_of("sft", **changes), out=tmp_path)
    key = "model.layers.0.mlp.down_proj.weight"
    assert weights(tmp_path / "merged")[key].equal(weights(tmp_path)[f"base_model.model.{key}"])


def test_a_layer_that_the_model_keeps_in_fp32_is_left_so(ranks, flags_of, saved, tmp_path):
    flags = flags_of("sft", model=saved("hy_v4"), quantize="nf4", lora_r=2, dtype="bf16", engine="fsdp", lr=1e-2)
    ranks.run("sft", **flags, out=tmp_path)
    assert column(tmp_path, "loss", "final_eval") < column(tmp_path, "loss", "initial_eval")


@pytest.mark.parametrize(("recipe", "engine"), [("distill", "zero3"), ("distill", "zero2"), ("grpo", "fsdp")])
def test_a_teacher_or_reference_beside_a_model_that_trains_all_weights(
    ranks, flags_of, alone, recipe, engine, tmp_path
):
    ranks.run(recipe, **flags_of(recipe, quantize="nf4", engine=engine), out=tmp_path)
    assert_same_log(tmp_path, alone(recipe, quantize="nf4"))
    assert column(tmp_path, "loss")[0] != pytest.approx(column(alone(recipe), "loss")[0], rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [(dict(), "needs --lora-r"), (dict(lora_r=2, engine="zero2"), "ddp or fsdp"), (dict(lora_r=2), "no linear layer")],
)
def test_refusals(flags_of, saved, changes, message, tmp_path):
    model = saved("gpt2" if "linear" in message else "llama")
    with pytest.raises(UserError, match=message):
        run("sft", **flags_of("sft", model=model, quantize="nf4", **changes), out=tmp_path)


def rewritten(original, folder, settings, change):
    """A copy of a model, with `change(key, tensor)` in place of each of its layers' matrices."""
    shutil.copytree(original, folder)
    tensors = {}
    for key, tensor in load_file(folder / "model.safetensors").items():
        tensors |= change(key, tensor) if key.endswith(("proj.weight", "proj", "w1.weight")) else {key: tensor}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return str(folder)


def in_fp8(block, suffix="_scale_inv", expected=None):
    def change(key, tensor):
        scales = 0.001 + 0.001 * torch.rand([-(-size // each) for size, each in zip(tensor.shape, block)])
        rows, columns = (torch.arange(size) // each for size, each in zip(tensor.shape, block))
        values = (tensor / scales[rows][:, columns]).clamp(-448, 448).to(torch.float8_e4m3fn)
        if expected is not None:
            expected[key] = values.float() * scales[rows][:, columns]
        return {key: values, key + suffix: scales if scales.numel() > 1 else scales.view(())}

    return change


def in_mxfp4(key, tensor):
    if "experts" not in key:
        return {key: tensor}
    shape = len(tensor), tensor.shape[2], tensor.shape[1] // 32
    codes, scales = torch.randint(0, 256, (*shape, 16)), torch.randint(119, 123, shape)
    return {f"{key}_blocks": codes.to(torch.uint8), f"{key}_scales": scales.to(torch.uint8)}


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_quantized_files_load_as_transformers_dequantises_them_and_export_plain(ranks, saved, flags_of, kind, tmp_path):
    if kind == "fp8":
        settings, request = dict(quant_method="fp8", weight_block_size=[16, 16]), FineGrainedFP8Config(dequantize=True)
        folder = rewritten(saved("mixtral"), tmp_path / "model", settings, in_fp8([16, 16]))
    else:
        settings, request = dict(quant_method="mxfp4"), Mxfp4Config(dequantize=True)
        folder = rewritten(saved("gpt_oss", intermediate_size=32), tmp_path / "model", settings, in_mxfp4)
    hf = AutoModelForCausalLM.from_pretrained(folder, quantization_config=request, dtype=torch.float32)
    ranks.run("sft", **flags_of("sft", model=folder, engine="zero3", lr=0, max_steps=1), out=tmp_path / "run")
    for exported in (tmp_path / "run", tmp_path / "run" / "checkpoint-1"):
        assert "quantization_config" not in (exported / "config.json").read_text()
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(exported).state_dict(), hf.state_dict())


@pytest.mark.parametrize(
    ("block", "suffix", "settings"),
    [
        ([20, 20], "_scale_inv", dict(quant_method="fp8", weight_block_size=[20, 20])),  # the last blocks are short
        ([99, 99], "_scale", dict(quant_method="fp8")),
        ([99, 99], "_scale", dict(quant_method="modelopt", quant_algo="FP8")),
        ([99, 99], "_scale", None),  # a config that does not tell
        ([1, 99], "_scale", dict(quant_method="compressed-tensors", format="float-quantized")),
    ],
)
def test_scales_by_block_tensor_and_row(saved, block, suffix, settings, tmp_path):
    expected = {}
    folder = rewritten(saved(), tmp_path / "model", settings, in_fp8(block, suffix, expected))
    lm = loading.lazy_model(Source(folder))
    assert len(expected) == 14 and all(lazy.whole(lm.get_parameter(key)).equal(x) for key, x in expected.items())


@pytest.mark.parametrize(("method", "message"), [("fp8", "has no scale"), ("gptq", "quantized with gptq")])
def test_files_that_cannot_be_dequantised_are_refused(saved, method, message, tmp_path):
    folder = rewritten(saved(), tmp_path / "model", dict(quant_method=method), in_fp8([16, 16], suffix="_factor"))
    with pytest.raises(UserError, match=message):
        Model.load(Source(folder), ModelFlags())


@pytest.mark.parametrize("suffix", [".weight_scale_inv", ".scale"])
def test_scales_that_are_powers_of_two_in_e8m0(saved, suffix, tmp_path):
    name, codes = "model.layers.0.mlp.up_proj", torch.randn(48, 32).to(torch.float8_e4m3fn)
    scales = 2.0 ** torch.arange(-6, 0).view(3, 2)
    stored = {f"{name}.weight": codes, name + suffix: scales.to(torch.float8_e8m0fnu)}
    settings = dict(quant_method="fp8", weight_block_size=[16, 16])
    folder = rewritten(saved(), tmp_path / "model", settings, lambda key, x: stored if key in stored else {key: x})
    found = lazy.whole(loading.lazy_model(Source(folder)).get_parameter(f"{name}.weight"))
    assert found.equal(codes.float() * torch.kron(scales, torch.ones(16, 16)))
