"""The embedded sampler's settings, which can be imported without its model classes."""

from dataclasses import dataclass

import torch

from agentic_rl.devices.device import Device


@dataclass(frozen=True)
class EmbeddedSettings:
    device: Device
    dtype: torch.dtype
    context_tokens: int
    cache_tokens: int | None = None  # None fits them to the device
    step_tokens: int = 1024  # read in one forward pass
    max_running: int = 256
