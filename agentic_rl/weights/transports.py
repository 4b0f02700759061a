"""Buckets of weights, and the two ways in which they move from trainer ranks to sampler devices."""

import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.devices.shared_buffer import Handle, HostBuffer, ImportTrial, SharedBuffer
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.log import logger

NamedTensors = Iterable[tuple[str, Tensor]]
Bucket = dict[str, Tensor]

_SMALL_BUCKET, _LARGE_BUCKET = 2**27, 2**31
_AUTO_BUCKETS = 256  # in a sync, as far as those two bounds allow
_MOST_SENDERS = 4  # each costs every sampler device a communicator, with its buffers
_STRIPE_ALIGNMENT = 512


@dataclass(frozen=True)
class Gathering:
    """`NamedTensors` that the ranks gather a bucket at a time, of the size that is asked for."""

    buckets: Callable[[int], Iterator[Bucket]]  # from the bytes of one
    total_bytes: int

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the whole tensors, in small buckets, as a sampler may be awake on the device."""
        for bucket in self.buckets(_SMALL_BUCKET):
            for name in list(bucket):
                yield name, bucket.pop(name)

    def followed_by(self, rest: NamedTensors) -> "Gathering":
        """Use this for `chain`, whose result can be gathered only in small buckets."""
        return replace(self, buckets=lambda size: chain(self.buckets(size), _grouped(rest, size)))


def in_buckets(tensors: NamedTensors, bucket_bytes: int) -> Iterator[Bucket]:
    """Groups tensors into buckets of one dtype each. One larger than a bucket travels alone.

    With `bucket_bytes` zero, buckets are small, and grow with a model whose size is known.
    """
    if not isinstance(tensors, Gathering):
        return _grouped(tensors, bucket_bytes or _SMALL_BUCKET)
    share = tensors.total_bytes // _AUTO_BUCKETS
    return tensors.buckets(bucket_bytes or min(max(share, _SMALL_BUCKET), _LARGE_BUCKET))


def _grouped(tensors: NamedTensors, bucket_bytes: int) -> Iterator[Bucket]:
    bucket: Bucket = {}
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
    def empty(cls, trial: ImportTrial | None = None) -> "BucketMeta":
        """A bucket with no tensors, at which a receiver closes the buffer and makes any trial."""
        return cls({}, torch.uint8, trial)

    @classmethod
    def about(cls, bucket: Bucket) -> "BucketMeta":
        [dtype] = {tensor.dtype for tensor in bucket.values()}
        return cls({name: tensor.shape for name, tensor in bucket.items()}, dtype)

    @classmethod
    def send(cls, bucket: Bucket, sender: "Sender") -> "BucketMeta":
        meta = cls.about(bucket)
        buffer = sender.buffer(sum(tensor.nbytes for tensor in bucket.values()))
        for name, place in carve(buffer.view(meta.dtype), meta.shapes).items():
            place.copy_(bucket[name])
        return replace(meta, ticket=sender.send(buffer))

    def receive(self, receiver: "Receiver") -> Bucket:
        """Views of the transport's buffer, which the next bucket may overwrite."""
        if not self.shapes:
            receiver.release()
            if self.ticket:
                self.ticket.run()
            return {}
        size = sum(shape.numel() for shape in self.shapes.values()) * self.dtype.itemsize
        return carve(receiver.receive(size, self.ticket).view(self.dtype), self.shapes)


def carve(flat: Tensor, shapes: dict[str, torch.Size]) -> Bucket:
    """Views of `flat`, which holds tensors of these shapes end to end."""
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}


@dataclass(frozen=True)
class SharedMemory:
    """Each sampler device reads the memory of the trainer rank on the same device."""

    device: Device
    receivers: int
    via_host: bool = False
    first_rank: int = 0  # whose device the first receiver has

    @property
    def needs_trial(self) -> bool:
        """Whether a receiver may be unable to open the memory that its sender exports."""
        return self.device.is_accelerator and not self.via_host

    def for_ranks(self, ranks: int) -> "SharedMemory":
        return self

    def open_sender(self, rank: int) -> "SharedSender | None":
        has_receiver = 0 <= rank - self.first_rank < self.receivers
        return SharedSender(self.device, via_host=self.via_host) if has_receiver else None

    def receivers_of(self, rank: int, ranks: int) -> Sequence[int]:
        """Returns the receivers to which this rank announces each bucket."""
        return [n for n in [rank - self.first_rank] if 0 <= n < self.receivers]

    def open_receiver(self, receiver: int) -> "Receiver":
        return _SharedReceiver()


@dataclass(frozen=True)
class Broadcast:
    """A few trainer ranks each send a stripe of every bucket to all sampler devices, at once.

    Each has a group of its own with those devices. Making an end waits for the others.
    """

    device: Device
    receivers: int
    rendezvous: Rendezvous
    name: str = "weights"  # each transport that meets there needs its own
    senders: tuple[int, ...] = (0,)

    needs_trial = False

    def for_ranks(self, ranks: int) -> "Broadcast":
        """Returns it with senders that lie far apart, and so on different nodes if possible."""
        count = min(ranks, _MOST_SENDERS)
        return replace(self, senders=tuple(n * ranks // count for n in range(count)))

    def open_sender(self, rank: int) -> "Sender | None":
        return self._end(0, [self.senders.index(rank)]) if rank in self.senders else None

    def open_receiver(self, receiver: int) -> "Receiver":
        return self._end(1 + receiver, range(len(self.senders)))

    def receivers_of(self, rank: int, ranks: int) -> Sequence[int]:
        return range(rank, self.receivers, ranks)

    def _end(self, member: int, stripes: Iterable[int]) -> "_BroadcastEnd":
        groups, size = {}, 1 + self.receivers
        for stripe in stripes:
            store = self.rendezvous.store(name := f"{self.name}-{stripe}", size)
            group = groups[stripe] = self.device.separate_group(name, store, member, size)
            # Devices connect on first use, which would make the first `send` wait for receivers.
            group.broadcast(_new_bytes(1, self.device), 0).wait()
        return _BroadcastEnd(self.device, groups, len(self.senders))


Transport = SharedMemory | Broadcast


@dataclass(frozen=True)
class _Export:
    identity: uuid.UUID
    handle: Handle


class SharedSender:
    """Exports one buffer for a whole sync. Only a bucket larger than any before needs another."""

    def __init__(self, device: Device, *, via_host: bool) -> None:
        self._device = device
        self._allocate = HostBuffer if via_host else device.shared_buffer
        self._capacity = 0
        self._shared: SharedBuffer | None = None

    def buffer(self, size: int) -> Tensor:
        if size > self._capacity:
            self.release()
            self._capacity = size + size // 4  # a later bucket is often a bit larger
        if not self._shared:
            self._shared = self._allocate(self._capacity)
            self._export = _Export(uuid.uuid4(), self._shared.handle())
        return self._shared.bytes[:size]

    def send(self, buffer: Tensor) -> _Export:
        self._device.synchronize()  # the receiver's stream knows nothing of ours
        return self._export

    def release(self) -> None:
        self._shared = None

    def begin_trial(self) -> ImportTrial:
        """Offers one byte to open, as memory whose handle nobody can open is never freed."""
        self._shared, self._report = self._allocate(1), HostBuffer(ImportTrial.REPORT_BYTES)
        return ImportTrial(self._shared.handle(), self._report.handle())

    def end_trial(self) -> None:
        """Call it once the receiver has run the trial."""
        self.release()
        if failure := ImportTrial.failure(self._report):
            self._allocate = HostBuffer
            logger.warning(
                "weights go through the host's memory, as the sampler cannot open the "
                f"trainer's memory on the device: {failure}"
            )


class _SharedReceiver:
    def __init__(self) -> None:
        self._opened: dict[uuid.UUID, Tensor] = {}  # at most one

    def receive(self, size: int, ticket: _Export) -> Tensor:
        if ticket.identity not in self._opened:
            self.release()
            self._opened[ticket.identity] = ticket.handle()
        return self._opened[ticket.identity][:size]

    def release(self) -> None:
        self._opened.clear()


class _BroadcastEnd:
    def __init__(self, device: Device, groups: dict[int, Any], stripes: int) -> None:
        self._device = device
        self._groups, self._stripes = groups, stripes  # a sender has only its own stripe's group
        self._under_way: list[Any] = []

    def buffer(self, size: int) -> Tensor:
        self.release()
        return _new_bytes(size, self._device)

    def send(self, buffer: Tensor) -> None:
        width = math.ceil(len(buffer) / self._stripes / _STRIPE_ALIGNMENT) * _STRIPE_ALIGNMENT
        for number, stripe in enumerate(buffer.split(width)):
            if number in self._groups:
                self._under_way.append(self._groups[number].broadcast(stripe, 0))

    def release(self) -> None:
        while self._under_way:
            self._under_way.pop().wait()

    def receive(self, size: int, ticket: None) -> Tensor:
        self.send(buffer := self.buffer(size))  # to a receiver, the same call receives
        self.release()
        return buffer


def _new_bytes(size: int, device: Device) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device.torch_device)


# A trainer rank's end of a transport. It asks for a `buffer` only once the last bucket has been
# loaded. `send` returns at once, with the ticket that a sampler device's `receive` needs. On both
# ends, `release` frees the buffer until the next sync.
Sender = SharedSender | _BroadcastEnd
Receiver = _SharedReceiver | _BroadcastEnd
