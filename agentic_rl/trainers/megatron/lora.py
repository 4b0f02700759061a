"""Low-rank adapters on Megatron's linear layers, which compute what PEFT's do."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn

from agentic_rl.models.family import COLUMNS, ROWS, WHOLE
from agentic_rl.trainers.megatron.adapter_layout import ADAPTERS, AdapterLayout
from agentic_rl.trainers.megatron.gpt import ForestGPT
from agentic_rl.weights.trained import matrix_names, merged


class Lora:
    """Freezes a rank's layers, and gives them adapters in float32."""

    def __init__(self, chunks: Sequence[ForestGPT], layout: AdapterLayout, alpha: int) -> None:
        self.parameters: dict[str, nn.Parameter] = {}
        self.by_weight: dict[str, Adapter] = {}
        shapes = layout.shard_shapes()
        for chunk in chunks:
            _freeze(chunk)
            owners = {getattr(module, "weight", None): module for module in chunk.modules()}
            for weight_name, weight in list(chunk.globally_named_parameters()):
                if (name := weight_name.removesuffix("weight") + ADAPTERS) in shapes:
                    initial = _initial_shard(layout, name, shapes[name])
                    self.parameters[name] = nn.Parameter(initial.to(weight.device, copy=True))
                    linear, is_by_token = owners[weight], chunk.config.sequence_parallel
                    linear.register_parameter(ADAPTERS, self.parameters[name])
                    adapter = Adapter(layout, name, self.parameters[name], alpha, is_by_token)
                    linear.register_forward_hook(adapter.add_to_output)
                    self.by_weight[weight_name] = adapter

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        try:
            for adapter in self.by_weight.values():
                adapter.is_on = False
            yield
        finally:
            for adapter in self.by_weight.values():
                adapter.is_on = True


class Adapter:
    """The adapters of one linear module, as one pair of matrices that is split as its weight is."""

    def __init__(
        self, layout: AdapterLayout, name: str, shard: Tensor, alpha: int, is_by_token: bool
    ) -> None:
        self.shard, self.is_on = shard, True
        self._layout, self._name, self._scale = layout, name, alpha / layout.lora_rank
        self._weight_name = name.removesuffix(ADAPTERS) + "weight"
        self._split = layout.dimension(self._weight_name)
        self._is_by_token = is_by_token  # whether each rank has its own tokens between modules

    def add_to_output(self, _: nn.Module, inputs: tuple[Tensor], output: Any) -> Any:
        """A forward hook. Megatron's linear modules return a bias too, and torch's do not."""
        if not self.is_on:
            return output
        if isinstance(output, Tensor):
            return self._added(inputs[0], output)
        return self._added(inputs[0], output[0]), output[1]

    def merged(self, weight: Tensor, shard: Tensor) -> Tensor:
        """Returns a copy of this rank's weight that computes the same alone. It is collective."""
        return merged(weight, *self._pair(shard), self._scale, weight.dtype)

    def _added(self, x: Tensor, output: Tensor) -> Tensor:
        down, up = self._pair(self.shard)
        if not self._is_by_token:  # then all ranks do alike what the weight's split leaves whole
            down = down if self._split == COLUMNS else self._counted_once(down)
            up = up if self._split == ROWS else self._counted_once(up)
        # Unlike torch's, this product keeps `x` itself and not a view, so `x` can be rederived.
        narrow = tensor_parallel.linear_with_grad_accumulation_and_async_allreduce(
            x,
            down.to(x.dtype),
            bias=None,
            gradient_accumulation_fusion=False,
            allreduce_dgrad=False,
            sequence_parallel=False,
        )
        narrow = self._exchanged(narrow).flatten(0, 1)
        total = torch.addmm(output.flatten(0, 1), narrow, up.to(x.dtype).T, alpha=self._scale)
        return total.view_as(output)

    def _pair(self, shard: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's down [layers x LoRA's rank, inputs] and up [outputs, the same] matrices."""
        layout, rank = self._layout, parallel_state.get_tensor_model_parallel_rank()
        # Its backward pass sums the ranks' gradients, and leaves each rank those of its shard.
        whole = tensor_parallel.gather_from_sequence_parallel_region(shard)
        matrices, downs, ups = layout.unpack(self._name, whole), [], {}
        for name, (outputs, _) in layout.parts(self._weight_name).items():
            down, up = matrix_names(name.removesuffix(".weight"))
            downs += [matrices[down]] if down in matrices else []
            ups[name] = matrices[up] if up in matrices else whole.new_zeros(outputs, 0)
        # Each layer's rows read only its own part of the narrow values.
        blocks = torch.block_diag(*ups.values()).split([len(up) for up in ups.values()])
        if self._split == COLUMNS:
            own = layout.shard(self._weight_name, dict(zip(ups, downs, strict=True)), rank)
            return own, blocks[0]
        own = layout.shard(self._weight_name, dict(zip(ups, blocks, strict=True)), rank)
        return torch.cat(downs), own

    def _exchanged(self, narrow: Tensor) -> Tensor:
        """What the module does to its input or output among the ranks, done to far fewer values."""
        if self._split is WHOLE:
            return narrow
        if self._split == ROWS:
            if self._is_by_token:
                return tensor_parallel.gather_from_sequence_parallel_region(narrow)
            return tensor_parallel.copy_to_tensor_model_parallel_region(narrow)
        if self._is_by_token:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(narrow)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(narrow)

    def _counted_once(self, matrix: Tensor) -> Tensor:
        """For a matrix whose whole gradient every rank has, as the ranks' gradients are summed."""
        if matrix.requires_grad:
            matrix.register_hook(lambda gradient: gradient / self._layout.tensor_parallel)
        return matrix


def _initial_shard(layout: AdapterLayout, name: str, shape: tuple[int, ...]) -> Tensor:
    """PEFT's distribution. Each matrix is drawn whole from its name, so no layout changes it."""
    shards = torch.zeros(layout.tensor_parallel, *shape)
    matrices = layout.unpack(name, shards)
    for layer, (_, inputs) in layout.adapted[name].items():
        seeded, bound = torch.Generator().manual_seed(zlib.crc32(layer.encode())), inputs**-0.5
        matrices[matrix_names(layer)[0]].uniform_(-bound, bound, generator=seeded)
    return shards[parallel_state.get_tensor_model_parallel_rank()]


def _freeze(chunk: ForestGPT) -> None:
    chunk.requires_grad_(False)
    if chunk.pre_process:
        # A recomputed layer gets no backward pass unless its input needs a gradient.
        chunk.embedding.register_forward_hook(
            lambda _, __, output: output.requires_grad_(torch.is_grad_enabled())
        )
    # Megatron's buffers lay only learning experts end to end, where a grouped product needs them.
    for mlp in (layer.mlp for layer in chunk.decoder.layers if layer.is_moe_layer):
        for kind in ("linear_fc1", "linear_fc2"):
            weights = [getattr(expert, kind).weight for expert in mlp.experts.local_experts]
            for weight, place in zip(weights, torch.stack(weights), strict=True):
                weight.data = place
