"""The mapping between PEFT's adapter matrices and the shards that Megatron's ranks hold."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from agentic_rl.models.family import ROWS, Shapes
from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.trainers.lora import targets_among
from agentic_rl.weights.trained import matrix_names
from agentic_rl.weights.transports import carve

ADAPTERS = "adapters"  # the parameter that a linear module gains, beside its `weight`


@dataclass(frozen=True, kw_only=True)
class AdapterLayout(McoreLayout):
    """A fused module has an adapter for each of its Hugging Face layers.

    Their matrices lie end to end in one parameter, which the tensor-parallel ranks share evenly.
    A split by heads would be uneven, and leave a copy of the other matrix on every rank.
    """

    lora_rank: int
    lora_targets: tuple[str, ...]

    @cached_property
    def adapted(self) -> dict[str, Shapes]:
        """By the name of each such parameter: the layers that it adapts, with their shapes."""
        linear: dict[str, Shapes] = {}
        for layer in range(self.config.num_hidden_layers):
            for name in self.family.modules_of(layer):
                # In transformers, routers and routed experts are no linear layers.
                if ".linear_" in name and "{}" not in name:
                    parts = self.parts(f"decoder.layers.{layer}.{name}.weight")
                    shapes = {n.removesuffix(".weight"): shape for n, shape in parts.items()}
                    linear[f"decoder.layers.{layer}.{name}.{ADAPTERS}"] = shapes
        every = [layer for shapes in linear.values() for layer in shapes]
        targets = set(targets_among(every, self.lora_targets))
        return {
            name: {layer: shape for layer, shape in shapes.items() if layer in targets}
            for name, shapes in linear.items()
            if targets.intersection(shapes)
        }

    def parts(self, weight: str) -> Shapes:
        """Returns the shapes of the Hugging Face weights that are fused in this one."""
        shapes = self._module(weight)[1].parts.values()
        return dict(zip(self.hf_names(weight), shapes, strict=True))

    def matrices(self, name: str) -> Shapes:
        """Returns the shapes of those in this parameter, in their order."""
        shapes: Shapes = {}
        for layer, (outputs, inputs) in self.adapted[name].items():
            down, up = matrix_names(layer)
            shapes |= {down: (self.lora_rank, inputs), up: (outputs, self.lora_rank)}
        return shapes

    def unpack(self, name: str, whole: Tensor) -> dict[str, Tensor]:
        """Returns views of the matrices in all the ranks' shards together."""
        shapes = {matrix: torch.Size(shape) for matrix, shape in self.matrices(name).items()}
        return carve(whole.view(-1)[: sum(map(math.prod, shapes.values()))], shapes)

    def dimension(self, mcore_name: str) -> int | None:
        return ROWS if mcore_name in self.adapted else super().dimension(mcore_name)

    def to_hf(self, mcore_name: str, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        if mcore_name in self.adapted:
            return iter(self.unpack(mcore_name, torch.cat(list(shards))).items())
        return super().to_hf(mcore_name, shards)

    def shard_shapes(self) -> Shapes:
        """The last rank's may end in padding. They have two sides, or they would not decay."""
        rows = {name: sum(map(sum, shapes.values())) for name, shapes in self.adapted.items()}
        return {n: (math.ceil(r / self.tensor_parallel), self.lora_rank) for n, r in rows.items()}
