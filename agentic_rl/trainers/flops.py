"""A model's size, the arithmetic of a pass, and the share of the devices' rate that it gets."""

from pathlib import Path

import numpy as np
import torch

from agentic_rl.batching.sorted_rows import Cost, Work
from agentic_rl.core.loop import Metrics
from agentic_rl.devices.cpu import Cpu
from agentic_rl.devices.profiling import Tracer, measure_peak_flops
from agentic_rl.models.architecture import active_expert_count, expert_count, read_config
from agentic_rl.models.family import Shapes
from agentic_rl.models.registry import can_branch, family_of
from agentic_rl.runtime.stopwatch import Stopwatch
from agentic_rl.trainers.backend import TrainerSettings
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


class TrainerMeter:
    def __init__(self, folder: Path, settings: TrainerSettings) -> None:
        self._settings, self._peak = settings, settings.peak_flops
        self._costs = {
            role: read_cost(Path(spec.path or folder), critic=spec.is_critic)
            for role, spec in settings.models.items()
        }
        self._tracer = Tracer(self._settings.device, "trainer")
        self.start(None)

    def start(self, traces: Path | None) -> None:
        self.busy, self._flops = Stopwatch(), 0.0
        self._tracer.switch(traces)

    def count(self, role: str, work: Work, *, trains: bool) -> None:
        cost, has_adapters = self._costs[role], bool(self._settings.config.lora_rank)
        self._flops += flops_of_pass(cost, work, trains=trains, has_frozen_weights=has_adapters)

    def stop(self) -> Metrics:
        self._tracer.switch(None)
        settings, seconds = self._settings, self.busy.seconds
        self._peak = self._peak or measure_peak_flops(settings.device, settings.dtype)
        possible = self._peak * settings.parallelism.ranks * seconds
        return {
            "time/trainer_busy": seconds,
            "speed/mfu": self._flops / possible if possible else 0.0,
            "speed/peak_tflops": self._peak / 1e12,
        }
