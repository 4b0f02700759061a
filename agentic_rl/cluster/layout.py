"""What a run needs of the devices, which are numbered from 0 across the nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device

TRAINER, SAMPLER, REWARD_MODEL = "trainer", "sampler", "reward model"


@dataclass(frozen=True)
class AvailableDevices:
    device: Device
    free: tuple[int, ...] | None  # on each node; None for one CPU, which can stand for any number


@dataclass(frozen=True)
class DeviceRange:
    """The devices of one role, with a rank on each. A sampler's replicas are its `data` axis."""

    parallelism: Parallelism
    first: int = 0

    @property
    def devices(self) -> range:
        return range(self.first, self.first + self.parallelism.ranks)

    def replica(self, number: int) -> range:
        return self.devices[number * self.parallelism.tensor :][: self.parallelism.tensor]


@dataclass(frozen=True)
class Layout:
    """Each role's devices. Roles whose devices overlap take turns."""

    device: Device
    roles: Mapping[str, DeviceRange]

    @property
    def devices(self) -> int:
        return max(role.devices.stop for role in self.roles.values())

    @property
    def trainer(self) -> Parallelism:
        return self.roles[TRAINER].parallelism

    @property
    def replicas(self) -> int:
        return self.roles[SAMPLER].parallelism.data

    @property
    def replica_size(self) -> int:
        return self.roles[SAMPLER].parallelism.tensor

    @property
    def takes_turns(self) -> bool:
        return any(map(self.shares, range(self.replicas)))

    @property
    def reward_model_takes_turns(self) -> bool:
        return REWARD_MODEL in self.roles and not self.roles[REWARD_MODEL].first

    def shares(self, replica: int) -> bool:
        """Whether this replica has any of the trainer's devices."""
        return any(d in self.roles[TRAINER].devices for d in self.replica_devices(replica))

    def replica_devices(self, replica: int) -> range:
        return self.roles[SAMPLER].replica(replica)
