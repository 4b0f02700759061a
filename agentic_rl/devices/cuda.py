"""NVIDIA GPUs."""

from typing import Any

import torch
from torch.distributed import Store

from agentic_rl.devices.accelerator import Accelerator
from agentic_rl.devices.packages import Package
from agentic_rl.devices.rendezvous import TIMEOUT


class Cuda(Accelerator):
    kind = "cuda"
    ray_resource = "GPU"
    collective_backend = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    allocator_variable = "PYTORCH_CUDA_ALLOC_CONF"
    # The one that vLLM's kernels were built with.
    packages = (Package("torch", "2.11.0", ">=2.10", "`pip install torch==2.11.0` installs it"),)

    def describe(self) -> str:
        return f"{super().describe()}, CUDA {torch.version.cuda}"

    def separate_group(self, name: str, store: Store, rank: int, size: int) -> Any:
        return torch.distributed.ProcessGroupNCCL(store, rank, size, TIMEOUT)  # type: ignore[arg-type]

    def configure_allocator(self, settings: str) -> None:
        torch._C._accelerator_setAllocatorSettings(settings)

    def vllm_arguments(self, memory_fraction: float) -> dict[str, Any]:
        # Other kernels rearrange the experts' weights, which could then not be replaced in place.
        return {"gpu_memory_utilization": memory_fraction, "moe_backend": "triton"}
