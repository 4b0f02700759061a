"""The allocator of device.cpp."""

import ctypes
import os

import torch

_LIBRARY = ctypes.CDLL(os.environ["NPU_DOUBLE_LIBRARY"])
_HEADER_BYTES = 64


def _set_allocator_settings(settings):
    flag = ctypes.c_bool.in_dll(_LIBRARY, "expandable_segments")
    flag.value = "expandable_segments:True" in settings


def memory_allocated():
    return ctypes.c_int64.in_dll(_LIBRARY, "allocated_bytes").value


def is_expandable(tensor):
    return ctypes.c_bool.from_address(tensor.untyped_storage().data_ptr() - _HEADER_BYTES).value


def on_host(tensor):
    """The same memory."""
    assert tensor.is_contiguous(), "HCCL needs contiguous tensors"
    if not tensor.numel():
        return tensor.cpu()
    block = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    block.owner = tensor
    return torch.frombuffer(block, dtype=tensor.dtype).view(tensor.shape)


_set_allocator_settings(os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""))
