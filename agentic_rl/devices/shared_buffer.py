"""Memory that a second process on the same device can read without a copy."""

import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.multiprocessing import reductions

Handle = Callable[[], Tensor]  # can be pickled; the other process calls it
_RAM_DISK = "/dev/shm"
_DEVICE_INDEX = 6  # among the arguments that rebuild a device's tensor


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


class DeviceBuffer:
    def __init__(self, size: int, kind: str) -> None:
        self._kind = kind
        self.bytes = torch.empty(size, dtype=torch.uint8, device=kind)

    def handle(self) -> Handle:
        """Each call exports the memory anew, and its result may be opened only once."""
        # Looked up late, as torch_npu replaces it.
        return partial(_rebuild_on_own_device, self._kind, *reductions.reduce_tensor(self.bytes))


SharedBuffer = HostBuffer | DeviceBuffer


@dataclass(frozen=True)
class ImportTrial:
    """Has another process try to open a buffer, and write any error into a `HostBuffer`.

    It cannot raise it: an error in one of an engine's workers may leave them all unusable.
    """

    REPORT_BYTES: ClassVar[int] = 256

    buffer: Handle
    report: Handle

    def run(self) -> None:
        try:
            self.buffer()
        except RuntimeError as error:
            line = str(error).strip().partition("\n")[0] or repr(error)
            text = line.encode()[: self.REPORT_BYTES]
            self.report()[: len(text)] = torch.tensor(list(text), dtype=torch.uint8, device="cpu")

    @staticmethod
    def failure(report: HostBuffer) -> str:
        """The error's first line, or nothing if the buffer could be opened."""
        return bytes(report.bytes.tolist()).rstrip(b"\0").decode(errors="replace")


def _map_file(path: str) -> Tensor:
    return torch.from_file(path, shared=True, size=Path(path).stat().st_size, dtype=torch.uint8)


def _rebuild_on_own_device(
    kind: str, rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]
) -> Tensor:
    """The two processes see different sets of devices, so they number the same one differently."""
    before, after = arguments[:_DEVICE_INDEX], arguments[_DEVICE_INDEX + 1 :]
    return rebuild(*before, torch.get_device_module(kind).current_device(), *after)
