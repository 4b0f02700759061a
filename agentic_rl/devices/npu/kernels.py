"""torch_npu's fused operators. Import this only for a tensor that is on an NPU."""

import torch_npu
from torch import Tensor


def swiglu(gate_and_up: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(gate_and_up, dim=-1)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon=eps)[0]
