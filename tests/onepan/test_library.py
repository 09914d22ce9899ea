"""onepan/ by itself, as docs/library.md shows it, against the Hugging Face model."""

import copy
import re
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn.parallel import DistributedDataParallel

import onepan
from common import join
from helpers import tiny
from helpers.runs import ROOT, assert_same_gradients
from onepan.errors import UserError

ROWS = [[5, 6, 7, 8, 9], [5, 6, 7, 30], [40, 41]]

ALONE = """
import sys
sys.modules.update(common=None, data_tools=None, recipes=None)  # importing one now fails
{example}
import torch
lm = AutoModelForCausalLM.from_pretrained(name)
for ids in map(torch.tensor, rows):
    (-(len(ids) - 1) * lm(input_ids=ids[None], labels=ids[None]).loss).backward()
assert all(model.features), model.features
for ours, theirs in zip(model.parameters(), lm.parameters(), strict=True):
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-5)
for prompt, sample in zip(prompts, samples, strict=True):
    assert sample.ids == lm.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, 3:].tolist()
assert not torch.distributed.is_initialized() and not torch.are_deterministic_algorithms_enabled()
"""


def batch_of(rows):
    return onepan.Batch.of([onepan.Example.of(ids) for ids in rows])


def backward(lm, rows):
    for ids in map(torch.tensor, rows):
        lm(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None]).sum().backward()
    return lm


def gradients(lm):
    return {name: parameter.grad for name, parameter in lm.named_parameters()}


@pytest.mark.slow
def test_the_pages_example_without_the_other_packages(saved):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "library.md").read_text())
    example = example.replace('"HuggingFaceTB/SmolLM2-135M"', repr(str(saved())))
    subprocess.run([sys.executable, "-c", ALONE.format(example=example)], check=True, cwd=ROOT)


@pytest.mark.parametrize("with_lora", [False, True])
def test_gradients_and_a_plain_call_afterwards(with_lora):
    lm = tiny.model()
    if with_lora:
        lm = get_peft_model(lm, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    plain = copy.deepcopy(lm)
    model = onepan.wrap(lm)
    model(batch_of(ROWS)).logp.sum().backward()
    assert all(model.features)
    assert_same_gradients(gradients(lm), backward(plain, ROWS))
    ids = torch.tensor(ROWS[:1])
    torch.testing.assert_close(lm(input_ids=ids).logits, plain(input_ids=ids).logits)


def under_ddp():
    lm = tiny.model()
    model = DistributedDataParallel(onepan.wrap(lm))
    model(batch_of(ROWS[join().rank :: 2])).logp.sum().mul(2).backward()
    return {name: gradient.numpy() for name, gradient in gradients(lm).items()}


def test_under_a_ddp_of_ones_own(ranks):
    found = {name: torch.tensor(gradient) for name, gradient in ranks.call(under_ddp)[0].items()}
    assert_same_gradients(found, backward(tiny.model(), ROWS))


def test_a_hook_that_comes_after_wrap_is_not_bypassed():
    lm, plain = tiny.model(), tiny.model()
    model = onepan.wrap(lm)
    for one in (lm, plain):
        one.lm_head.register_forward_hook(lambda _, __, logits: logits.cumsum(1))
    model(batch_of(ROWS)).logp.sum().backward()
    assert_same_gradients(gradients(lm), backward(plain, ROWS))


def test_samples_follow_torchs_generator_and_leave_the_mode_alone():
    model = onepan.wrap(tiny.model(attention_dropout=0.5)).train()

    def draw(**options):
        return [sample.ids for sample in onepan.sample(model, [[5, 6]] * 2, max_new_tokens=6, stop=[], **options)]

    torch.manual_seed(0)
    first, second = draw(temperature=1), draw(temperature=1)
    torch.manual_seed(0)
    assert draw(temperature=1) == first != second and first[0] != first[1]
    assert draw() == draw() and all(module.training for module in model.modules())


def test_wrong_arguments_are_named():
    with pytest.raises(UserError, match="not trees"):
        onepan.wrap(tiny.model(), disable=["trees"])
    with pytest.raises(UserError, match="`top_p` must be above 0"):
        onepan.sample(onepan.wrap(tiny.model()), [[5]], top_p=0)


def test_wrapping_again_does_not_pile_up_wrappers():
    lm = tiny.model().train()
    lm.gradient_checkpointing_enable()
    depths = []
    onepan.wrap(lm)
    model = onepan.wrap(lm)
    for _ in range(3):
        model(batch_of(ROWS)).logp.sum().backward()
        depths.append(repr(lm.model.layers[0]._gradient_checkpointing_func).count("AttentionSwitch._checkpoint"))
    assert depths == [1, 1, 1]


def test_a_config_that_asks_for_router_logits():
    lm = tiny.model("mixtral", output_router_logits=True).eval()
    plain = copy.deepcopy(lm)
    onepan.wrap(lm)(batch_of(ROWS)).logp.sum().backward()
    assert_same_gradients(gradients(lm), backward(plain, ROWS))


@pytest.mark.parametrize("disable", [[], ["head"]])
def test_the_head_on_the_models_own_states_gives_its_log_probabilities(disable):
    model, batch = onepan.wrap(tiny.model().bfloat16(), disable), batch_of(ROWS)
    out = model(batch, hidden=True)
    torch.testing.assert_close(model.log_probs(out.hidden, batch.targets), out.logp, atol=0.05, rtol=0)


def test_the_head_is_refused_where_the_model_does_more_to_its_logits():
    model, batch = onepan.wrap(tiny.model("falcon_h1", lm_head_multiplier=3.0)), batch_of(ROWS)
    with pytest.raises(UserError, match="log_probs cannot repeat"):
        model.log_probs(model(batch, hidden=True).hidden, batch.targets)
