"""The CPU's attention kernel, which takes one block at a time."""

import torch
from torch import Tensor

from agentic_rl.core.segments import Limits, Round

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class CpuAttention:
    limits = Limits(blocks=1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        results = _FORWARD(*_by_head(q, k, v), is_causal=call.is_causal, scale=scale)
        output, log_sum_exp = _by_token(*results)
        return output, log_sum_exp

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        *saved, d_output = _by_head(*tensors)
        return _by_token(*_BACKWARD(d_output, *saved, 0.0, call.is_causal, scale=scale))


def _by_head(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(0, 1)[None] for x in tensors)


def _by_token(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[0].transpose(0, 1) for x in tensors)
