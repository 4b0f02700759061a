"""The CPU's attention kernel, which takes one block at a time."""

import torch
from torch import Tensor

from agentic_rl.core.segments import Limits, Round
from agentic_rl.devices import cpu_matmul, cpu_tiled_attention

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LEAST_TILED_SCORES = 2**19  # for a head; fewer do not repay the kernels that oneDNN compiles


class CpuAttention:
    limits = Limits(blocks=1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        if _suits_tiles(q, k):
            return cpu_tiled_attention.forward(q, k, v, call.is_causal, scale)
        results = _FORWARD(*_by_head(q, k, v), is_causal=call.is_causal, scale=scale)
        output, log_sum_exp = _by_token(*results)
        return output, log_sum_exp

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        if _suits_tiles(*tensors[:2]):
            return cpu_tiled_attention.backward(*tensors, is_causal=call.is_causal, scale=scale)
        *saved, d_output = _by_head(*tensors)
        return _by_token(*_BACKWARD(d_output, *saved, 0.0, call.is_causal, scale=scale))


def _suits_tiles(q: Tensor, k: Tensor) -> bool:
    is_large = len(q) * len(k) >= _LEAST_TILED_SCORES
    return is_large and q.dtype == torch.float32 and cpu_matmul.uses_onednn()


def _by_head(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(0, 1)[None] for x in tensors)


def _by_token(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[0].transpose(0, 1) for x in tensors)
