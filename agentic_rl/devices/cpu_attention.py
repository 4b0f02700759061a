"""Forest attention on a CPU, which reads a shared prefix once and keeps no copy of it.

Each block of scores goes through the stock kernel by itself, and their log-sum-exps join them.
"""

from typing import Any

import torch
from torch import Tensor

from agentic_rl.core.segments import Segments

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def attend(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
    return _InBlocks.apply(query, key, value, segments, scale)


class _InBlocks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float) -> Any:
        output = q.new_empty(q.shape, dtype=torch.float32)
        log_total = output.new_empty(q.shape[:2])
        for rows, keys, is_causal in segments.blocks:
            inputs = _by_head(q[rows], k.index_select(0, keys), v.index_select(0, keys))
            part, own = _by_token(*_FORWARD(*inputs, is_causal=is_causal, scale=scale))
            if is_causal:
                output[rows], log_total[rows] = part, own
            else:
                output[rows].lerp_(part.float(), (own - log_total[rows]).sigmoid_()[..., None])
                log_total[rows] = torch.logaddexp(log_total[rows], own)
        output = output.to(q.dtype)
        if any(ctx.needs_input_grad):  # as a view, `v` would keep the whole fused product alive
            ctx.save_for_backward(q, k, v.contiguous(), output, log_total)
        ctx.blocks, ctx.scale = segments.blocks, scale
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        """Given the whole row's output and total, the kernel gives a block's exact share."""
        q, k, v, output, log_total = ctx.saved_tensors
        d_q, d_k, d_v = (x.new_zeros(x.shape, dtype=torch.float32) for x in (q, k, v))
        for rows, keys, is_causal in ctx.blocks:
            inputs = (q[rows], k.index_select(0, keys), v.index_select(0, keys))
            tensors = _by_head(d_output[rows], *inputs, output[rows], log_total[rows])
            parts = _by_token(*_BACKWARD(*tensors, 0.0, is_causal, scale=ctx.scale))
            d_q[rows].add_(parts[0])
            d_k.index_add_(0, keys, parts[1].float())
            d_v.index_add_(0, keys, parts[2].float())
        return d_q.to(q.dtype), d_k.to(k.dtype), d_v.to(v.dtype), None, None


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """The kernel takes a last stride of 1 for granted."""
    dense = (x if x.stride(-1) == 1 else x.contiguous() for x in tensors)
    return [x.transpose(0, 1)[None] for x in dense]


def _by_token(*tensors: Tensor) -> list[Tensor]:
    return [x[0].transpose(0, 1) for x in tensors]
