"""Moving weights in pieces of bounded size."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from agentic_rl.core import heartbeat

NamedTensors = Iterable[tuple[str, Tensor]]


def in_buckets(tensors: NamedTensors, bucket_bytes: int) -> Iterator[dict[str, Tensor]]:
    """A tensor larger than a bucket travels alone, and a bucket has one dtype."""
    bucket: dict[str, Tensor] = {}
    size, dtype = 0, None
    for name, tensor in tensors:
        heartbeat.beat()
        if bucket and (size + tensor.nbytes > bucket_bytes or tensor.dtype != dtype):
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size, dtype = size + tensor.nbytes, tensor.dtype
    if bucket:
        yield bucket
