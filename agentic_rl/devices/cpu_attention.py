"""The CPU's attention kernels, which take one block at a time.

torch's fused kernel multiplies with MKL, and so takes twice as long there on a long block.
Only a tile of queries has scores at a time, so memory stays linear in the keys.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from agentic_rl.core.segments import Limits, Round
from agentic_rl.devices import cpu_matmul

_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_LEAST_TILED_SCORES = 2**19  # for a head; fewer do not repay the kernels that oneDNN compiles
_TILE = 256  # queries
# Scores are in base 2, as `exp` is also MKL's, and `exp2` is four times as fast.
_LN_2 = math.log(2)


class CpuAttention:
    limits = Limits(blocks=1)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, call: Round, scale: float
    ) -> tuple[Tensor, Tensor]:
        if _suits_tiles(q, k):
            return tiled_forward(q, k, v, call.is_causal, scale)
        results = _FORWARD(*_by_head(q, k, v), is_causal=call.is_causal, scale=scale)
        output, log_sum_exp = _by_token(*results)
        return output, log_sum_exp

    def backward(self, *tensors: Tensor, call: Round, scale: float) -> tuple[Tensor, ...]:
        if _suits_tiles(*tensors[:2]):
            return tiled_backward(*tensors, is_causal=call.is_causal, scale=scale)
        *saved, d_output = _by_head(*tensors)
        return _by_token(*_BACKWARD(d_output, *saved, 0.0, call.is_causal, scale=scale))


def _suits_tiles(q: Tensor, k: Tensor) -> bool:
    is_large = len(q) * len(k) >= _LEAST_TILED_SCORES
    return is_large and q.dtype == torch.float32 and cpu_matmul.uses_onednn()


def _by_head(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x.transpose(0, 1)[None] for x in tensors)


def _by_token(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(x[0].transpose(0, 1) for x in tensors)


def tiled_forward(
    q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The output [queries, heads, head size], and the scores' log-sum-exp [queries, heads]."""
    output, log_sum_exp = q.new_empty(q.shape), q.new_empty(q.shape[:2])
    for head in range(k.shape[1]):
        values = v[:, head].contiguous()
        for tile, _, scores in _tiles(q, k, head, is_causal, scale):
            largest = scores.amax(1, keepdim=True)
            total = scores.sub_(largest).exp2_().sum(1, keepdim=True)
            output[tile] = (scores @ values[: scores.shape[1]]).div_(total).view_as(output[tile])
            log_sum_exp[tile] = (largest * _LN_2 + total.log()).view_as(log_sum_exp[tile])
    return output, log_sum_exp


def tiled_backward(
    *tensors: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, from q, k, v, output, log-sum-exp and output's gradient."""
    q, k, v, output, log_sum_exp, d_output = tensors
    mean = (d_output * output).sum(2)  # of the probabilities' gradients, weighted by them
    # [heads, head size, keys], so that no product has to transpose the scores.
    d_q, (d_k, d_v) = q.new_empty(q.shape), k.new_zeros(2, *k.shape[1:], len(k))
    for head in range(k.shape[1]):
        keys, values = k[:, head].contiguous(), v[:, head].contiguous()
        for tile, queries, scores in _tiles(q, k, head, is_causal, scale):
            seen, d_own = scores.shape[1], d_output[tile].flatten(0, 1)
            probabilities = scores.sub_(log_sum_exp[tile].reshape(-1, 1) / _LN_2).exp2_()
            d_scores = (d_own @ values[:seen].T).sub_(mean[tile].reshape(-1, 1)).mul_(probabilities)
            d_q[tile] = (d_scores @ keys[:seen]).mul_(scale).view_as(d_q[tile])
            d_k[head, :, :seen] += queries.T @ d_scores
            d_v[head, :, :seen] += d_own.T @ probabilities
    return d_q, d_k.permute(2, 0, 1), d_v.permute(2, 0, 1)


def _tiles(
    q: Tensor, k: Tensor, head: int, is_causal: bool, scale: float
) -> Iterator[tuple[tuple[slice, slice], Tensor, Tensor]]:
    """For one key head: each tile's place in `q`, its scaled queries as rows, and their scores."""
    group, keys = q.shape[1] // k.shape[1], k[:, head].contiguous()
    later = torch.full((_TILE, _TILE), -torch.inf).triu(1).repeat_interleave(group, 0)
    for start in range(0, len(q), _TILE):
        stop = min(start + _TILE, len(q))
        tile = slice(start, stop), slice(head * group, (head + 1) * group)
        queries = (q[tile] * scale).flatten(0, 1)
        scores = (queries / _LN_2) @ keys[: stop if is_causal else None].T
        if is_causal:
            scores[:, start:] += later[: len(scores), : stop - start]
        yield tile, queries, scores
