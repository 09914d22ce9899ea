"""What runs on a CPU in place of torch's own kernels, against those in fp64."""

import pytest
import torch
import torch.nn.functional as F

from onepan import onednn
from onepan.tree import sdpa


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("offset", [0, 4], ids=["small scores", "scores of 64"])
def test_blocked_attention_and_its_gradients(is_masked, dtype, error, offset):
    torch.manual_seed(0)
    queries, keys = (150, 200) if is_masked else (300, 300)
    q, k, v = torch.randn(2, 6, queries, 16), torch.randn(2, 2, keys, 16), torch.randn(2, 2, keys, 8)
    q[..., 0], k[..., 0] = 4 * offset, 4 * offset
    inputs, upstream = [x.to(dtype) for x in (q, k, v)], torch.randn(2, 6, queries, 8).to(dtype)
    mask = torch.rand(2, 1, queries, keys) < 0.3 if is_masked else None

    def results(attend, dtype):
        leaves = [x.to(dtype).detach().requires_grad_() for x in inputs]
        output = attend(*leaves)
        d_q, d_k, d_v = torch.autograd.grad(output, leaves, upstream.to(dtype))
        return output.detach(), d_q[..., 1:], d_k[..., 1:], d_v

    def plain(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=not is_masked, enable_gqa=True)

    found = results(lambda q, k, v: sdpa.CpuAttention.apply(q, k, v, mask, 0.25, 128), dtype)
    for ours, expected in zip(found, results(plain, torch.float64)):
        assert (ours - expected).norm() < error * expected.norm()


@pytest.mark.parametrize(("length", "is_blocked"), [(1024, True), (4096, False)])
def test_a_long_row_takes_torchs_kernel_which_needs_less_memory(length, is_blocked, monkeypatch):
    monkeypatch.setattr(onednn, "is_used_for", lambda dtype: True)
    x = torch.randn(1, 1, length, 8, requires_grad=True)
    output = sdpa.attend(x, x, x, None, sdpa.Rules(None, 0.0, None, None))
    assert ("FlashAttention" not in output.grad_fn.name()) == is_blocked


def test_fp32_products_stay_exact_whichever_library_gets_them():
    onednn.use_for_fp32()
    torch.manual_seed(0)
    for rows in (1, 8, 700):
        x, weight = torch.randn(3, rows, 576), torch.randn(3, 576, 192)
        expected = x.double() @ weight.double()
        assert (x @ weight - expected).norm() < 1e-6 * expected.norm()
        assert (x[0] @ weight[0] - expected[0]).norm() < 1e-6 * expected[0].norm()
