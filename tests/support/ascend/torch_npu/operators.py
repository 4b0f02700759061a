"""The fused operators, as torch_npu's manual defines them, in plain tensor operations."""

from itertools import pairwise

import torch

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_COMPRESSED_MASK = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def npu_swiglu(self, dim=-1):
    assert self.dtype in _FLOATS
    assert self.numel(), "the manual does not promise that an empty tensor works"
    a, b = self.float().chunk(2, dim)
    return (a * a.sigmoid() * b).to(self.dtype)


def npu_rms_norm(self, gamma, epsilon=1e-6):
    assert self.dtype == gamma.dtype
    assert 2 <= self.dim() <= 8
    reciprocal = (self.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (self.float() * reciprocal * gamma).to(self.dtype), reciprocal


def npu_fusion_attention(
    query,
    key,
    value,
    head_num,
    input_layout,
    *,
    atten_mask=None,
    scale=1.0,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    sparse_mode=0,
):
    assert input_layout == "TND", "the double has no other layout"
    assert query.dtype == key.dtype == value.dtype in _FLOATS
    assert head_num == query.shape[1]
    assert type(actual_seq_qlen) is type(actual_seq_kvlen) is list
    assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key))
    assert len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    assert len(key) <= 2**20
    if atten_mask is not None:
        assert atten_mask.device == query.device
        assert torch.equal(atten_mask.cpu(), _COMPRESSED_MASK)
    key, value = (x.repeat_interleave(head_num // x.shape[1], 1) for x in (key, value))
    spans = zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True)
    mode = None if atten_mask is None else sparse_mode
    outputs = [_attend(query[a:b], key[c:d], value[c:d], scale, mode) for (a, b), (c, d) in spans]
    return torch.cat(outputs), None, None, None, 0, 0, 0


def _attend(q, k, v, scale, mode):
    """Mode 2 is causal from the top left and 3 from the bottom right. With none, all is seen."""
    first_hidden = {None: len(k), 2: 1, 3: len(k) - len(q) + 1}[mode]
    hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(first_hidden).to(q.device)
    scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * scale
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, v.float()).to(q.dtype)
