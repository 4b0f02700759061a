"""A model's size and the arithmetic of a pass over a batch, from its config.json alone."""

from pathlib import Path

import numpy as np
import torch

from agentic_rl.batching.sorted_rows import Cost, Work
from agentic_rl.devices.cpu import Cpu
from agentic_rl.models.architecture import active_expert_count, expert_count, read_config
from agentic_rl.models.family import Shapes
from agentic_rl.models.registry import can_branch, family_of
from agentic_rl.weights.hf_model import empty_model

_NOT_LAYERS = ("embed", "lm_head", "wte", "wpe", "vis", "connector", "mtp.")


def parameter_shapes(folder: Path) -> Shapes:
    if can_branch(config := read_config(folder)):
        return family_of(config).hf_shapes()
    model = empty_model(folder, Cpu(), torch.float32, None)
    return {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}


def read_cost(folder: Path, *, critic: bool = False) -> Cost:
    config, layers, attention = read_config(folder).get_text_config(), 0.0, 0
    used = active_expert_count(config) / expert_count(config) if expert_count(config) else 1
    for name, shape in parameter_shapes(folder).items():
        if len(shape) > 1 and not any(word in name for word in _NOT_LAYERS):
            layers += np.prod(shape) * (used if ".experts." in name else 1)
        if name.endswith("self_attn.o_proj.weight") and "vis" not in name:
            attention += 2 * shape[1]
    return Cost(float(layers), attention, config.hidden_size * (1 if critic else config.vocab_size))


def flops_of_pass(cost: Cost, work: Work, *, trains: bool, has_frozen_weights: bool) -> float:
    forward, products = cost.of(work), cost.of(work._replace(pairs=0))
    # A backward pass repeats a product for each of its two factors that needs a gradient.
    backward = 2 * forward - has_frozen_weights * products
    return float(2 * (forward + trains * backward))
