"""What a sampler back end provides, and the settings that it is given."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Protocol

import torch
from transformers import PreTrainedConfig

from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.sampling import Sampler
from agentic_rl.core.section import Component
from agentic_rl.devices.device import Device
from agentic_rl.devices.packages import Package, first_problem
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import UserError
from agentic_rl.models.registry import register_families
from agentic_rl.samplers.config import SAMPLERS, RolloutConfig
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.transports import BucketMeta, Transport

CACHE_SHARE = 1 / 8  # of the device's memory, unless the back end sizes its cache itself
LOOPBACK = "127.0.0.1"
_WORKING_BYTES = 3 * 2**30  # assumed for an engine's activations, logits and collectives


@dataclass(frozen=True)
class ReplicaRank:
    """An actor's place in a replica of several: one for each engine, or for each node of one."""

    number: int
    count: int
    address: str  # to listen on: loopback, unless the replica spans nodes
    rendezvous: Rendezvous
    replica: str  # its name there


@dataclass(frozen=True)
class SamplerSettings:
    """The `rollout` section, with what the run has resolved."""

    config: RolloutConfig
    device: Device
    dtype: torch.dtype
    context_tokens: int
    sleeps: bool = True  # or else it has its devices to itself, and only ever pauses
    template: TemplateChoice = field(default_factory=TemplateChoice)  # says where a turn ends
    families: tuple[str, ...] = ()
    rank: ReplicaRank | None = None  # None where this process runs the whole replica
    gives_routes: bool = False  # if it can, as the trainer would replay them

    @property
    def backend(self) -> "SamplerBackend":
        return SAMPLERS[self.config.backend](self)


@dataclass(frozen=True)
class SamplerMemory:
    """The bytes that a sampler takes on one of its devices."""

    weights: float
    awake: float
    asleep: float
    asleep_on_host: float
    cache_tokens: int | None  # of an engine; None for a model whose cache we do not know


class HostedSampler(Sampler, Protocol):
    """An update is `pause` or `sleep`, `begin_update`, `load`s, `finish_update`, then `wake`.

    Requests wait through all of it, and those under way go on under the new weights.
    """

    @property
    def is_dead(self) -> bool:
        """Whether it has lost a process of its own."""
        ...

    @property
    def max_running(self) -> int:
        """How many requests it works on at once. More would only wait."""
        ...

    async def hand_over(self, most: int) -> None:
        """Ends up to this many of the newest requests with `HandedOverError`, awake or not."""
        ...

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        """The sampler's devices become the transport's receivers from this one on."""
        ...

    async def pause(self) -> None: ...

    async def sleep(self) -> None:
        """Pause, and give up device memory."""
        ...

    async def begin_update(self) -> None:
        """Take back the memory for the weights, but not for the cache."""
        ...

    async def load(self, metas: list[BucketMeta]) -> None:
        """One bucket, with a `BucketMeta` for each of the sampler's devices."""
        ...

    async def finish_update(self, version: int) -> None:
        """Raises unless every weight was replaced. No cached prefix survives."""
        ...

    async def wake(self) -> None: ...

    async def trace(self, folder: Path | None) -> None:
        """Begin a profiler's trace for this folder, or with None write it."""
        ...

    async def close(self) -> None: ...


@dataclass(frozen=True)
class SamplerBackend(Component, ABC):
    """A kind of sampler, as `rollout.backend` names it.

    Its module should import no engine, as the driver reads it too.
    """

    # Whether it knows the weights of a model with no family by their names in transformers' memory.
    has_names_as_in_memory: ClassVar[bool] = False
    spans_nodes: ClassVar[bool] = False  # whether it has a `follow`
    is_only_by_name: ClassVar[bool] = False  # so that `rollout.backend: auto` never chooses it

    settings: SamplerSettings

    @abstractmethod
    async def open(self, folder: Path) -> HostedSampler:
        """Returns an awake sampler with the model in this folder, at version 0."""

    def follow(self, folder: Path, on_death: Callable[[], None]) -> object:
        """Starts this node's part of a sampler that another node opens, and returns its owner."""
        raise UserError(f"the {self.settings.config.backend} sampler cannot span nodes")

    @classmethod
    def packages(cls, device: Device) -> tuple[Package, ...]:
        """Returns what must be installed for it."""
        return ()

    @classmethod
    def lacking(cls, config: RolloutConfig, device: Device) -> str | None:
        """Returns what this machine lacks for it, as a message."""
        return first_problem(cls.packages(device))

    @classmethod
    def check_model(cls, model: PreTrainedConfig, device: Device) -> None:
        """Raises for a model that it cannot run on this device."""

    @classmethod
    def check_weights(cls, files: WeightFiles) -> None:
        """Raises for a folder from which it would load other weights than the trainer does."""

    @property
    def sleep_level(self) -> int | None:
        """The level to sleep at, if it sleeps. At 2, its weights are discarded meanwhile."""
        level, trusted = self.settings.config.sleep_level, self.settings.device.trusted_sleep_level
        return (trusted if level == "auto" else level) if self.settings.sleeps else None

    @property
    def sleep_is_in_doubt(self) -> bool:
        """Whether a run must first show that sleeping leaves the model as it was."""
        return False

    def memory(self, weights: float, token: int, device_bytes: int, most: float) -> SamplerMemory:
        """Estimates it, from the bytes of weights and of a cached token, and a step's tokens."""
        cache = max(CACHE_SHARE * device_bytes, self.settings.context_tokens * token)
        # On a CPU, only the pages that are written count.
        used = cache if self.settings.device.is_accelerator else min(cache, most * token)
        return SamplerMemory(
            weights, weights + used, weights, 0, int(cache / token) if token else None
        )


class EngineBackend(SamplerBackend):
    """An inference engine, which takes a share of its devices' memory and gives it up to sleep."""

    title: ClassVar[str]

    @classmethod
    def check_weights(cls, files: WeightFiles) -> None:
        if strays := files.strays():
            raise UserError(
                f"{cls.title} would load {strays[0]}, which transformers takes for no part of the "
                "model; remove it, and any index that lists it"
            )

    @property
    def sleep_is_in_doubt(self) -> bool:
        return (self.sleep_level or 0) > self.settings.device.trusted_sleep_level

    def memory(self, weights: float, token: int, device_bytes: int, most: float) -> SamplerMemory:
        memory, level = super().memory(weights, token, device_bytes, most), self.sleep_level
        device = self.settings.device
        buffers = device.expert_parallel_bytes * (self.settings.config.expert_parallel > 1)
        if device.is_accelerator:
            least = weights + buffers + _WORKING_BYTES
            awake = max(self.settings.config.memory_fraction * device_bytes, least)
            memory = replace(
                memory, awake=awake, cache_tokens=int((awake - least) / token) if token else None
            )
        asleep = buffers + (0 if level else weights)
        return replace(memory, asleep=asleep, asleep_on_host=weights * (level == 1))


async def open_sampler(folder: Path, settings: SamplerSettings) -> HostedSampler:
    register_families(settings.families)
    return await settings.backend.open(folder)
