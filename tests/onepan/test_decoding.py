"""A decoding step's fast paths: its replay as a graph, paged flash attention, and prepared weights."""

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.fx.experimental.proxy_tensor import make_fx

from helpers import tiny, varlen
from helpers.oracle import CPU, checked, hf_logp
from onepan.model import fused
from onepan.sampling import cache, pages, passes, scheduler
from onepan.sampling.options import Options, Request
from onepan.tree.example import branch


def conversation(seed):
    """Two turns, the first of which crosses into a new page."""
    prompt, turns = np.random.default_rng(seed % 2).integers(1, 60, 60).tolist(), []
    for turn in range(2):
        found = yield Request(prompt, (seed, turn), 3 + 2 * seed)
        turns.append((prompt, found))
        prompt = prompt + found.ids + [3, 4]
    return turns


def gap_to_hf(model, lm):
    """The mean distance of the sampled tokens' log-probabilities from those that the Hugging Face model gives."""
    found = scheduler.work(model, [conversation(seed) for seed in range(3)], Options(stop=(), temperature=1.0))
    turns = [turn for some in found for turn in some]
    expected = hf_logp(lm, [branch(prompt + one.ids, len(prompt)) for prompt, one in turns])
    return (torch.tensor([logp for _, one in turns for logp in one.logp]) - expected).abs().mean()


@pytest.fixture
def replays(monkeypatch):
    """A trace in place of a CUDA graph. It too repeats the operators on the same tensors, without any Python."""
    calls = []

    def capture(step, memory):
        traced = make_fx(step)()
        return lambda: calls.append(traced) or traced()

    monkeypatch.setattr(scheduler, "has_graphs", lambda device: True)
    monkeypatch.setattr(cache, "without_waiting", lambda step: step())
    monkeypatch.setattr(cache, "capture", capture)
    cache._warn_once.cache_clear()
    return calls


@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text", "qwen3_5_text", "lfm2"])
def test_a_replayed_step_gives_the_hf_probabilities(family, replays, caplog):
    model = checked(tiny.model(family))
    model.prepared = torch.no_grad  # a trace cannot hold oneDNN's tensors
    assert gap_to_hf(model, tiny.model(family)) < 1e-4
    assert "CUDA graphs" not in caplog.text and len(replays) > 2 * len(set(replays)) > 2


def test_a_step_that_depends_on_the_host_is_not_replayed(replays, monkeypatch, caplog):
    def with_host_ids(indices, pools):
        layout = passes.step_on_device(indices, pools)
        with torch.utils._python_dispatch._disable_current_modes():
            layout.ids = layout.ids.numpy().copy()
        return layout

    monkeypatch.setattr(cache, "step_on_device", with_host_ids)
    model = checked(tiny.model())
    model.prepared = torch.no_grad
    assert gap_to_hf(model, tiny.model()) < 1e-4
    assert "without CUDA graphs: its results would differ" in caplog.text and len(replays) == 1


@pytest.mark.parametrize("is_right", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_paged_flash_attention_is_used_only_if_it_is_right(family, is_right, monkeypatch, caplog):
    paged_calls = []

    def kernel(*args, seqused_k=None, block_table=None, enable_gqa=False, **options):
        if block_table is None:
            return varlen.varlen_attn(*args, enable_gqa=enable_gqa, **options)
        paged_calls.append(None)
        lengths = seqused_k if is_right else (seqused_k - 1).clamp(min=1)
        return varlen.paged(*args, seqused_k=lengths, block_table=block_table, enable_gqa=enable_gqa, **options)

    monkeypatch.setattr("onepan.tree.varlen.kernel", lambda: kernel)
    pages._flash_agrees.cache_clear()
    model = checked(tiny.model(family, sharp=1.0)).bfloat16()
    model.try_varlen(CPU, torch.bfloat16)
    assert gap_to_hf(model, tiny.model(family, sharp=1.0)) < 0.05
    assert (len(paged_calls) > 1) == is_right == ("without paged flash" not in caplog.text)
    pages._flash_agrees.cache_clear()


@pytest.mark.parametrize("has_memory", [True, False])
@pytest.mark.parametrize("use_dora", [False, True])
def test_an_adapter_is_merged_for_a_rollout_if_there_is_memory(use_dora, has_memory, monkeypatch):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=use_dora)
    lm = get_peft_model(tiny.model("qwen2"), config).eval()
    model, calls = checked(lm), []
    classes, weights = [type(module) for module in model.modules()], [p.clone() for p in model.parameters()]
    model.base.model.layers[0].mlp.up_proj.lora_A["default"].register_forward_hook(lambda *_: calls.append(None))
    if not has_memory:
        monkeypatch.setattr(fused, "free_bytes", lambda _: 1000)
    assert gap_to_hf(model, lm) < 1e-4
    assert bool(calls) == (use_dora or not has_memory)
    assert classes == [type(module) for module in model.modules()]
    assert all(map(torch.equal, weights, model.parameters()))


def test_a_small_adapter_outlasts_its_merge_in_bf16():
    torch.manual_seed(0)
    lm = get_peft_model(tiny.model(), LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    model = checked(lm).bfloat16()
    layer = model.base.model.layers[0].mlp.up_proj
    layer.base_layer.weight.data.fill_(1)
    layer.lora_A["default"].weight.data.fill_(2**-6)
    layer.lora_B["default"].weight.data.fill_(2**-6 / layer.scaling["default"])
    with model.prepared():
        merged = layer(torch.eye(layer.in_features))
    assert float((merged - 1).float().mean()) == pytest.approx(2**-11, rel=0.3)  # a sixteenth of bf16's step
