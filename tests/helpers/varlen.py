"""torch's `varlen_attn` in plain maths, for any device."""

import itertools

import torch


def varlen_attn(
    query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1), enable_gqa=False
):
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and query.dtype == key.dtype == value.dtype
    assert enable_gqa or query.shape[1] == key.shape[1]
    assert [cu_seq_q[-1], cu_seq_k[-1], max_q, max_k] == [
        len(query),
        len(key),
        cu_seq_q.diff().max(),
        cu_seq_k.diff().max(),
    ]
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    outputs = []
    for (a, b), (c, d) in zip(itertools.pairwise(cu_seq_q.tolist()), itertools.pairwise(cu_seq_k.tolist())):
        own = torch.arange(b - a, device=query.device)[:, None] + (d - c) - (b - a)  # aligned bottom right
        offset = torch.arange(d - c, device=query.device) - own
        left, right = (torch.inf if side < 0 else side for side in window_size)
        scores = torch.einsum("qhd,khd->hqk", query[a:b].float(), key[c:d].float()) * (scale or query.shape[-1] ** -0.5)
        weights = scores.masked_fill((offset < -left) | (offset > right), -torch.inf).softmax(-1)
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[c:d].float()))
    return torch.cat(outputs).to(query.dtype)


def without_gqa(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, scale=None, window_size=(-1, -1)):
    """As in torch 2.11."""
    return varlen_attn(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale=scale, window_size=window_size)


def paged(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, seqused_k, block_table, **options):
    """With keys and values in pages, as flash attention 2 takes them."""
    assert seqused_k.dtype == block_table.dtype == cu_seq_k.dtype == torch.int32 and seqused_k.max() <= max_k
    assert all(x.is_contiguous() for x in (key, value, seqused_k, block_table)) and len(cu_seq_k) == len(cu_seq_q)
    key, value = (
        torch.cat([x[pages].flatten(0, 1)[:length] for pages, length in zip(block_table, seqused_k)])
        for x in (key, value)
    )
    edges = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0)).int()
    return varlen_attn(query, key, value, cu_seq_q, edges, max_q, int(seqused_k.max()), **options)
