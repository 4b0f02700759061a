"""The device a run uses, and the settings that follow from it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import psutil
import torch

from agentic_rl.core.errors import UserError

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Device:
    kind: Literal["cpu", "cuda"]

    @classmethod
    def select(cls, wanted: Literal["auto", "cpu", "cuda"]) -> "Device":
        if wanted == "auto":
            return cls("cuda" if torch.cuda.is_available() else "cpu")
        if wanted == "cuda" and not torch.cuda.is_available():
            raise UserError(f"cluster.device is cuda, but torch {torch.__version__} sees no GPU")
        return cls(wanted)

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind)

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
        total = int(psutil.virtual_memory().total)
        limit = _cgroup_numbers("memory.max")
        return min([total, *limit])

    def release_cached_memory(self) -> None:
        """Let another process on the same device have what this one has freed."""
        if self.kind == "cuda":
            torch.cuda.empty_cache()

    def process_environment(self, threads: int) -> dict[str, str]:
        """Variables for a process that computes on this device."""
        environment = {
            # Ray would allow one thread.
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
            # Otherwise they listen on whatever address the host's name resolves to.
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            # Megatron compiles its small functions, which costs more than it saves on short runs.
            "TORCHDYNAMO_DISABLE": "1",
        }
        if self.kind == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        return environment


def usable_cores() -> int:
    """The physical cores that affinity and a container's quota leave to this process."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if len(quota := _cgroup_numbers("cpu.max")) == 2:
        limits.append(max(1, quota[0] // quota[1]))
    return min(limits)


def _cgroup_numbers(name: str) -> list[int]:
    """The numbers in a cgroup v2 file, where an unset limit is the word "max"."""
    file = _CGROUP / name
    words = file.read_text().split() if file.exists() else []
    return [int(word) for word in words if word.isdigit()]
