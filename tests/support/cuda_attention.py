"""torch's two variable-length CUDA kernels, in plain tensor operations under their own schemas.

The checks and layouts follow flash_api.cpp, attention_backward.cu and the memory-efficient kernel's
headers. Where a kernel ignores a tensor's strides, so does its stand-in.
"""

import contextlib
from itertools import pairwise

import torch
from torch.nn.functional import pad


@contextlib.contextmanager
def cuda_kernels_on_the_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for kernel in (
            _flash_attention_forward,
            _flash_attention_backward,
            _efficient_attention_forward,
            _efficient_attention_backward,
        ):
            library.impl(kernel.__name__, kernel, "CPU")
        yield


def _flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale):
    _check_flash(q, dropout)
    assert max_q > 1 or q.shape[1] == k.shape[1], "the path for decoding has its own layouts"
    output, totals = _forward(q, k, v, _spans(q, k, v, cu_q, cu_k, max_q, max_k), causal, scale)
    seed = torch.empty(2, dtype=torch.uint64)
    return output, torch.cat(totals, dim=1), seed, seed[0], q.new_empty(0)


def _flash_attention_backward(
    d_output, q, k, v, output, total, cu_q, cu_k, max_q, max_k, dropout, causal, seed, _, *, scale
):
    _check_flash(q, dropout)
    assert seed.dtype == torch.uint64
    spans = _spans(q, k, v, cu_q, cu_k, max_q, max_k)
    by_head = _as_dense(total, (q.shape[1], len(q)))
    totals = [by_head[:, rows] for rows, _ in spans]
    return _backward(d_output, q, k, v, output, totals, spans, causal, scale)


def _check_flash(q, dropout):
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[2] <= 256
    assert not 192 < q.shape[2] <= 224, "no backward pass on sm86 and sm89"
    assert dropout == 0


def _efficient_attention_forward(
    q, k, v, bias, cu_q, cu_k, max_q, max_k, dropout, mask_type, with_total=False, *, scale
):
    _check_efficient(q, k, bias, dropout, mask_type)
    assert with_total
    [q], [k], [v] = q, k, v
    output, totals = _forward(q, k, v, _spans(q, k, v, cu_q, cu_k, max_q, max_k), mask_type, scale)
    width = max_q + -max_q % 32
    padded = torch.stack([pad(x, (0, width - x.shape[1]), value=torch.inf) for x in totals])
    seed = torch.empty((), dtype=torch.int64)
    return output[None], padded, seed, seed, max_q, max_k


def _efficient_attention_backward(
    d_output, q, k, v, bias, output, cu_q, cu_k, max_q, max_k, total, dropout, *rest, scale
):
    _, _, mask_type, bias_requires_grad = rest
    _check_efficient(q, k, bias, dropout, mask_type)
    assert not bias_requires_grad
    [d_output], [q], [k], [v], [output] = d_output, q, k, v, output
    assert max_q <= len(q)
    assert max_k <= len(k)
    spans = _spans(q, k, v, cu_q, cu_k, max_q, max_k)
    assert total.shape == (len(spans), q.shape[1], max_q + -max_q % 32)
    assert total.is_contiguous()
    totals = [x[:, : rows.stop - rows.start] for x, (rows, _) in zip(total, spans, strict=True)]
    output = _as_dense(output, q.shape)
    gradients = _backward(d_output, q, k, v, output, totals, spans, mask_type, scale)
    return *(x[None] for x in gradients), torch.empty(0)


def _check_efficient(q, k, bias, dropout, mask_type):
    assert q.shape[2] == k.shape[2], "it cannot group heads"
    assert (bias, dropout) == (None, 0)
    assert mask_type in (0, 1)  # none, and causal from the top left


def _as_dense(x, shape):
    return x.as_strided(shape, torch.empty(shape).stride())


def _spans(q, k, v, cu_q, cu_k, max_q, max_k):
    for x in (q, k, v):
        assert (x.dtype, x.shape[2], x.stride(2)) == (q.dtype, q.shape[2], 1)
        assert not any(n % 8 for n in (x.shape[2], *x.stride()[:2], x.storage_offset()))
    for offsets, x, longest in ((cu_q, q, max_q), (cu_k, k, max_k)):
        assert offsets.dtype == torch.int32
        assert offsets.is_contiguous()
        assert (offsets[0], offsets[-1]) == (0, len(x))
        assert 0 < offsets.diff().min() <= offsets.diff().max() <= longest
    ends = zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True)
    return [(slice(*rows), slice(*keys)) for rows, keys in ends]


def _for_each_head(x, q):
    return x.float().repeat_interleave(q.shape[1] // x.shape[1], dim=1)


def _scores(q, k, causal, scale):
    scores = torch.einsum("qhd,khd->hqk", q.float(), _for_each_head(k, q)) * scale
    if not causal:
        return scores
    assert len(q) == len(k), "the two kernels align the mask differently"
    return scores.masked_fill(torch.ones(len(q), len(k), dtype=torch.bool).triu(1), -torch.inf)


def _forward(q, k, v, spans, causal, scale):
    outputs, totals = [], []
    for rows, keys in spans:
        scores = _scores(q[rows], k[keys], causal, scale)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), _for_each_head(v[keys], q)))
        totals.append(scores.logsumexp(-1))
    return torch.cat(outputs).to(q.dtype), totals


def _backward(d_output, q, k, v, output, totals, spans, causal, scale):
    assert d_output.dtype == output.dtype == q.dtype
    gradients = []
    for (rows, keys), total in zip(spans, totals, strict=True):
        assert total.dtype == torch.float32
        weights = (_scores(q[rows], k[keys], causal, scale) - total[..., None]).exp()
        upstream = d_output[rows].float()
        d_weights = torch.einsum("qhd,khd->hqk", upstream, _for_each_head(v[keys], q))
        d_scores = weights * (d_weights - (upstream * output[rows]).sum(-1).T[..., None]) * scale
        d_q = torch.einsum("hqk,khd->qhd", d_scores, _for_each_head(k[keys], q))
        d_k = torch.einsum("hqk,qhd->khd", d_scores, q[rows].float())
        d_v = torch.einsum("hqk,qhd->khd", weights, upstream)
        gradients.append((d_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (d_k, d_v))))
    return tuple(torch.cat(x).to(q.dtype) for x in zip(*gradients, strict=True))
