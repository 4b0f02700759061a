"""From this import on, CUDA's names mean the NPU."""

import functools
import warnings

import torch
import torch._dynamo  # which reads these names once, and must see the originals
import torch.utils._device

from torch_npu import npu

torch.utils._device._device_constructors()  # cached, so that `with torch.device(...)` still works
warnings.filterwarnings("once")
warnings.warn("torch.cuda is now torch.npu", ImportWarning, stacklevel=1)


def _on_npu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "npu"
        return factory(*args, **kwargs)

    return make


for name in vars(npu).keys() & set(torch.cuda.__all__) - {"memory"}:
    setattr(torch.cuda, name, getattr(npu, name))
for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
    setattr(torch, name, _on_npu(getattr(torch, name)))
torch.Tensor.cuda, torch.Tensor.is_cuda = torch.Tensor.npu, torch.Tensor.is_npu
