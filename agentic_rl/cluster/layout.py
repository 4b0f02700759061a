"""What a run needs of the devices, which are numbered from 0 across the nodes."""

from dataclasses import dataclass

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device


@dataclass(frozen=True)
class AvailableDevices:
    device: Device
    free: tuple[int, ...] | None  # on each node; None for one CPU, which can stand for any number


@dataclass(frozen=True)
class Layout:
    device: Device
    trainer: Parallelism  # its rank r has device r
    replicas: int = 1
    replica_size: int = 1
    disaggregated: bool = False

    @property
    def sampler_devices(self) -> range:
        first = self.trainer.ranks if self.disaggregated else 0
        return range(first, first + self.replicas * self.replica_size)

    @property
    def devices(self) -> int:
        return max(self.trainer.ranks, self.sampler_devices.stop)

    def replica_devices(self, replica: int) -> range:
        return self.sampler_devices[replica * self.replica_size :][: self.replica_size]
