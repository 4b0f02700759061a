"""The device a run uses, and the settings that follow from it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from agentic_rl.core.errors import UserError
from agentic_rl.devices.host import usable_memory_bytes

DeviceChoice = Literal["auto", "cpu", "cuda"]


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]

    @classmethod
    def select(cls, wanted: DeviceChoice) -> "Device":
        if wanted == "auto":
            return cls("cuda" if torch.cuda.is_available() else "cpu")
        if wanted == "cuda" and not torch.cuda.is_available():
            raise UserError(f"cluster.device is cuda, but torch {torch.__version__} sees no GPU")
        return cls(wanted)

    @property
    def is_accelerator(self) -> bool:
        return self.kind != "cpu"

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind)

    @property
    def ray_resource(self) -> str:
        return "CPU" if self.kind == "cpu" else "GPU"

    @property
    def collective_backend(self) -> str:
        return "gloo" if self.kind == "cpu" else "nccl"

    @property
    def default_dtype(self) -> torch.dtype:
        return torch.float32 if self.kind == "cpu" else torch.bfloat16

    def count(self) -> int | None:
        """None for the CPU, which can stand for any number of devices."""
        return torch.cuda.device_count() if self.kind == "cuda" else None

    def memory_bytes(self) -> int:
        """The total, not what is free: sizes derived from it must repeat from run to run."""
        if self.kind == "cuda":
            return int(torch.cuda.get_device_properties(self.torch_device).total_memory)
        return usable_memory_bytes()

    def synchronize(self) -> None:
        if self.kind == "cuda":
            torch.cuda.synchronize()

    def release_cached_memory(self) -> None:
        """Let another process on the same device have what this one has freed."""
        if self.kind == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def separate_group(self, store: torch.distributed.Store, rank: int, size: int) -> Any:
        """For collectives among processes that each have a default group of their own."""
        backend = "ProcessGroupGloo" if self.kind == "cpu" else "ProcessGroupNCCL"
        return getattr(torch.distributed, backend)(store, rank, size)

    def process_environment(
        self, ids: Sequence[str], threads: int, *, trains: bool
    ) -> dict[str, str]:
        """Variables for a process that computes on the devices with these ids."""
        environment = {
            "CUDA_VISIBLE_DEVICES": ",".join(ids) if self.kind == "cuda" else "",
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            # Ray would allow one thread.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        }
        if trains:
            # Megatron compiles its small functions, which costs more than it saves on short runs.
            environment["TORCHDYNAMO_DISABLE"] = "1"
        if self.kind == "cpu":
            environment["GLIBC_TUNABLES"] = os.environ.get("GLIBC_TUNABLES", _keep_freed(trains))
        return environment


def _keep_freed(trains: bool) -> str:
    """By default, freed activations go back to the system, and are faulted in again page by page.

    A sampler still gives back its largest block, the cache.
    """
    large_blocks = "mmap_max=0" if trains else f"mmap_threshold={2**25}"
    settings = (large_blocks, f"trim_threshold={2**40}", "hugetlb=1")
    return ":".join(f"glibc.malloc.{setting}" for setting in settings)
