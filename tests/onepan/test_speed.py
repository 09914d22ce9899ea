"""What keeps the recipes fast, as far as it can be counted rather than timed."""

import sys
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from common import Engine, Example, Model, Sampler, Source
from common.flags import ModelFlags
from helpers import tiny
from helpers.cases import RECIPES, start
from helpers.oracle import CPU, checked, hf_logp, random_examples
from helpers.runs import assert_same_gradients, run
from onepan.tree.batch import Batch

WAITS = {"item", "tolist", "numpy", "cpu", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_host_never_waits_for_the_device_between_micro_batches(flags_of, recipe, tmp_path, monkeypatch):
    calls, accumulate = [], Engine.accumulate

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            calls.append((function.__name__, Path(sys._getframe(1).f_code.co_filename).name))
            return function(*args, **kwargs or {})

    def recorded(engine, examples):
        with Recorder():
            yield from accumulate(engine, examples)

    monkeypatch.setattr(Engine, "accumulate", recorded)
    run(recipe, **flags_of(recipe, max_steps=2), micro_tokens=64, out=tmp_path)
    assert len(calls) > 100 and [call for call in calls if call[0] in WAITS] == []


@pytest.mark.parametrize("summed", [True, False])
def test_the_head_makes_three_products_and_recomputes_none(summed):
    def flops(vocab_size):
        with FlopCounterMode(display=False) as counter:
            checked_model[vocab_size](batch, summed=summed).score.sum().backward()
        return counter.get_total_flops()

    checked_model = {size: checked(tiny.model(vocab_size=size)) for size in (400, 500)}
    batch = Batch(random_examples(0), range(8), CPU)
    assert flops(500) - flops(400) == 3 * 2 * len(batch.targets) * 32 * 100


class Kernels(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_fused_layers_run_fewer_kernels_and_give_the_hf_gradients(family):
    torch.manual_seed(0)
    lm = get_peft_model(tiny.model(family), LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    for name, parameter in lm.named_parameters():
        if "norm" in name:
            parameter.requires_grad_().data.uniform_(0.5, 1.5)
    model, batch = checked(lm), Batch(random_examples(1), range(8), CPU)
    hf_logp(lm, batch.branches).sum().backward()

    def kernels():
        with Kernels() as counted:
            model(batch, summed=True).score.backward()
        return counted.count

    fused_kernels = kernels()
    assert model.tree
    assert_same_gradients({name: p.grad for name, p in model.lm.named_parameters()}, lm)
    with model.lm.disable_adapter(), lm.disable_adapter():
        torch.testing.assert_close(model(batch).score, hf_logp(lm, batch.branches), rtol=1e-5, atol=5e-5)
    model.use(model.features._replace(fused=False))
    assert fused_kernels < 0.95 * kernels()


def test_the_fused_layers_outlast_a_change_of_mode(saved):
    model = Model.frozen(Source(saved()), ModelFlags())
    model.check()
    norm = model.train().eval().train().base.model.norm
    assert norm.forward.__module__ == "onepan.model.fused"


@pytest.mark.parametrize(
    ("family", "hidden", "tokens"), [("llama", False, 5), ("llama", True, 9), ("mixtral", False, 9)]
)
def test_a_token_that_predicts_no_target_runs_only_if_something_else_reads_it(family, hidden, tokens):
    lm, fed = tiny.model(family), []
    model = checked(lm).train()
    model.base.get_input_embeddings().register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    pair = Example([]).with_branches([([1, 2, 3, 4, 5], [0, 0, 1, 1, 0]), ([1, 2, 6, 7, 8, 9], [0, 0, 0, 0, 1, 0])])
    found = model(Batch([pair], [0], CPU), hidden=hidden).logp
    assert fed == [tokens]
    torch.testing.assert_close(found, hf_logp(lm, pair.branches), rtol=1e-5, atol=5e-5)


def test_last_tokens_still_set_the_scale_of_a_dynamic_rope():
    lm = tiny.model(max_position_embeddings=16, rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=100.0))
    model, batch = checked(lm), Batch([Example.of(range(20))], [0], CPU)
    torch.testing.assert_close(model(batch).logp, hf_logp(lm, batch.branches), rtol=1e-5, atol=5e-5)


@pytest.mark.parametrize("family", ["qwen2", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_text"])
def test_compiled_layers_give_the_hf_result_without_gradients(saved, family, monkeypatch):
    """Windows, soft caps, sinks and chunks all have to reach the operator that stands for attention."""
    monkeypatch.setattr(torch.nn.Module, "compile", partialmethod(torch.nn.Module.compile, backend="eager"))
    torch._dynamo.reset()
    engine, examples = start(saved(family), compile=True), random_examples(2)
    (batch,) = engine.evaluate(examples)
    with engine.reading(), torch.profiler.profile() as profile:
        found = engine(batch).logp
    assert "onepan::attention" in {event.key for event in profile.key_averages()}
    hf = AutoModelForCausalLM.from_pretrained(saved(family), attn_implementation="eager")
    torch.testing.assert_close(found, hf_logp(hf, batch.branches), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "flags", "is_whole"),
    [("qwen2", {}, True), ("gemma2", {}, True), ("llama", dict(lora_r=4), True), ("qwen3_5_text", {}, False)],
)
def test_a_compiled_decoding_step_is_one_graph_that_follows_the_weights(saved, family, flags, is_whole, monkeypatch):
    attentions = []  # in each graph

    def backend(_, graph, inputs, **options):
        attentions.append(sum(node.target is torch.ops.onepan.attention for node in graph.graph.nodes))
        return graph

    def sample(engine, prompts):
        torch.manual_seed(len(prompts))
        for parameter in engine.parameters.values():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return Sampler(engine, max_new_tokens=9, temperature=1.0).sample(prompts)

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", backend)
    torch._dynamo.reset()
    plain, compiled = (start(saved(family), compile=on, **flags) for on in (False, True))
    for prompts in ([[1, 2, 3]] * 2, [[4, 5], [6, 7, 8, 9], [1]]):
        for ours, expected in zip(sample(compiled, prompts), sample(plain, prompts)):
            assert ours.ids == expected.ids
            assert ours.logp == pytest.approx(expected.logp, abs=1e-4)
    assert compiled.inner.compiles_whole == is_whole
    assert attentions.count(compiled.inner.config.num_hidden_layers) == is_whole


@pytest.mark.parametrize(("stance", "disable"), [("force_eager", False), ("default", True)])
def test_sampling_works_where_the_compiler_is_switched_off(saved, stance, disable):
    torch._dynamo.reset()
    with torch._dynamo.config.patch(disable=disable), torch.compiler.set_stance(stance):
        engines = [start(saved(), compile=on) for on in (False, True)]
        samples = [Sampler(engine, max_new_tokens=9, temperature=1.0).sample([[1, 2, 3]] * 2) for engine in engines]
    assert [one.ids for one in samples[0]] == [one.ids for one in samples[1]]
