"""Attention over a prefix forest, on each device's stock kernel."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from agentic_rl.core.segments import Segments

# The kernel computes masked scores too, so a long segment goes in chunks with only their keys.
_QUERY_CHUNK = 512
# Each segment has its own copy of its ancestors' keys. Past this many keys per token the copies
# would rival a layer's other activations, so the backward pass makes them again.
_MAX_KEPT_KEYS_PER_TOKEN = 8


def forest_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    """Inputs and result are [tokens, heads, head size]; keys and values may have fewer heads."""
    if query.requires_grad and len(segments.key_index) > _MAX_KEPT_KEYS_PER_TOKEN * len(query):
        return checkpoint(_attend, query, key, value, segments, scale, use_reentrant=False)
    return _attend(query, key, value, segments, scale)


def _attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
    if query.device.type == "npu":
        from agentic_rl.devices.npu import kernels

        return kernels.attend(query, key, value, segments, scale)
    queries = query.split(segments.query_lengths)
    keys, values = key.split(segments.key_lengths), value.split(segments.key_lengths)
    chunks = (c for whole in zip(queries, keys, values, strict=True) for c in _in_chunks(*whole))
    return torch.cat([_bottom_right_causal(*chunk, scale) for chunk in chunks])


def _in_chunks(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    visible = len(k) - len(q)
    if not visible or len(q) <= _QUERY_CHUNK:
        yield q, k, v  # unsliced: even a whole slice costs the backward pass a copy
        return
    for chunk in q.split(_QUERY_CHUNK):
        visible += len(chunk)
        yield chunk, k[:visible], v[:visible]


def _bottom_right_causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value))
    return _KERNELS[query.device.type](q, k, v, scale).transpose(1, 2).squeeze(0)


def _on_cpu(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    queries, keys = q.shape[2], k.shape[2]
    if queries == keys:
        return scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True)
    # With the queries reversed, entry (i, j) of the mask depends only on i + j. The mask is then
    # a strided view of one vector, and its memory is not quadratic.
    line = q.new_zeros(queries + keys)
    line[keys:] = -torch.inf
    mask = line.as_strided((queries, keys), (1, 1))
    return scaled_dot_product_attention(q.flip(2), k, v, mask, scale=scale, enable_gqa=True).flip(2)


def _on_cuda(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Both fused kernels know this mask by name, but only one of them groups heads."""
    copies = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
    mask = causal_lower_right(q.shape[2], k.shape[2])
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


_KERNELS = {"cpu": _on_cpu, "cuda": _on_cuda}
