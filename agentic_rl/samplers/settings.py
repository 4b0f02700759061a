"""The samplers' settings, which can be imported without their engines."""

from dataclasses import dataclass, field
from typing import Literal

import torch

from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.devices.device import Device

EMBEDDED_CACHE_SHARE = 1 / 8  # of the device's memory


@dataclass(frozen=True)
class EmbeddedSettings:
    device: Device
    dtype: torch.dtype
    context_tokens: int
    cache_tokens: int | None = None  # None fits them to the device
    step_tokens: int = 1024  # read in one forward pass
    max_running: int = 256
    shares_prefixes: bool = True
    template: TemplateChoice = field(default_factory=TemplateChoice)  # says where a turn ends


@dataclass(frozen=True)
class VllmSettings:
    device: Device
    dtype: torch.dtype
    context_tokens: int
    tensor_parallel: int = 1
    memory_fraction: float = 0.8  # of an accelerator, for weights, activations and cache
    sleep_level: Literal[1, 2] | None = 2  # None for an engine that only ever pauses
    capture_graphs: bool = True
    shares_prefixes: bool = True
    template: TemplateChoice = field(default_factory=TemplateChoice)  # says where a turn ends

    @property
    def sleeps_deeper_than_trusted(self) -> bool:
        return (self.sleep_level or 0) > self.device.trusted_sleep_level


SamplerSettings = EmbeddedSettings | VllmSettings
