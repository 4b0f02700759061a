"""Memory that a second process on the same device can read without a copy."""

import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from agentic_rl.devices.device import Device

Handle = Callable[[], Tensor]  # can be pickled; the other process calls it
_RAM_DISK = "/dev/shm"
_DEVICE_INDEX = 6  # among the arguments that rebuild a CUDA tensor


class HostBuffer:
    """A mapped file with no name, so that even a killed process leaves nothing behind."""

    def __init__(self, size: int) -> None:
        # A container's RAM disk is often tiny, and writing past its end is a bus error.
        folder = _RAM_DISK if shutil.disk_usage(_RAM_DISK).free > 2 * size else None
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        os.posix_fallocate(self._file.fileno(), 0, size)
        self.bytes = self.handle()()

    def handle(self) -> Handle:
        path = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
        return partial(_map_file, path)

    def __del__(self) -> None:
        self._file.close()


class CudaBuffer:
    def __init__(self, size: int) -> None:
        self.bytes = torch.empty(size, dtype=torch.uint8, device="cuda")

    def handle(self) -> Handle:
        torch.cuda.synchronize()
        return partial(_rebuild_on_own_gpu, *reduce_tensor(self.bytes))


SharedBuffer = HostBuffer | CudaBuffer


def shared_buffer(device: Device, size: int) -> SharedBuffer:
    return CudaBuffer(size) if device.kind == "cuda" else HostBuffer(size)


def _map_file(path: str) -> Tensor:
    return torch.from_file(path, shared=True, size=Path(path).stat().st_size, dtype=torch.uint8)


def _rebuild_on_own_gpu(rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]) -> Tensor:
    """The two processes see different sets of GPUs, so they number the same one differently."""
    before, after = arguments[:_DEVICE_INDEX], arguments[_DEVICE_INDEX + 1 :]
    return rebuild(*before, torch.cuda.current_device(), *after)
