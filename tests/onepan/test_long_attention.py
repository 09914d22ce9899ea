"""Attention in blocks: a naive formula's results, with no tensor that grows with the square of the length."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from helpers.oracle import random_examples
from onepan.tree import sdpa
from onepan.tree.example import branch
from onepan.tree.layout import as_tree
from onepan.tree.sdpa import Rules

HEADS, KEY_HEADS, WIDTH = 4, 2, 8
CASES = {
    "plain": {},
    "soft cap": dict(softcap=0.7),
    "window": dict(window=5),
    "soft cap and window": dict(softcap=0.7, window=9),
    "chunks": dict(chunk=6),
    "sinks": dict(sinks=True),
    "sinks and window": dict(sinks=True, window=5),
    "narrow values": dict(value_width=4),
}


def inputs(tokens, sinks=False, value_width=WIDTH, **rules):
    torch.manual_seed(0)
    sizes = [(HEADS, WIDTH), (KEY_HEADS, WIDTH), (KEY_HEADS, value_width)]
    tensors = [torch.randn(1, heads, tokens, width, requires_grad=True) for heads, width in sizes]
    tensors += [torch.randn(HEADS, requires_grad=True)] * sinks
    defaults = dict(scale=0.3, dropout=0.0, window=None, softcap=None, sinks=tensors[3] if sinks else None)
    return tensors, Rules(**defaults | rules)


def naive(layout, q, k, v, rules):
    sees = torch.zeros(layout.ids.size, layout.ids.size, dtype=torch.bool)
    for path in layout.paths:
        for i, token in enumerate(path):
            for j in range(i + 1):
                is_near = not rules.window or i - j < rules.window
                sees[token, path[j]] = is_near and (not rules.chunk or i // rules.chunk == j // rules.chunk)
    k, v = (x.repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))
    scores = q @ k.mT * rules.scale
    weights = (torch.tanh(scores / rules.softcap) * rules.softcap if rules.softcap else scores).exp() * sees
    total = weights.sum(-1, keepdim=True) + (0 if rules.sinks is None else rules.sinks.exp()[:, None, None])
    return (weights / total @ v).transpose(1, 2)


@pytest.mark.parametrize("queries", [3, 1000])
@pytest.mark.parametrize("case", CASES)
def test_outputs_and_gradients_equal_the_formula(case, queries, monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_BLOCK", 0)
    monkeypatch.setattr(sdpa, "MIN_QUERIES", queries)
    for seed in range(8):
        layout = as_tree([b for example in random_examples(seed) for b in example.branches])
        tensors, rules = inputs(layout.ids.size, **CASES[case])
        ours, theirs = layout.attention(*tensors[:3], rules), naive(layout, *tensors[:3], rules)
        upstream = torch.randn_like(theirs)
        results = [(output, *torch.autograd.grad(output, tensors, upstream)) for output in (ours, theirs)]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_backward_pass_drops_what_the_forward_pass_dropped(monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_BLOCK", 0)
    layout = as_tree([branch(range(100))])
    (q, k, v), rules = inputs(100, dropout=0.5)
    total = layout.attention(q, k, v, rules).sum()
    assert float((torch.autograd.grad(total, v)[0] * v.detach()).sum()) == pytest.approx(total.item(), rel=1e-4)


class Sizes(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), options=None):
        output = function(*args, **options or {})
        self.largest = max([self.largest, *(x.numel() for x in tree_leaves(output) if isinstance(x, torch.Tensor))])
        return output


@pytest.mark.parametrize("case", [*CASES.values(), dict(dropout=0.1)], ids=[*CASES, "dropout"])
def test_tensors_made_and_kept_grow_with_the_length(case, monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_BLOCK", 2**10)

    def elements(length):
        prefix = np.arange(length)
        layout = as_tree([branch([*prefix, n, *range(length // 3)]) for n in range(2)])
        tensors, rules = inputs(layout.ids.size, **case)
        kept = {}

        def keep(tensor):
            kept[tensor.data_ptr()] = tensor.numel()
            return tensor

        with Sizes() as sizes, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            layout.attention(*tensors[:3], rules).sum().backward()
        return np.array([sizes.largest, sum(kept.values())])

    assert (elements(900) < 3.3 * elements(300)).all()


def test_the_blocks_of_a_long_row_have_few_shapes_and_few_spare_keys(monkeypatch):
    monkeypatch.setattr(sdpa, "CPU_BLOCK", 0)
    keys = []
    monkeypatch.setattr(sdpa, "attend", lambda q, k, *_: keys.append(k.shape[2]) or q)
    tensors, rules = inputs(16384, softcap=0.7)
    as_tree([branch(range(16384))]).attention(*tensors, rules)
    needed = np.arange(1, 513) * sdpa.MIN_QUERIES
    assert len(set(keys)) < 64 and (needed <= keys).all() and (keys <= 1.125 * needed).all()


@pytest.mark.parametrize(("width", "value_width", "key_heads"), [(128, 128, 2), (512, 512, 4), (192, 128, 4)])
def test_a_gpu_is_asked_to_share_key_heads_only_where_flash_attention_can(width, value_width, key_heads, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    monkeypatch.setattr(sdpa.F, "scaled_dot_product_attention", lambda q, k, *_, **__: asked.append(k.shape[1]))
    sizes = [(4, width), (2, width), (2, value_width)]
    q, k, v = (torch.empty(1, heads, 9, last, dtype=torch.bfloat16, device="meta") for heads, last in sizes)
    sdpa.attend(q, k, v, None, Rules(None, 0.0, None, None))
    assert asked == [key_heads]
