"""A profiler's trace of what one thread computes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.devices.device import Device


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
