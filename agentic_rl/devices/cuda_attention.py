"""The two variable-length attention kernels that torch has for CUDA."""

import math

import torch
from torch import Tensor

from agentic_rl.core.segments import Limits, Packed, Round

HEAD_SIZE_MULTIPLE = 8
_MAX_BLOCKS = 65_535  # of a CUDA grid, in the dimension that counts sequences
_NO_DROPOUT = 0.0
_aten = torch.ops.aten


def kernel_for(dtype: torch.dtype, head_size: int) -> "FlashAttention | EfficientAttention":
    # Between 192 and 256, some GPUs have no flash backward pass.
    is_flash = dtype in (torch.bfloat16, torch.float16) and (head_size <= 192 or head_size == 256)
    return FlashAttention() if is_flash else EfficientAttention()


class FlashAttention:
    """FlashAttention 2. It groups heads itself, and its log-sum-exp is [heads, queries]."""

    limits = Limits(_MAX_BLOCKS)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        output, log_sum_exp, *_ = _aten._flash_attention_forward(
            q, k, v, *self._layout(call), return_debug_mask=False, scale=scale
        )
        return output, log_sum_exp.T

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        q, k, v, output, log_sum_exp, d_output = tensors
        saved = q, k, v, output, log_sum_exp.T.contiguous()  # the kernel ignores its strides
        seed = q.new_empty(2, dtype=torch.uint64)  # read only for dropout
        return _aten._flash_attention_backward(
            d_output, *saved, *self._layout(call), seed, seed, scale=scale
        )

    def _layout(self, call: Round) -> tuple[Tensor, Tensor, int, int, float, bool]:
        queries, keys, is_causal = call
        # Told of single queries, it takes a path for decoding, with another log-sum-exp layout.
        longest = max(2, *queries.lengths), max(keys.lengths)
        return queries.offsets, keys.offsets, *longest, _NO_DROPOUT, is_causal


class EfficientAttention:
    """The memory-efficient kernel, for float32 and for the head sizes that flash refuses.

    It cannot group heads, so each of a key head's query heads goes through a launch of its own.
    Its log-sum-exp is [blocks, heads, longest block], and its workspace is padded likewise.
    """

    limits = Limits(_MAX_BLOCKS, padding=2)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        output = q.new_empty(q.shape)
        log_sum_exp = q.new_empty(q.shape[:2], dtype=torch.float32)
        blocks, places = _padded_places(call.queries)
        for heads in _one_head_per_key(q, k):
            part, padded, *_ = _aten._efficient_attention_forward(
                *(x[None] for x in (q[:, heads], k, v)),
                None,  # no bias
                *self._layout(call),
                _NO_DROPOUT,
                custom_mask_type=int(call.is_causal),
                compute_log_sumexp=True,
                scale=scale,
            )
            output[:, heads], log_sum_exp[:, heads] = part[0], padded[blocks, :, places]
        return output, log_sum_exp

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        q, k, v, output, log_sum_exp, d_output = tensors
        d_q = torch.empty_like(q)
        d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (k, v))
        lengths, (blocks, places) = call.queries.lengths, _padded_places(call.queries)
        shape = len(lengths), k.shape[1], math.ceil(max(lengths) / 32) * 32
        padded = log_sum_exp.new_full(shape, math.inf)  # as the forward kernel pads it
        seed = q.new_empty((), dtype=torch.int64)  # read only for dropout
        for heads in _one_head_per_key(q, k):
            padded[blocks, :, places] = log_sum_exp[:, heads]
            parts = _aten._efficient_attention_backward(
                *(x[None] for x in (d_output[:, heads], q[:, heads], k, v)),
                None,  # no bias
                output[None, :, heads].contiguous(),  # the kernel ignores its stride over tokens
                *self._layout(call),
                padded,
                _NO_DROPOUT,
                seed,
                seed,
                custom_mask_type=int(call.is_causal),
                bias_requires_grad=False,
                scale=None if q.is_meta else scale,  # torch's meta function fails if given one
            )
            d_q[:, heads] = parts[0][0]
            d_k += parts[1][0]
            d_v += parts[2][0]
        return d_q, d_k, d_v

    def _layout(self, call: Round) -> tuple[Tensor, Tensor, int, int]:
        queries, keys, _ = call
        return queries.offsets, keys.offsets, max(queries.lengths), max(keys.lengths)


def _one_head_per_key(q: Tensor, k: Tensor) -> list[slice]:
    group = q.shape[1] // k.shape[1]
    return [slice(member, None, group) for member in range(group)]


def _padded_places(queries: Packed) -> tuple[Tensor, Tensor]:
    """Each query's block, and its place in that block."""
    offsets = queries.offsets.long()
    numbers = torch.arange(len(queries.tokens), device=offsets.device)
    blocks = torch.searchsorted(offsets, numbers, right=True) - 1
    return blocks, numbers - offsets[blocks]
