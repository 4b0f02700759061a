"""Low-rank adapters, through peft."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.lora import targets_among
from agentic_rl.weights.trained import write_adapters

_NAME = "default"
Whole = Callable[[Tensor], Tensor]  # gathers a sharded parameter


class Lora:
    def __init__(self, model: Any, settings: TrainerSettings) -> None:
        import peft

        keys = settings.config
        names = _targets(model, keys.lora_targets)
        self._alpha, self._base = keys.lora_alpha, settings.model.path
        config = peft.LoraConfig(
            r=keys.lora_rank or 0, lora_alpha=self._alpha, target_modules=names
        )
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # the same on all ranks
            peft.inject_adapter_in_model(config, model)
        self._layers = {name: model.get_submodule(name) for name in names}

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Scales the adapters to zero. peft's own switch would freeze them behind FSDP's back."""
        scales = [(layer.scaling, layer.scaling[_NAME]) for layer in self._layers.values()]
        try:
            for scaling, _ in scales:
                scaling[_NAME] = 0.0
            yield
        finally:
            for scaling, scale in scales:
                scaling[_NAME] = scale

    def merged(self, model: nn.Module, whole: Whole) -> Iterator[tuple[str, Tensor]]:
        """The parameters of a model without adapters that computes the same."""
        for name, parameter in model.named_parameters():
            owner, _, kind = name.rpartition(".base_layer.")
            if owner and kind == "weight":
                down, up = map(whole, self._matrices(owner))
                yield (
                    f"{owner}.weight",
                    whole(parameter) + self._layers[owner].scaling[_NAME] * up @ down,
                )
            elif ".lora_" not in name:
                yield name.replace(".base_layer.", "."), whole(parameter)

    def export(self, folder: Path, whole: Whole) -> None:
        """Writes the adapters as `PeftModel.from_pretrained` reads them."""
        adapters = {}
        for name in self._layers:
            down, up = (whole(matrix).cpu() for matrix in self._matrices(name))
            adapters[name] = down, up
        if dist.get_rank() == 0:
            write_adapters(adapters, self._alpha, self._base, folder)

    def _matrices(self, name: str) -> tuple[Tensor, Tensor]:
        return self._layers[name].lora_A[_NAME].weight, self._layers[name].lora_B[_NAME].weight


def _targets(model: Any, wanted: tuple[str, ...]) -> list[str]:
    inside = set(model.get_decoder().modules()) - {model.get_output_embeddings()}
    linear = [n for n, m in model.named_modules() if isinstance(m, nn.Linear) and m in inside]
    return targets_among(linear, wanted)
