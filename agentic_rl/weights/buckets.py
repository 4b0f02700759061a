"""Moving weights in pieces of bounded size."""

from collections.abc import Iterable, Iterator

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
