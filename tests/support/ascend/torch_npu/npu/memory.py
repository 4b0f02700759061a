"""The allocator of device.cpp."""

import ctypes
import os

import torch

_LIBRARY = ctypes.CDLL(os.environ["NPU_DOUBLE_LIBRARY"])
_HEADER_BYTES = 64


def _set_allocator_settings(settings):
    flag = ctypes.c_bool.in_dll(_LIBRARY, "expandable_segments")
    flag.value = {"expandable_segments:True": True, "expandable_segments:False": False}[settings]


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


if "expandable_segments:True" in os.environ.get("PYTORCH_NPU_ALLOC_CONF", ""):
    _set_allocator_settings("expandable_segments:True")
