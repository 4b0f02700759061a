"""Buckets of weights, and the two ways in which they move from trainer ranks to sampler devices."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.devices.shared_buffer import Handle, HostBuffer, SharedBuffer
from agentic_rl.runtime import heartbeat

NamedTensors = Iterable[tuple[str, Tensor]]


def in_buckets(tensors: NamedTensors, bucket_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Groups tensors into buckets of one dtype each. One larger than a bucket travels alone."""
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


@dataclass(frozen=True)
class BucketMeta:
    """Says what is in the buffer. It holds no weights itself, so it may pass through Ray."""

    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    ticket: Any = None  # a broadcast needs none

    @classmethod
    def about(cls, bucket: dict[str, Tensor]) -> "BucketMeta":
        [dtype] = {tensor.dtype for tensor in bucket.values()}
        return cls({name: tensor.shape for name, tensor in bucket.items()}, dtype)

    @classmethod
    def send(cls, bucket: dict[str, Tensor], sender: "End") -> "BucketMeta":
        meta = cls.about(bucket)
        buffer = sender.buffer(sum(tensor.nbytes for tensor in bucket.values()))
        for name, place in _carve(buffer.view(meta.dtype), meta.shapes).items():
            place.copy_(bucket[name])
        return replace(meta, ticket=sender.send(buffer))

    def receive(self, receiver: "End") -> dict[str, Tensor]:
        """Views of the transport's buffer, which the next bucket may overwrite."""
        size = sum(shape.numel() for shape in self.shapes.values()) * self.dtype.itemsize
        return _carve(receiver.receive(size, self.ticket).view(self.dtype), self.shapes)


def _carve(flat: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


@dataclass(frozen=True)
class SharedMemory:
    """Each sampler device reads the memory of the trainer rank on the same device."""

    device: Device
    receivers: int
    via_host: bool = False

    def open_sender(self, rank: int) -> "End | None":
        return self.open_receiver(rank) if rank < self.receivers else None  # both ends are alike

    def open_receiver(self, receiver: int) -> "End":
        return _SharedEnd(HostBuffer if self.via_host else self.device.shared_buffer)


@dataclass(frozen=True)
class Broadcast:
    """The first trainer rank sends to all sampler devices. Making an end waits for the others."""

    device: Device
    receivers: int
    rendezvous: Rendezvous
    name: str = "weights"  # each group that meets there needs its own

    def open_sender(self, rank: int) -> "End | None":
        return self._end(0) if rank == 0 else None

    def open_receiver(self, receiver: int) -> "End":
        return self._end(1 + receiver)

    def _end(self, member: int) -> "_BroadcastEnd":
        size = 1 + self.receivers
        store = self.rendezvous.store(self.name, size)
        group = self.device.separate_group(self.name, store, member, size)
        return _BroadcastEnd(self.device, group)


Transport = SharedMemory | Broadcast


class _SharedEnd:
    def __init__(self, allocate: Callable[[int], SharedBuffer]) -> None:
        self._allocate = allocate
        self._shared: SharedBuffer | None = None

    def buffer(self, size: int) -> Tensor:
        if not self._shared or len(self._shared.bytes) < size:
            self.release()
            self._shared = self._allocate(size + size // 4)  # a later bucket is often a bit larger
        return self._shared.bytes[:size]

    def send(self, buffer: Tensor) -> Handle:
        assert self._shared
        return self._shared.handle()

    def release(self) -> None:
        self._shared = None

    def receive(self, size: int, ticket: Handle) -> Tensor:
        return ticket()[:size]


class _BroadcastEnd:
    def __init__(self, device: Device, group: Any) -> None:
        self._device = device
        self._group = group
        self._sending: Any = None
        # Devices connect on first use, which would make the first `send` wait for its receivers.
        self.receive(1, None)

    def buffer(self, size: int) -> Tensor:
        self.release()
        return torch.empty(size, dtype=torch.uint8, device=self._device.torch_device)

    def send(self, buffer: Tensor) -> None:
        self._sending = self._group.broadcast(buffer, 0)

    def release(self) -> None:
        if self._sending:
            self._sending.wait()
            self._sending = None

    def receive(self, size: int, ticket: None) -> Tensor:
        buffer = self.buffer(size)
        self._group.broadcast(buffer, 0).wait()
        return buffer


# A trainer rank's or a sampler device's end of a transport. A sender asks for a `buffer` only once
# the last bucket has been loaded. `send` returns at once, with the ticket that `receive` needs,
# and `release` frees the buffer until the next sync.
End = _SharedEnd | _BroadcastEnd
