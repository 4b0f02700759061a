"""What a run needs of the devices, which are numbered from 0 across the nodes."""

from collections.abc import Mapping
from dataclasses import dataclass

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device

TRAINER, SAMPLER, REWARD_MODEL = "trainer", "sampler", "reward model"


def samplers_of(model: str) -> str:
    """The role of a model's samplers, if that is not the policy. They share no device."""
    return f"sampler of {model}"


@dataclass(frozen=True)
class AvailableDevices:
    device: Device
    free: tuple[int, ...] | None  # on each node; None for one CPU, which can stand for any number


@dataclass(frozen=True)
class DeviceRange:
    """The devices of one role, with a rank on each.

    A sampler's `data` axis counts engines, each with its own requests and cache. A replica is one
    copy of the model: one engine, or all those that share out the experts.
    """

    parallelism: Parallelism
    first: int = 0

    @property
    def devices(self) -> range:
        return range(self.first, self.first + self.parallelism.ranks)

    @property
    def replica_size(self) -> int:
        return max(self.parallelism.tensor, self.parallelism.expert)

    def replica(self, number: int) -> range:
        return self.devices[number * self.replica_size :][: self.replica_size]

    def engine(self, number: int) -> range:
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
    def sampler(self) -> Parallelism:
        return self.roles[SAMPLER].parallelism

    @property
    def engines(self) -> int:
        return self.sampler.data

    @property
    def replicas(self) -> int:
        return self.sampler.ranks // self.replica_size

    @property
    def replica_size(self) -> int:
        return self.roles[SAMPLER].replica_size

    @property
    def takes_turns(self) -> bool:
        return any(map(self.shares, range(self.engines)))

    @property
    def own_engines(self) -> list[int]:
        """The engines with devices of their own, which can sample while the trainer works."""
        return [engine for engine in range(self.engines) if not self.shares(engine)]

    @property
    def reward_model_takes_turns(self) -> bool:
        return REWARD_MODEL in self.roles and not self.roles[REWARD_MODEL].first

    def of_model(self, model: str) -> "Layout":
        """The trainer, with the samplers of one of `roles.models` in place of the policy's."""
        own = self.roles[samplers_of(model)]
        return Layout(self.device, {TRAINER: self.roles[TRAINER], SAMPLER: own})

    def shares(self, engine: int) -> bool:
        """Whether this engine has any of the trainer's devices."""
        return any(d in self.roles[TRAINER].devices for d in self.roles[SAMPLER].engine(engine))

    def replica_devices(self, replica: int) -> range:
        return self.roles[SAMPLER].replica(replica)
