"""A double of torch_npu. It refuses what would fail, or be silently wrong, on an NPU."""

import torch

from torch_npu import npu
from torch_npu._C import _distributed_c10d
from torch_npu.operators import (  # noqa: F401
    npu_fusion_attention,
    npu_fusion_attention_grad,
    npu_grouped_matmul,
    npu_rms_norm,
    npu_rotary_mul,
    npu_swiglu,
)
from torch_npu.sharing import reduce_tensor

torch.utils.rename_privateuse1_backend("npu")
torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
torch.multiprocessing.reductions.reduce_tensor = reduce_tensor
torch.Tensor.record_stream = lambda tensor, stream: None
_distributed_c10d.register()
unsupported_dtype = []  # the real MindSpeed reads it


def _autoload():
    """Torch's entry point, which has done its work by importing this."""
