"""The products of all a rank's experts at once, with each expert's weight a tensor of its own."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor

_ALIGNMENT = 8  # of a matrix's sides, for the grouped kernels


class GroupedKernel(Protocol):
    """The matrix products of all the experts at once, for rows that are sorted by expert."""

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[rows, n], from [rows, m] and [experts, m, n]."""

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """[experts, m, n], from [rows, m] and [rows, n]. With no rows, an expert's is undefined."""


def grouped_linear(x: Tensor, weights: Sequence[Tensor], counts: list[int]) -> Tensor:
    """Multiplies the first `counts[0]` rows of `x` by the first weight's transpose, and so on.

    Nothing is copied if the weights lie end to end in memory. If their `main_grad`s do too, the
    gradients are added there in one go, and the weights get no `grad`.
    """
    kernel = _kernel_for(x, weights, counts)
    return _GroupedLinear.apply(x, kernel, counts, *weights)


def _kernel_for(x: Tensor, weights: Sequence[Tensor], counts: list[int]) -> GroupedKernel:
    is_aligned = not any(side % _ALIGNMENT for side in weights[0].shape)
    if x.is_cpu or len(weights) == 1 or not is_aligned:  # a CPU has no launches to save
        return OneByOne(counts)
    if x.device.type == "npu":
        from agentic_rl.devices.npu.kernels import NpuGrouped

        return NpuGrouped(counts, x.device)
    return TorchGrouped(counts, x.device)


class OneByOne:
    def __init__(self, counts: list[int]) -> None:
        self._counts = counts

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        pairs = zip(x.split(self._counts), matrices, strict=True)
        parts = [rows @ matrix for rows, matrix in pairs if len(rows)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        result = left.new_empty(len(self._counts), left.shape[1], right.shape[1])
        for own, a, b in zip(
            result, left.split(self._counts), right.split(self._counts), strict=True
        ):
            if len(a):
                own.copy_(a.T @ b)  # `out=` would bypass a CPU's faster product
        return result


class TorchGrouped:
    def __init__(self, counts: list[int], device: torch.device) -> None:
        self._ends = torch.tensor(list(accumulate(counts)), dtype=torch.int32).to(device)

    def product(self, x: Tensor, matrices: Tensor) -> Tensor:
        return torch._grouped_mm(x, matrices, self._ends)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return torch._grouped_mm(left.T, right, self._ends)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, kernel: GroupedKernel, counts: list[int], *weights: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.kernel, ctx.counts, ctx.weights = kernel, counts, weights
        if not len(x):
            return x.new_empty(0, len(weights[0]))
        return kernel.product(x, _stacked(weights).mT)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weights, d_output = ctx.saved_tensors, ctx.weights, d_output.contiguous()
        d_weights: Sequence[Tensor | None] = [None] * len(weights)
        if not len(x):
            return torch.empty_like(x), None, None, *d_weights
        if any(ctx.needs_input_grad[3:]):
            d_weights = _added_or_apart(_outer(ctx.kernel, ctx.counts, d_output, x), weights)
        return ctx.kernel.product(d_output, _stacked(weights)), None, None, *d_weights


def _outer(kernel: GroupedKernel, counts: list[int], left: Tensor, right: Tensor) -> Tensor:
    result = kernel.outer(left, right)
    if idle := [expert for expert, count in enumerate(counts) if not count]:
        result.index_fill_(0, torch.tensor(idle).to(result.device), 0)
    return result


def _added_or_apart(gradients: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor | None]:
    totals = [weight.main_grad for weight in weights if hasattr(weight, "main_grad")]
    if len(totals) < len(weights) or not _lie_end_to_end(totals):
        return gradients.unbind()
    _stacked(totals).add_(gradients)
    return [None] * len(weights)


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    if not _lie_end_to_end(tensors):
        return torch.stack(list(tensors))
    first = tensors[0]
    return first.as_strided((len(tensors), *first.shape), (first.numel(), *first.stride()))


def _lie_end_to_end(tensors: Sequence[Tensor]) -> bool:
    return all(
        b.untyped_storage() is a.untyped_storage()
        and b.storage_offset() == a.storage_offset() + a.numel()
        for a, b in pairwise(tensors)
    )
