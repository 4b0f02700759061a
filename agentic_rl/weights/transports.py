"""The two ways from trainer ranks to sampler devices. Both sides number theirs from 0."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.devices.shared_buffer import Handle, HostBuffer, SharedBuffer
from agentic_rl.weights.parcels import Inlet, Outlet


@dataclass(frozen=True)
class SharedMemory:
    """Each sampler device reads the memory of the trainer rank on the same device."""

    device: Device
    receivers: int
    via_host: bool = False

    def outlet(self, rank: int) -> Outlet | None:
        return self._end() if rank < self.receivers else None

    def inlet(self, receiver: int) -> Inlet:
        return self._end()

    def _end(self) -> "_SharedEnd":
        return _SharedEnd(HostBuffer if self.via_host else self.device.shared_buffer)


@dataclass(frozen=True)
class Broadcast:
    """The first trainer rank sends to all sampler devices. Making an end waits for the others."""

    device: Device
    receivers: int
    rendezvous: Rendezvous
    name: str = "weights"  # each group that meets there needs its own

    def outlet(self, rank: int) -> Outlet | None:
        return self._end(0) if rank == 0 else None

    def inlet(self, receiver: int) -> Inlet:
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
