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


def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    assert rotary_mode == "half"
    assert self.dtype == r1.dtype == r2.dtype in _FLOATS
    batch, length, heads, size = self.shape
    assert r1.shape == r2.shape == (1, length, 1, size)
    assert max(batch, heads) < 1000
    assert size < 896
    first, second = self.float().unflatten(-1, (2, -1)).unbind(-2)
    return (self.float() * r1 + torch.cat([-second, first], -1) * r2).to(self.dtype)


def npu_grouped_matmul(x, weight, *, group_list, split_item, group_type, group_list_type):
    [left], [right], counts = x, weight, group_list.tolist()
    assert (split_item, group_list_type) in ((2, 1), (3, 1)), "the double has no other mode"
    assert left.dtype == right.dtype in _FLOATS
    assert (group_list.dtype, group_list.device) == (torch.int64, left.device)
    assert 1 < len(counts) <= 1024
    assert left.numel()
    assert right.is_contiguous() or right.mT.is_contiguous()
    if group_type == 0:
        assert left.is_contiguous()
        return [
            torch.cat([a @ b for a, b in zip(left.split(counts), right, strict=True) if len(a)])
        ]
    assert group_type == 2
    assert left.T.is_contiguous()
    assert right.is_contiguous()
    unwritten = left.new_full((len(left), right.shape[1]), torch.nan)  # nothing promises zeros
    pairs = zip(left.split(counts, 1), right.split(counts), strict=True)
    return [torch.stack([a @ b if len(b) else unwritten for a, b in pairs])]


def npu_fusion_attention(query, key, value, head_num, input_layout, *, scale=1.0, **options):
    outputs, maxima, sums = [], [], []
    for _, _, scores, values in _sequences(
        query, key, value, head_num, input_layout, scale, **options
    ):
        maximum = scores.amax(-1, keepdim=True)
        maxima.append(maximum)
        sums.append((scores - maximum).exp().sum(-1, keepdim=True))
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values))
    statistics = (_stored(x, options.get("softmax_layout")) for x in (maxima, sums))
    return torch.cat(outputs).to(query.dtype), *statistics, None, 0, 0, 0


def npu_fusion_attention_grad(
    query,
    key,
    value,
    dy,
    head_num,
    input_layout,
    *,
    softmax_max,
    softmax_sum,
    attention_in,
    scale_value=1.0,
    **options,
):
    """It trusts the statistics and the output that it is given, as ring attention needs."""
    assert dy.dtype == attention_in.dtype == query.dtype
    assert dy.shape == attention_in.shape == query.shape
    for x in (softmax_max, softmax_sum):
        assert (x.shape, x.dtype) == ((len(query), head_num, 8), torch.float32)
        assert x.is_contiguous()
        assert torch.equal(x, x[..., :1].expand_as(x))
    group, gradients = head_num // key.shape[1], []
    sequences = _sequences(query, key, value, head_num, input_layout, scale_value, **options)
    for rows, keys, scores, values in sequences:
        maximum, total = (
            _loaded(x[rows], options.get("softmax_layout")) for x in (softmax_max, softmax_sum)
        )
        weights, d_output = (scores - maximum).exp() / total, dy[rows].float()
        mean = (d_output * attention_in[rows].float()).sum(-1).T[..., None]
        d_scores = weights * (torch.einsum("qhd,khd->hqk", d_output, values) - mean) * scale_value
        d_q = torch.einsum("hqk,khd->qhd", d_scores, keys)
        d_k = torch.einsum("hqk,qhd->khd", d_scores, query[rows].float())
        d_v = torch.einsum("hqk,qhd->khd", weights, d_output)
        gradients.append((d_q, *(x.unflatten(1, (-1, group)).sum(2) for x in (d_k, d_v))))
    return *(torch.cat(x).to(query.dtype) for x in zip(*gradients, strict=True)), None, None


def _stored(sequences, layout):
    """From [heads, queries, 1] each. By default heads stay first in memory, whatever the shape."""
    ordered = (x.transpose(0, 1) if layout == "TND" else x for x in sequences)
    stored = torch.cat([x.reshape(-1, len(sequences[0]), 1) for x in ordered])
    return stored.expand(-1, -1, 8).contiguous()


def _loaded(stored, layout):
    queries, heads, _ = stored.shape
    first = stored[..., :1]
    return first.transpose(0, 1) if layout == "TND" else first.reshape(heads, queries, 1)


def _sequences(
    query,
    key,
    value,
    head_num,
    input_layout,
    scale,
    *,
    actual_seq_qlen,
    actual_seq_kvlen,
    atten_mask=None,
    sparse_mode=0,
    softmax_layout="",
):
    """Each one's query rows, keys, masked scores [heads, queries, keys] and values."""
    assert input_layout == "TND", "the double has no other layout"
    assert softmax_layout in ("", "TND")
    assert query.dtype == key.dtype == value.dtype in _FLOATS
    assert head_num == query.shape[1] <= 256
    assert type(actual_seq_qlen) is type(actual_seq_kvlen) is list
    assert (actual_seq_qlen[-1], actual_seq_kvlen[-1]) == (len(query), len(key))
    assert len(actual_seq_qlen) == len(actual_seq_kvlen) <= 1024
    assert max(len(query), len(key)) <= 2**20
    if atten_mask is not None:
        assert atten_mask.device == query.device
        assert torch.equal(atten_mask.cpu(), _COMPRESSED_MASK)
    key, value = (x.float().repeat_interleave(head_num // x.shape[1], 1) for x in (key, value))
    spans = zip(pairwise([0, *actual_seq_qlen]), pairwise([0, *actual_seq_kvlen]), strict=True)
    for (a, b), (c, d) in spans:
        q, k = query[a:b].float(), key[c:d]
        # Mode 2 is causal from the top left and 3 from the bottom right. With no mask, all is seen.
        first_hidden = len(k) if atten_mask is None else {2: 1, 3: len(k) - len(q) + 1}[sparse_mode]
        hidden = torch.ones(len(q), len(k), dtype=torch.bool).triu(first_hidden).to(q.device)
        scores = torch.einsum("qhd,khd->hqk", q, k) * scale
        yield slice(a, b), k, scores.masked_fill(hidden, -torch.inf), value[c:d]
