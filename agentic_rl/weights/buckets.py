"""Moving weights in pieces of bounded size."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]


def in_buckets(tensors: NamedTensors, bucket_bytes: int) -> Iterator[dict[str, Tensor]]:
    """A tensor larger than a bucket travels alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


@dataclass(frozen=True)
class HostTensor:
    """A tensor as a NumPy array of bytes, which shared memory can hold without pickling it."""

    data: NDArray[np.uint8]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "HostTensor":
        return cls(tensor.detach().cpu().contiguous().view(torch.uint8).numpy(), tensor.dtype)

    def view(self) -> Tensor:
        """The tensor, without a copy. It may be in read-only memory: never write to it."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            return torch.from_numpy(self.data).view(self.dtype)
