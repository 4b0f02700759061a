"""What GPUs and NPUs have in common."""

import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

from agentic_rl.devices.device import Device, Environment
from agentic_rl.devices.shared_buffer import DeviceBuffer, SharedBuffer

_EXPANDABLE, FIXED_SEGMENTS = "expandable_segments:True", "expandable_segments:False"


class Accelerator(Device):
    is_accelerator = True
    default_dtype = torch.bfloat16
    visibility_variable: str
    allocator_variable: str

    @property
    def api(self) -> ModuleType:
        """`torch.cuda`, or its like."""
        return torch.get_device_module(self.kind)

    def count(self) -> int:
        return self.api.device_count() if self.api.is_available() else 0

    def describe(self) -> str:
        size = self.memory_bytes() / 2**30
        return f"{self.count()} x {self.api.get_device_name(0)}, {size:.0f} GiB each"

    def memory_bytes(self) -> int:
        return self.api.get_device_properties(0).total_memory

    def free_bytes(self) -> int:
        self.release_cached_memory()
        return self.api.mem_get_info()[0]

    def synchronize(self) -> None:
        self.api.synchronize()

    def release_cached_memory(self) -> None:
        self.api.ipc_collect()
        self.api.empty_cache()

    def environment(self, ids: list[str], *, trains: bool, fsdp: bool = False) -> Environment:
        required = {
            self.visibility_variable: ",".join(ids),
            f"RAY_EXPERIMENTAL_NOSET_{self.visibility_variable}": "1",
        }
        if not trains:
            defaults = {"VLLM_DISABLE_COMPILE_CACHE": "1"}  # engines would rewrite one file at once
        else:
            # Micro-batches of every length would fragment fixed segments.
            defaults = {self.allocator_variable: _EXPANDABLE}
            # Megatron counts on a collective starting before the product that it overlaps.
            # With that one queue, FSDP's collectives could overlap nothing.
            defaults |= {} if fsdp else {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
        return Environment(required if ids else {}, defaults)

    def shared_buffer(self, size: int) -> SharedBuffer:
        with self.fixed_segments():
            return DeviceBuffer(size, self.kind)

    @abstractmethod
    def configure_allocator(self, settings: str) -> None: ...

    @contextmanager
    def fixed_segments(self) -> Iterator[None]:
        """Turns expandable segments off meanwhile, as another process cannot map one."""
        usual = os.environ.get(self.allocator_variable, "").replace(" ", "")
        self.configure_allocator(FIXED_SEGMENTS)
        try:
            yield
        finally:
            self.configure_allocator(_EXPANDABLE if _EXPANDABLE in usual else FIXED_SEGMENTS)
