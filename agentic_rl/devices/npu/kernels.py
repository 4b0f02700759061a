"""torch_npu's fused operators. Import this only for a tensor that is on an NPU."""

import functools
from collections.abc import Iterator
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from agentic_rl.core.segments import Segments

_MAX_SEGMENTS, _MAX_KEYS = 1024, 1_000_000  # in one call
_BOTTOM_RIGHT_CAUSAL = 3
_MASK_SIZE = 2048  # for sequences of any length


def swiglu(gate_and_up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(gate_and_up, dim=-1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    """`key` and `value` hold each segment's in turn, with its ancestors'."""
    calls = list(_calls(segments))
    if len(calls) == 1:  # even a whole slice costs the backward pass a copy
        return _fused_attention(query, key, value, *calls[0], scale)
    queries = query.split([sum(lengths) for lengths, _ in calls])
    keys, values = (x.split([sum(lengths) for _, lengths in calls]) for x in (key, value))
    parts = zip(queries, keys, values, calls, strict=True)
    return torch.cat([_fused_attention(q, k, v, *lengths, scale) for q, k, v, lengths in parts])


def _calls(segments: Segments) -> Iterator[tuple[list[int], list[int]]]:
    """Query and key lengths, in runs that are within the operator's limits."""
    first, keys = 0, 0
    for index, length in enumerate(segments.key_lengths):
        if index - first == _MAX_SEGMENTS or keys + length > _MAX_KEYS:
            yield segments.query_lengths[first:index], segments.key_lengths[first:index]
            first, keys = index, 0
        keys += length
    yield segments.query_lengths[first:], segments.key_lengths[first:]


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, query_lengths: list[int], key_lengths: list[int], scale: float
) -> Tensor:
    return torch_npu.npu_fusion_attention(
        q,
        k,
        v,
        head_num=q.shape[1],
        input_layout="TND",
        atten_mask=_hidden_keys(q.device),  # without it, the mode is silently ignored
        scale=scale,
        actual_seq_qlen=list(accumulate(query_lengths)),
        actual_seq_kvlen=list(accumulate(key_lengths)),
        sparse_mode=_BOTTOM_RIGHT_CAUSAL,
    )[0]


@functools.cache
def _hidden_keys(device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a backward pass may need it later
        return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(device)
