"""A model's shapes, from its config.json alone."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from agentic_rl.devices.cpu import Cpu
from agentic_rl.devices.device import Device
from agentic_rl.weights.architecture import can_branch, has_vision, read_config
from agentic_rl.weights.shapes import Shapes, hf_shapes


def empty_model(folder: Path, device: Device, dtype: torch.dtype, attention: str | None) -> Any:
    """What `load_model` returns, on the meta device."""
    config = read_config(folder)
    auto_class: Any = AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM
    experts = None if device.has_grouped_matmul else "eager"
    with torch.device("meta"):
        model = auto_class.from_config(
            config, dtype=dtype, attn_implementation=attention, experts_implementation=experts
        )
    return model.eval()


def parameter_shapes(folder: Path) -> Shapes:
    if can_branch(config := read_config(folder)):
        return hf_shapes(config)
    model = empty_model(folder, Cpu(), torch.float32, None)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
