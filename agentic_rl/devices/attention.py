"""Attention over a prefix forest, on PyTorch's stock kernel."""

import torch
from torch import Tensor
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
    queries = query.split(segments.query_lengths)
    keys = key.index_select(0, segments.key_index).split(segments.key_lengths)
    values = value.index_select(0, segments.key_index).split(segments.key_lengths)
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        visible = len(k) - len(q)
        for chunk in q.split(_QUERY_CHUNK) if visible else [q]:
            visible += len(chunk)
            outputs.append(_bottom_right_causal(chunk, k[:visible], v[:visible], scale))
    return torch.cat(outputs)


def _bottom_right_causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    if len(query) == len(key):
        return _sdpa(query, key, value, None, scale)
    # With the queries reversed, entry (i, j) of the mask depends only on i + j. The mask is then
    # a strided view of one vector, and its memory is not quadratic.
    line = query.new_zeros(len(query) + len(key))
    line[len(key) :] = -torch.inf
    mask = line.as_strided((len(query), len(key)), (1, 1))
    return _sdpa(query.flip(0), key, value, mask, scale).flip(0)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value))
    output = scaled_dot_product_attention(
        q, k, v, attn_mask=mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output.transpose(1, 2).squeeze(0)
