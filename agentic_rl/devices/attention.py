"""Attention over a prefix forest, on each device's stock kernel."""

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from agentic_rl.core.segments import Segments
from agentic_rl.devices import cpu_attention

# Each segment has its own copy of its ancestors' keys. Past this many keys per token the copies
# would rival a layer's other activations, so the backward pass makes them again.
_MAX_KEPT_KEYS_PER_TOKEN = 8


def forest_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    """Inputs and result are [tokens, heads, head size]; keys and values may have fewer heads."""
    if query.is_cpu:
        return cpu_attention.attend(query, key, value, segments, scale)
    return _on_accelerator(query, key, value, segments, scale)


def _on_accelerator(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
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
    parts = zip(queries, keys, values, strict=True)
    return torch.cat([_bottom_right_causal(*part, scale) for part in parts])


def _bottom_right_causal(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """CUDA's two fused kernels know this mask by name, but only one of them groups heads."""
    q, k, v = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value))
    copies = q.shape[1] // k.shape[1]
    k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
    mask = causal_lower_right(q.shape[2], k.shape[2])
    return scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).squeeze(0)
