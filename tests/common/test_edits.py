"""An edit to the model counts: the result is that of the edited Hugging Face model, whichever fast paths stay on."""

import contextlib
import io
from functools import wraps

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import AutoModelForCausalLM
from transformers.integrations.neftune import neftune_post_forward_hook
from transformers.models.llama import modeling_llama

from common import Engine, Example, Flags, Model, Sampler, Source
from helpers import tiny
from helpers.cases import adamw, rotated
from helpers.oracle import hf_logp
from helpers.runs import assert_same_gradients
from onepan.errors import author_of

EXAMPLES = [Example.of([*range(10, 16), *range(20 * n, 20 * n + 3 + 2 * n)], first_target=4) for n in range(1, 5)]
SLOW = ["tree", "head", "fused", "decoder"]


def shifted(x):
    return x + torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], dim=1)


def relu(lm, patch):
    for layer in lm.model.layers:
        layer.mlp.act_fn = nn.ReLU()


def hook_on_activation(lm, patch):
    lm.model.layers[2].mlp.act_fn.register_forward_hook(lambda _, __, x: 2 * x)


def bidirectional(lm, patch):
    lm.model.layers[2].self_attn.is_causal = False


def hook_on_head(lm, patch):
    bias = torch.linspace(0, 3, 600)
    lm.lm_head.register_forward_hook(lambda _, __, logits: logits / 2 + bias)


def hook_on_model(lm, patch):
    lm.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits / 2))


def shift_in_a_late_layer(lm, patch):
    lm.model.layers[2].register_forward_hook(lambda _, __, x: shifted(x))


def shift_in_training(lm, patch):
    lm.model.embed_tokens.register_forward_hook(lambda module, _, x: shifted(x) if module.training else x)


def steering(lm, patch):
    lm.model.layers[1].register_forward_hook(lambda _, __, x: x + 0.3)


def own_forward(lm, patch):
    original = lm.model.layers[2].mlp.forward
    lm.model.layers[2].mlp.forward = lambda x: shifted(original(x))


def backward_hook(lm, patch):
    lm.model.layers[1].mlp.register_full_backward_hook(lambda _, inputs, __: (inputs[0].clamp(-0.01, 0.01),))


def patched_rope(lm, patch):
    original = modeling_llama.apply_rotary_pos_emb

    def rope(q, k, cos, sin):
        return original(q * torch.linspace(1, 3, 100)[: q.shape[2], None], k, cos, sin)

    patch.setattr(modeling_llama, "apply_rotary_pos_emb", rope)


def patched_forward(lm, patch):
    original = modeling_llama.LlamaAttention.forward

    @wraps(original)
    def forward(self, hidden_states, **options):
        return original(self, shifted(hidden_states) if self.layer_idx == 2 else hidden_states, **options)

    patch.setattr(modeling_llama.LlamaAttention, "forward", forward)


# An edit, the features that it turns off even if it is called tokenwise, and what the line about that names.
EDITS = [
    (relu, "fused", "mlp.act_fn was replaced"),
    (hook_on_activation, "fused", "layers.2.mlp.act_fn has a hook"),
    (bidirectional, "tree fused decoder", "layers.2.self_attn has is_causal = False"),
    (hook_on_head, "head", "lm_head has a hook"),
    (hook_on_model, "head", "the model has a hook"),
    (shift_in_a_late_layer, "tree fused decoder", "layers.2 has a hook"),
    (shift_in_training, "tree decoder", "embed_tokens has a hook"),
    (steering, "fused", "layers.1 has a hook"),
    (own_forward, "tree fused decoder", "layers.2.mlp has a forward of its own"),
    (backward_hook, "tree fused decoder", "layers.1.mlp has a backward hook"),
    (patched_rope, "tree fused decoder", "apply_rotary_pos_emb is patched"),
    (patched_forward, "tree fused decoder", "self_attn has a patched forward"),
]


@pytest.fixture(scope="module")
def folder(saved):
    """With more layers and tokens than the check of an unedited model keeps."""
    return saved(num_hidden_layers=3, vocab_size=600)


def edited(folder, edit, patch, is_late=False, extras=None, tokenwise=False, **flags):
    cfg = Flags(model=folder, data=["-"], out="-", **flags)
    model = Model.load(Source(folder), cfg)
    model.tokenwise_edits = tokenwise
    if not is_late:
        edit(model.base, patch)
    engine = Engine(model, cfg, adamw, extras)
    if is_late:
        edit(model.base, patch)
    return engine


def loss_of(engine):
    total = 0.0
    for batch in engine.accumulate(EXAMPLES):
        loss = -engine(batch, summed=True).logp
        engine.backward(loss)
        total += loss.item()
    return engine.world.sum(total)[0]


def hf_with(folder, edit, patch):
    lm, branches = AutoModelForCausalLM.from_pretrained(folder).train(), [e.branches[0] for e in EXAMPLES]
    edit(lm, patch)
    loss = -hf_logp(lm, branches).sum()
    loss.backward()
    return lm, loss.item()


@pytest.mark.parametrize(("edit", "off", "cause"), EDITS, ids=[edit.__name__ for edit, *_ in EDITS])
def test_an_edit_gives_the_loss_and_gradients_of_the_edited_hf_model(folder, edit, off, cause, capsys):
    with pytest.MonkeyPatch.context() as patch:
        lm, expected = hf_with(folder, edit, patch)
    with pytest.MonkeyPatch.context() as patch:
        engine = edited(folder, edit, patch, tokenwise=True)
        assert loss_of(engine) == pytest.approx(expected, rel=1e-5)
    assert_same_gradients({name: p.grad for name, p in engine.parameters.items()}, lm)
    assert [name for name in SLOW if not getattr(engine.inner.features, name)] == off.split()
    (line,) = capsys.readouterr().out.splitlines()
    assert cause in line


def loss_and_samples(folder, edit, is_late=False, **flags):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        engine = edited(folder, edit, patch, is_late, **flags)
        samples = Sampler(engine, max_new_tokens=4).sample([[5, 6, 7], [8, 9]])
        return loss_of(engine), engine.step(0), [one.ids for one in samples]


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("edit", "engine"), rotated([relu, hook_on_head, shift_in_a_late_layer, own_forward], ["zero3", "fsdp"])
)
def test_it_counts_on_sharded_ranks_and_in_their_samples(ranks, folder, engine, edit, is_late):
    loss, norm, samples = loss_and_samples(folder, edit, disable=SLOW)
    found = ranks.call(loss_and_samples, folder, edit, is_late, engine=engine, gradient_checkpointing=True)
    assert found == [(pytest.approx(loss, rel=1e-5), pytest.approx(norm, rel=1e-4), samples)] * 2


@pytest.mark.slow
def test_a_hook_on_one_layer_counts_under_compile(folder):
    expected = loss_and_samples(folder, hook_on_activation)[0]
    assert loss_of(edited(folder, hook_on_activation, None, compile=True)) == pytest.approx(expected, rel=1e-5)


def test_neftune_has_the_noise_of_padded_rows(folder):
    def neftune(lm, patch):
        lm.model.embed_tokens.neftune_noise_alpha = 5
        lm.model.embed_tokens.register_forward_hook(neftune_post_forward_hook)

    losses = []
    for disable in ([], SLOW):
        engine = edited(folder, neftune, None, disable=disable)
        torch.manual_seed(0)
        losses.append(loss_of(engine))
    assert losses[0] == pytest.approx(losses[1], rel=1e-5) and len(engine._batches(EXAMPLES, padded=False)) == 1
    assert losses[0] != pytest.approx(hf_with(folder, lambda *_: None, None)[1], rel=1e-3)


def test_a_leak_that_starts_at_zero_is_found(folder):
    gate = nn.Parameter(torch.zeros(()))

    def gated(lm, patch):
        lm.model.layers[0].register_forward_hook(lambda _, __, x: x + gate * shifted(x))

    assert not edited(folder, gated, None, extras={"gate": gate}, tokenwise=True).tree and gate == 0


def test_a_hook_that_the_loop_switches_on_later_does_not_leak(folder):
    def warming_up(lm, patch):
        lm.model.layers[0].register_forward_hook(lambda _, __, x: shifted(x) if steps else x)

    steps = []
    engine = edited(folder, warming_up, None)
    steps.append(1)
    assert loss_of(engine) == pytest.approx(hf_with(folder, warming_up, None)[1], rel=1e-5)


@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_that_acts_far_along_a_row_does_not_act_on_short_ones(folder, is_global, capsys):
    def after_64_tokens(module, _, x):
        return torch.cat([x[:, :64], 3 * x[:, 64:]], 1) if isinstance(module, modeling_llama.LlamaMLP) else None

    rows = [Example.of(range(n, n + 30)) for n in range(10, 100, 10)]
    expected = hf_logp(AutoModelForCausalLM.from_pretrained(folder), [row.branches[0] for row in rows]).sum()
    with contextlib.ExitStack() as hooks:

        def hook(lm, patch):
            register = register_module_forward_hook if is_global else lm.model.layers[1].mlp.register_forward_hook
            hooks.enter_context(register(after_64_tokens))

        engine = edited(folder, hook, None)
        found = sum(engine(batch).logp.sum() for batch in engine.evaluate(rows))
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    assert "model.tokenwise_edits is not set" in capsys.readouterr().out


def test_a_global_backward_hook_turns_the_tree_off_and_no_word_of_the_recipe_would_help(folder, capsys):
    with torch.nn.modules.module.register_module_full_backward_hook(lambda *_: None):
        assert not edited(folder, lambda *_: None, None).tree
    said = capsys.readouterr().out
    assert "has a backward hook" in said and "tokenwise_edits" not in said


def test_a_package_installed_outside_site_packages_is_not_the_users_code(tmp_path):
    for name in ("transformers", "transformers-5.27.1.dist-info", "mine"):  # as `pip install --target .` leaves it
        (tmp_path / name).mkdir()
    files = ["transformers/models/llama/modeling_llama.py", "mine/patches.py", "recipe.py"]
    assert [author_of(str(tmp_path / file)) for file in files] == ["library", "user", "user"]


def test_a_module_of_torchs_keeps_the_tree_without_the_recipes_word(folder):
    assert edited(folder, relu, None).tree and not edited(folder, steering, None).tree


def test_a_patch_counts_after_an_unpatched_start_and_before_the_model_loads(folder, monkeypatch):
    assert all(edited(folder, lambda *_: None, None).inner.features)
    expected = hf_with(folder, patched_rope, monkeypatch)[1]
    assert loss_of(edited(folder, lambda *_: None, None)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("family", ["llama", "gemma2", "hybrid", "qwen3_5_text"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_plain_call_is_the_plain_model_even_between_a_forward_and_its_backward(saved, family, checkpointing):
    engine, lm = edited(saved(family), lambda *_: None, None, gradient_checkpointing=checkpointing), tiny.model(family)
    ids = torch.arange(20, 44).view(2, 12)
    inputs = dict(
        input_ids=ids, attention_mask=(ids > 22).long(), labels=ids.masked_fill(ids < 24, -100), use_cache=False
    )
    expected = lm(**inputs).loss - hf_logp(lm, [e.branches[0] for e in EXAMPLES]).mean()
    expected.backward()
    for batch in engine.accumulate(EXAMPLES):
        loss = -engine(batch).logp.mean() + engine.inner.base(**inputs).loss
        loss.backward()
    assert engine.tree and loss.item() == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients({name: p.grad for name, p in engine.parameters.items()}, lm, rel=1e-4)
    asked = dict(input_ids=ids, max_new_tokens=4, do_sample=False, pad_token_id=0)
    assert engine.inner.base.eval().generate(**asked).equal(lm.generate(**asked))
