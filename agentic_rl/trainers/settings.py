"""What a trainer needs to know, whichever back end it is."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import torch

from agentic_rl.batching.forest import MIN_SHARED_TOKENS
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device

Backend = Literal["megatron", "hf"]


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: int
    targets: tuple[str, ...] = ()  # none for all the language model's linear layers
    base_name: str | None = None  # for the exported adapter to name


@dataclass(frozen=True)
class ComputeSettings:
    device: Device
    dtype: torch.dtype
    micro_batch_tokens: int | None = None  # None fits them to the device
    min_shared_tokens: int | None = MIN_SHARED_TOKENS  # None shares no prefix
    parallelism: Parallelism = field(default_factory=Parallelism)
    recompute: bool | None = None  # None decides for each batch
    lora: LoraSettings | None = None
    names_as_in_memory: bool = False  # and not as in a checkpoint, for the weights that are sent
    template: TemplateChoice = field(default_factory=TemplateChoice)  # for the export


@dataclass(frozen=True)
class AdamSettings:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0


@dataclass(frozen=True)
class TrainerSettings:
    compute: ComputeSettings
    adam: AdamSettings
    with_reference: bool
    with_critic: bool
    offload: bool
    backend: Backend = "megatron"
    teachers: dict[str, Path] = field(default_factory=dict)
    peak_flops: float | None = None  # of one device; None measures it
