"""Measuring a device: a profiler's trace, and the fastest that it multiplies matrices."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from agentic_rl.devices.device import Device

_SIZES = (256, 512, 1024, 2048, 4096, 8192)
_LONG_ENOUGH_S = 0.004  # to hide a kernel's launch
_TRIES = 5


@dataclass
class Tracer:
    device: Device
    name: str
    _profile: Any = None

    def switch(self, folder: Path | None) -> None:
        """Write the trace that is under way, if any. With a folder, begin one for there."""
        if self._profile:
            self._profile.stop()
        self._profile = self.device.profile(folder, self.name) if folder else None
        if self._profile:
            self._profile.start()


def measure_peak_flops(device: Device, dtype: torch.dtype) -> float:
    for size in _SIZES:
        if (seconds := _product_seconds(device, dtype, size)) > _LONG_ENOUGH_S:
            break
    device.release_cached_memory()
    return 2 * size**3 / seconds


def _product_seconds(device: Device, dtype: torch.dtype, size: int) -> float:
    # Not zeros, which a chip multiplies with less power, and so at a higher clock.
    matrix = torch.randn(size, generator=torch.Generator()).to(device.torch_device, dtype)
    matrix = torch.outer(matrix, matrix)
    times = []
    for _ in range(_TRIES):
        device.synchronize()
        started = time.perf_counter()
        matrix @ matrix
        device.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)
