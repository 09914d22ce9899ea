"""The index arithmetic of varlen attention, and its start-up check, with a plain function in the kernel's place."""

import inspect
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.attention.varlen import varlen_attn

from common import Batch, Example, Model
from helpers import tiny
from helpers import varlen as plain
from onepan.model import check
from onepan.model.patches import Features
from onepan.tree import varlen
from onepan.tree.example import branch
from onepan.tree.layout import as_tree
from onepan.tree.sdpa import Rules

CPU = torch.device("cpu")


def use(monkeypatch, kernel):
    monkeypatch.setattr(varlen, "kernel", lambda: kernel)


def test_the_plain_function_has_torchs_signature():
    ours, theirs = (inspect.signature(function).parameters for function in (plain.without_gqa, varlen_attn))
    assert list(ours)[:7] == list(theirs)[:7]
    assert all((p.kind, p.default) == (theirs[name].kind, theirs[name].default) for name, p in ours.items())


def test_torchs_own_function_takes_our_arguments():
    attention = varlen.VarlenAttention([(np.arange(5), 5), (np.array([0, 1, 5]), 1)])
    attention._tensors = [torch.empty(n, dtype=t, device="meta") for n, t in [(3, torch.int32)] * 2 + [(8, torch.long)]]
    q, k = (torch.empty(1, heads, 6, 16, dtype=torch.bfloat16, device="meta") for heads in (4, 2))
    assert attention(q, k, k, 0.3, 4).shape == (1, 6, 4, 16)


@pytest.mark.parametrize("kernel", [plain.varlen_attn, plain.without_gqa])
@pytest.mark.parametrize("window", [None, 1, 4])
@pytest.mark.parametrize("seed", range(6))
def test_each_branch_attends_as_if_it_were_alone(kernel, window, seed, monkeypatch):
    use(monkeypatch, kernel)
    monkeypatch.setattr(varlen, "suits", lambda *_: True)
    random = np.random.RandomState(seed)
    rows = [random.randint(0, 2 + 50 * (seed == 0), random.randint(1, 12)) for _ in range(1 + 2 * seed)]
    layout = as_tree([branch(row) for row in rows])
    torch.manual_seed(seed)
    q, k, v = inputs = [torch.randn(1, heads, layout.ids.size, 8, requires_grad=True) for heads in (4, 2, 2)]
    output = layout.attention(q, k, v, Rules(0.7, 0.0, window, None, varlen=True))[0]
    assert layout.attention._varlen._tensors
    found, expected = [], []
    for path in layout.paths:
        mask = torch.ones(len(path), len(path), dtype=torch.bool).tril().triu(1 - (window or len(path)))
        alone = torch.nn.functional.scaled_dot_product_attention(
            *(x[:, :, path] for x in inputs), mask, scale=0.7, enable_gqa=True
        )
        found.append(output[path])
        expected.append(alone[0].transpose(0, 1))
    found, expected = torch.cat(found), torch.cat(expected)
    upstream = torch.randn_like(found)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x, inputs, upstream)] for x in (found, expected)))


def top_left(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, **options):
    kept = torch.cat([torch.arange(c, c + n) for c, n in zip(cu_seq_k.tolist(), cu_seq_q.diff().tolist())])
    return plain.without_gqa(query, key[kept], value[kept], cu_seq_q, cu_seq_q, max_q, max_q, **options)


def wider_window(*args, window_size, **options):
    return plain.without_gqa(*args, window_size=(window_size[0] + (window_size[0] >= 0), 0), **options)


def wrong_gradient(query, *args, **options):
    return plain.without_gqa(query + 0.2 * (query - query.detach()), *args, **options)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (plain.without_gqa, ""),
        (top_left, "differ"),
        (wider_window, "differ"),
        (wrong_gradient, "differ"),
        (varlen_attn, "CPU"),
    ],
)
def test_the_check_passes_only_a_right_kernel(kernel, reason, monkeypatch):
    use(monkeypatch, kernel)
    found = check.varlen_unsupported(tiny.model("mistral").config, CPU, torch.bfloat16)
    assert reason in found if reason else found is None


def test_a_model_makes_one_call_a_layer_once_the_check_has_passed(monkeypatch, capsys):
    model, calls = Model(tiny.model("qwen2").bfloat16()), []
    model.use(Features(tree=True, head=True))
    batch = Batch([Example.of(range(9), [0, 1, 2, 9, 9], [5, 6])], [0], CPU)
    model.try_varlen(CPU, torch.bfloat16)
    assert not model.varlen and "SDPA, not one varlen call" in capsys.readouterr().out
    expected = model(batch).logp
    use(monkeypatch, lambda *args, **options: calls.append(1) or plain.without_gqa(*args, **options))
    model.try_varlen(CPU, torch.bfloat16)
    calls.clear()
    torch.testing.assert_close(model(batch).logp, expected, atol=0.15, rtol=0)
    assert len(calls) == 2
    model(Batch([Example.of(*([*range(99), n, 0] for n in range(40)))], [0], CPU))  # too many copies of the prefix
    assert len(calls) == 2


@pytest.mark.parametrize(("kernel", "active"), [(plain.without_gqa, "FA3"), (top_left, None)])
def test_flash_attention_3_stays_on_only_if_it_passes_the_check(kernel, active, monkeypatch, request):
    registry, config = torch.nn.attention._registry, tiny.model().config
    monkeypatch.setitem(registry._FLASH_ATTENTION_IMPLS, "FA3", lambda: SimpleNamespace(remove=lambda: None))
    request.addfinalizer(lambda: registry.restore_flash_attention_impl(False))
    use(monkeypatch, kernel)
    check.try_fa3(config, CPU, torch.bfloat16)
    assert registry.current_flash_attention_impl() is None  # it is not installed
    monkeypatch.setattr(check, "find_spec", bool)
    check.try_fa3(config, CPU, torch.bfloat16)
    assert registry.current_flash_attention_impl() == active


def test_a_model_without_attention_asks_nothing_of_the_kernel(monkeypatch):
    use(monkeypatch, lambda *args, **options: pytest.fail("the kernel got no heads"))
    assert check.varlen_unsupported(tiny.model("mamba2").config, CPU, torch.bfloat16) is None
