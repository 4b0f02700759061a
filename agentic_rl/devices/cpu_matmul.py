"""Matrix products on a CPU, where torch's own are slow.

torch leaves them to MKL, which uses AVX-512 only on Intel's processors. On AMD's from
Zen 5 on, oneDNN, which torch also ships, is twice as fast. Zen 4 runs AVX-512 at half width, so
it has nothing to gain.
"""

import functools
import os
import re
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

# oneDNN compiles a kernel for each shape, in some milliseconds, which small products never repay.
_MIN_MULTIPLICATIONS = 2**21
_MIN_MIDDLE_SIZE = 128
_KEPT_KERNELS = 128  # each takes most of a megabyte, and two caches would keep 1,024
_ZEN_5_FAMILY = 26
_FEW_ROWS = 128


def mkl_holds_back() -> bool:
    processor = Path("/proc/cpuinfo")
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and processor.exists()
        and is_zen_5_or_later(processor.read_text())
    )


def is_zen_5_or_later(cpuinfo: str) -> bool:
    family = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", cpuinfo)
    return family is not None and int(family[1]) >= _ZEN_5_FAMILY


@functools.cache  # the kernel stays registered for as long as the library lives
def multiply_with_onednn() -> torch.library.Library:
    """Sends the whole process's products to oneDNN: any model's layers, and their gradients."""
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, str(_KEPT_KERNELS))
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("mm", product, "CPU")
    return library


def uses_onednn() -> bool:
    return bool(multiply_with_onednn.cache_info().currsize)


def product(left: Tensor, right: Tensor) -> Tensor:
    if not _suits_onednn(left, right):
        return torch.mm(left, right, out=left.new_empty(0))  # this overload is still the stock one
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, weight, None, "none", [], "")


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    if not (left.dtype == right.dtype == torch.float32 and left.ndim == right.ndim == 2):
        return False
    least, middle, most = sorted((*left.shape, right.shape[1]))
    is_large = middle >= _MIN_MIDDLE_SIZE and least * middle * most >= _MIN_MULTIPLICATIONS
    return is_large and left.shape[1] == len(right)


class _DecodeLinear(nn.Linear):
    """A linear layer for decoding.

    With few rows, BLAS is about a quarter faster when the weight is the left operand.
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = input.flatten(0, -2)
        if len(rows) > _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ rows.T).T.contiguous().unflatten(0, input.shape[:-1])
        return output if self.bias is None else output.add_(self.bias)


def tune_for_decoding(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.device.type == "cpu":
            module.__class__ = _DecodeLinear
