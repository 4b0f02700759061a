"""The CPU, on which a process stands for a device."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed import Store

from agentic_rl.devices.cpu_matmul import mkl_holds_back, multiply_with_onednn
from agentic_rl.devices.device import Device, Environment
from agentic_rl.devices.host import free_memory_bytes, usable_cores, usable_memory_bytes
from agentic_rl.devices.megatron_patches import patch_megatron_for_cpu
from agentic_rl.devices.rendezvous import TIMEOUT, connecting_quietly


class Cpu(Device):
    kind = "cpu"
    is_accelerator = False
    ray_resource = "CPU"
    collective_backend = "gloo"
    default_dtype = torch.float32

    def count(self) -> None:
        return None

    def describe(self) -> str:
        return f"{usable_cores()} {platform.machine()} cores, {self.memory_bytes() / 2**30:.0f} GiB"

    def memory_bytes(self) -> int:
        return usable_memory_bytes()

    def free_bytes(self) -> int:
        return free_memory_bytes()

    def synchronize(self) -> None:
        """Nothing runs ahead."""

    def release_cached_memory(self) -> None:
        """glibc keeps what the process frees, as `_keep_freed` asks it to."""
        ctypes.CDLL(None).malloc_trim(0)

    @connecting_quietly()
    def separate_group(self, name: str, store: Store, rank: int, size: int) -> Any:
        return torch.distributed.ProcessGroupGloo(store, rank, size, TIMEOUT)

    def environment(self, ids: list[str], *, trains: bool, fsdp: bool = False) -> Environment:
        no_accelerator = {
            "CUDA_VISIBLE_DEVICES": "",
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        }
        defaults = {
            "GLIBC_TUNABLES": _keep_freed(trains),
            "TORCH_LOGS": "-torch.utils.cpp_extension",  # a CUDA build would warn of having no GPU
        }
        return Environment(no_accelerator, defaults)

    def vllm_arguments(self, memory_fraction: float) -> dict[str, Any]:
        return {"enforce_eager": True}

    def choose_kernels(self) -> None:
        if mkl_holds_back():
            multiply_with_onednn()

    @contextmanager
    def adapting_megatron(self) -> Iterator[None]:
        yield
        patch_megatron_for_cpu()


def _keep_freed(trains: bool) -> str:
    """Returns the glibc settings under which a process keeps the memory that it frees.

    By default, freed activations go back to the system, and are faulted in again page by page.
    A sampler still gives back its largest block, the cache. In a trainer, the scraps that are left
    from aligning a tensor must not be kept for reuse, or its place cannot be joined to the next.
    """
    own = ("mmap_max=0", "tcache_count=0", "mxfast=0") if trains else (f"mmap_threshold={2**25}",)
    settings = (*own, f"trim_threshold={2**40}", "hugetlb=1")
    return ":".join(f"glibc.malloc.{setting}" for setting in settings)
