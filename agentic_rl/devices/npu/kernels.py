"""torch_npu's fused operators and attention. Import this only for a tensor that is on an NPU."""

import functools
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor

from agentic_rl.core.segments import Limits, Round

_UNMASKED, _CAUSAL = 0, 3  # sparse modes
_BY_ROWS, _BY_SUMMED_SIDE, _ONE_RESULT, _COUNTS = 0, 2, 3, 1  # a grouped product's modes
_MASK_SIZE = 2048  # for sequences of any length
_COPIES = 8  # of each softmax statistic


def swiglu(gate_and_up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(gate_and_up, dim=-1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]


def rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch_npu.npu_rotary_mul(x[None], cos[None], sin[None])[0]


class NpuGrouped:
    def __init__(self, counts: list[int], device: torch.device) -> None:
        self._counts = torch.tensor(counts).to(device)

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        return self._multiply(x, matrices, _BY_ROWS)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return self._multiply(left.T, right, _BY_SUMMED_SIDE)

    def _multiply(self, left: Tensor, right: Tensor, grouping: int) -> Tensor:
        return torch_npu.npu_grouped_matmul(
            [left],
            [right],
            group_list=self._counts,
            split_item=_ONE_RESULT,
            group_type=grouping,
            group_list_type=_COUNTS,
        )[0]


class NpuAttention:
    """The attention kernel of an NPU.

    In place of a log-sum-exp it has the softmax's maximum and sum, each [queries, heads, 8].

    They are in that order only with `softmax_layout`; without it, the shape is the same.
    """

    limits = Limits(blocks=1024, tokens=1_000_000)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        output, maximum, total, *_ = torch_npu.npu_fusion_attention(
            q,
            k,
            v,
            head_num=q.shape[1],
            input_layout="TND",
            softmax_layout="TND",
            scale=scale,
            actual_seq_qlen=list(accumulate(call.queries.lengths)),
            actual_seq_kvlen=list(accumulate(call.keys.lengths)),
            atten_mask=_hidden_keys(q.device) if call.is_causal else None,
            sparse_mode=_CAUSAL if call.is_causal else _UNMASKED,
        )
        return output, maximum[..., 0] + total[..., 0].log()

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        q, k, v, output, log_sum_exp, d_output = tensors
        # A weight is exp(score - maximum) / sum, so the log-sum-exp serves as a maximum with sum 1.
        maximum = log_sum_exp[..., None].expand(-1, -1, _COPIES).contiguous()
        return torch_npu.npu_fusion_attention_grad(
            q,
            k,
            v,
            d_output,
            head_num=q.shape[1],
            input_layout="TND",
            softmax_layout="TND",
            softmax_max=maximum,
            softmax_sum=torch.ones_like(maximum),
            attention_in=output,
            scale_value=scale,
            actual_seq_qlen=list(accumulate(call.queries.lengths)),
            actual_seq_kvlen=list(accumulate(call.keys.lengths)),
            atten_mask=_hidden_keys(q.device) if call.is_causal else None,
            sparse_mode=_CAUSAL if call.is_causal else _UNMASKED,
        )[:3]


@functools.cache
def _hidden_keys(device: torch.device) -> Tensor:
    """The mask without which the causal mode is silently ignored."""
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.bool).triu(1).to(device)
