"""What the rest of the package may ask of a kind of device."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch.distributed import Store

from agentic_rl.devices.packages import Package, vllm_package
from agentic_rl.devices.shared_buffer import HostBuffer, SharedBuffer

Variables = dict[str, str]


@dataclass(frozen=True)
class Environment:
    """The variables of a process that computes."""

    required: Variables
    defaults: Variables  # for a node that has no value of its own

    def __or__(self, other: "Environment") -> "Environment":
        return Environment(self.required | other.required, self.defaults | other.defaults)


@dataclass(frozen=True)
class Device(ABC):
    """A kind of device. It has no state, so it can be made on any machine and sent to another."""

    kind: ClassVar[str]
    is_accelerator: ClassVar[bool]
    ray_resource: ClassVar[str]
    collective_backend: ClassVar[str]
    default_dtype: ClassVar[torch.dtype]
    trusted_sleep_level: ClassVar[Literal[1, 2]] = 2  # vLLM's deepest that is known to be right
    has_grouped_matmul: ClassVar[bool] = True
    # For a sampler that spreads its experts: variables, and the memory that those make it keep.
    expert_parallel_defaults: ClassVar[Variables] = {}
    expert_parallel_bytes: ClassVar[int] = 0
    packages: ClassVar[tuple[Package, ...]] = ()
    vllm_packages: ClassVar[tuple[Package, ...]] = (
        vllm_package("`pip install vllm==0.23.0` installs it"),
    )

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind)

    @abstractmethod
    def count(self) -> int | None:
        """How many this machine has. None for the CPU, which can stand for any number."""

    @abstractmethod
    def describe(self) -> str:
        """A line about this machine's devices, for a bug report."""

    @abstractmethod
    def memory_bytes(self) -> int:
        """The total memory, not the free: sizes derived from it must repeat from run to run."""

    @abstractmethod
    def free_bytes(self) -> int:
        """What this process could still allocate now."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def release_cached_memory(self) -> None:
        """Let another process on the same device have what this one has freed."""

    @abstractmethod
    def separate_group(self, name: str, store: Store, rank: int, size: int) -> Any:
        """Returns a process group for processes that each have a default group of their own."""

    @abstractmethod
    def environment(self, ids: list[str], *, trains: bool, fsdp: bool = False) -> Environment:
        """The variables of a process that computes on the devices with these ids, or on all."""

    @abstractmethod
    def vllm_arguments(self, memory_fraction: float) -> dict[str, Any]: ...

    def shared_buffer(self, size: int) -> SharedBuffer:
        return HostBuffer(size)

    def profile(self, folder: Path, name: str) -> Any:
        """A profiler of host and device, which writes its trace as it stops."""
        write = torch.profiler.tensorboard_trace_handler(str(folder), name)
        return torch.profiler.profile(on_trace_ready=write)

    def choose_kernels(self) -> None:  # noqa: B027
        """Selects the fastest kernels. Called by a process that will run a model."""

    def adapting_megatron(self) -> AbstractContextManager[None]:
        """Import Megatron inside this, and for the first time."""
        return nullcontext()

    def adapt_vllm_worker(self, worker: Any) -> None:  # noqa: B027
        """Patches the worker for this device, once it has loaded its model."""
