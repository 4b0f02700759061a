"""Attention over a prefix forest, on each device's stock kernel.

The kernel computes one round of blocks at a time, and log-sum-exps join the results in float32.
A shared prefix is never copied for its descendants, so memory is linear in the forest's tokens.
"""

from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from agentic_rl.core.segments import Limits, Packed, Round, Segments
from agentic_rl.devices import cuda_attention
from agentic_rl.devices.cpu_attention import CpuAttention


class Kernel(Protocol):
    """Attention within each block of a call. Its tensors hold only the call's queries or keys."""

    limits: Limits

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        """The output [queries, heads, head size], and the scores' log-sum-exp [queries, heads]."""

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        """The gradients of q, k and v, from q, k, v, output, log-sum-exp and output's gradient.

        Given the output and log-sum-exp over all of a query's keys, this is the call's exact share.
        """


def forest_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Tensor:
    """Inputs and result are [tokens, heads, head size]; keys and values may have fewer heads."""
    if missing := key.shape[-1] - (size := value.shape[-1]):  # the kernels take one size for all
        return forest_attention(query, key, pad(value, (0, missing)), segments, scale)[..., :size]
    if query.is_cpu:
        return _Attention.apply(query, key, value, segments, scale, CpuAttention())
    if query.device.type == "npu":
        from agentic_rl.devices.npu.kernels import NpuAttention

        return _Attention.apply(query, key, value, segments, scale, NpuAttention())
    return _on_cuda(query, key, value, segments, scale)


def _on_cuda(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    size = query.shape[-1]
    if missing := -size % cuda_attention.HEAD_SIZE_MULTIPLE:
        q, k, v = (pad(x, (0, missing)) for x in (query, key, value))
        return _on_cuda(q, k, v, segments, scale)[..., :size]
    kernel = cuda_attention.kernel_for(query.dtype, size)
    return _Attention.apply(query, key, value, segments, scale, kernel)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float, kernel: Kernel
    ) -> Tensor:
        # The kernels take a last stride of 1 for granted.
        q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
        if any(ctx.needs_input_grad):  # as a view, `v` would keep the whole fused product alive
            v = v.contiguous()
        calls = segments.calls(kernel.limits)
        output, log_sum_exp = _forward(kernel, calls, scale, q, k, v)
        ctx.save_for_backward(q, k, v, output, log_sum_exp)
        ctx.kernel, ctx.calls, ctx.scale = kernel, calls, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        tensors = (*ctx.saved_tensors, d_output.contiguous())
        return *_backward(ctx.kernel, ctx.calls, ctx.scale, *tensors), None, None, None


def _forward(
    kernel: Kernel, calls: list[Round], scale: float, q: Tensor, k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    def attend(call: Round) -> tuple[Tensor, Tensor]:
        inputs = _take(q, call.queries), _take(k, call.keys), _take(v, call.keys)
        return kernel.forward(*inputs, call, scale)

    if len(calls) == 1:
        return attend(calls[0])
    output = q.new_empty(q.shape, dtype=torch.float32)
    log_sum_exp = output.new_empty(q.shape[:2])
    for call in calls:
        _join(output, log_sum_exp, call, *attend(call))
    return output.to(q.dtype), log_sum_exp


def _join(output: Tensor, log_sum_exp: Tensor, call: Round, part: Tensor, own: Tensor) -> None:
    """Adds a call's results to those so far. Each query's first call is its causal one."""
    rows = call.queries
    if call.is_causal:
        output[rows.index], log_sum_exp[rows.index] = part, own
        return
    before = _take(log_sum_exp, rows)
    joined = _take(output, rows).lerp_(part.float(), (own - before).sigmoid_()[..., None])
    if isinstance(rows.index, Tensor):
        output.index_copy_(0, rows.index, joined)
    log_sum_exp[rows.index] = torch.logaddexp(before, own)


def _backward(
    kernel: Kernel, calls: list[Round], scale: float, *tensors: Tensor
) -> tuple[Tensor, ...]:
    q, k, v, *results = tensors

    def differentiate(call: Round) -> tuple[Tensor, ...]:
        inputs = _take(q, call.queries), _take(k, call.keys), _take(v, call.keys)
        taken = (_take(x, call.queries) for x in results)
        return kernel.backward(*inputs, *taken, call=call, scale=scale)

    if len(calls) == 1:
        return differentiate(calls[0])
    totals = [x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v)]
    for call in calls:
        _accumulate(totals, call, differentiate(call))
    return tuple(total.to(q.dtype) for total in totals)


def _accumulate(totals: list[Tensor], call: Round, parts: tuple[Tensor, ...]) -> None:
    for total, rows, part in zip(totals, (call.queries, call.keys, call.keys), parts, strict=True):
        if isinstance(rows.index, slice):
            total[rows.index].add_(part)
        else:
            total.index_add_(0, rows.index, part.float())


def _take(x: Tensor, rows: Packed) -> Tensor:
    return x[rows.index] if isinstance(rows.index, slice) else x.index_select(0, rows.index)
