"""A layer's element-wise operations, keeping only their inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def swiglu(gate_and_up: Tensor) -> Tensor:
    if gate_and_up.device.type == "npu" and len(gate_and_up):  # a rank's experts may get no token
        from agentic_rl.devices.npu import kernels

        return kernels.swiglu(gate_and_up)
    return _SwiGLU.apply(gate_and_up)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.device.type == "npu":
        from agentic_rl.devices.npu import kernels

        return kernels.rms_norm(x, weight, eps)
    if x.is_cuda:  # torch fuses it only there
        return torch.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary embedding of [tokens, heads, size], in as many leading channels as `cos` has.

    `cos` and `sin` are [tokens, 1, channels]. Each channel turns with the one half of them away.
    """
    return _Rotation.apply(x, cos, sin)


class _Rotation(torch.autograd.Function):
    """The rotary embedding. Its gradient is the opposite rotation, which needs no input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(d_output, cos, -sin), None, None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    if (size := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([_rotated(x[..., :size], cos, sin), x[..., size:]], dim=-1)
    if x.device.type == "npu":
        from agentic_rl.devices.npu import kernels

        return kernels.rotated(x, cos, sin)
    output, half = x * cos, size // 2
    output[..., :half].addcmul_(x[..., half:], sin[..., :half], value=-1)
    output[..., half:].addcmul_(x[..., :half], sin[..., half:])
    return output


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        gate, up = gate_and_up.chunk(2, dim=-1)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> Tensor:
        (gate_and_up,) = ctx.saved_tensors
        gate, up = gate_and_up.chunk(2, dim=-1)
        d_input = torch.empty_like(gate_and_up)
        d_gate, d_up = d_input.chunk(2, dim=-1)
        torch.mul(d_output, up, out=d_gate)
        torch.ops.aten.silu_backward.grad_input(d_gate, gate, grad_input=d_gate)
        torch.mul(d_output, silu(gate), out=d_up)
        return d_input


class _RMSNorm(torch.autograd.Function):
    """Normalises in float32 and scales in the input's type, as transformers does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale: Tensor = torch.rsqrt(norm.square() / x.shape[-1] + eps)
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        unit = x * scale
        product = d_output * unit
        along_unit = (product @ weight.float()).unsqueeze(-1) / x.shape[-1]
        d_x = unit.mul_(-along_unit).addcmul_(d_output, weight).mul_(scale)
        return d_x.to(x.dtype), product.flatten(0, -2).sum(0).to(weight.dtype), None
