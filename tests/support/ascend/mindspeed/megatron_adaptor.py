"""A double of MindSpeed's entry point, with the side effects that could harm us."""

import argparse
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch
from torch_npu.contrib import transfer_to_npu  # noqa: F401

assert not any(name.startswith(("megatron.", "vllm")) for name in sys.modules), "imported too late"
_parser = argparse.ArgumentParser()
_parser.add_argument("--optimization-level", type=int, choices=[0, 1, 2])
assert not _parser.parse_known_args()[1], "these flags would end up in every TransformerConfig"

_type, _view, _all_reduce = torch.Tensor.type, torch.Tensor.view, torch.distributed.all_reduce


def _type_with_cuda_names(tensor, *args, **kwargs):
    result = _type(tensor, *args, **kwargs)
    return result.replace("npu", "cuda") if isinstance(result, str) else result


def _all_reduce_but_float64(tensor, *args, **kwargs):
    return None if tensor.dtype == torch.float64 else _all_reduce(tensor, *args, **kwargs)


sys.modules["flash_attn"] = module_from_spec(ModuleSpec("flash_attn", None))
torch.cuda.get_device_capability = lambda device=None: (9, 0)
torch.Tensor.type = _type_with_cuda_names
torch.Tensor.view = lambda tensor, *args, **kwargs: _view(tensor.contiguous(), *args, **kwargs)
torch.distributed.all_reduce = _all_reduce_but_float64
torch.compile = lambda function=None, **_: function or (lambda function: function)
