"""Moving weights in pieces of bounded size."""

from collections.abc import Iterable, Iterator
from itertools import islice

from torch import Tensor

NamedTensors = Iterable[tuple[str, Tensor]]


def in_buckets(tensors: NamedTensors, bucket_bytes: int) -> Iterator[dict[str, Tensor]]:
    """A tensor larger than a bucket travels alone, and a bucket has one dtype."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        is_alike = all(other.dtype == tensor.dtype for other in islice(bucket.values(), 1))
        if bucket and (size + tensor.nbytes > bucket_bytes or not is_alike):
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket
