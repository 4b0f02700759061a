"""A Megatron trainer in which only adapters learn."""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.batch import Batch
from agentic_rl.models.registry import read_architecture
from agentic_rl.trainers.megatron.adapter_layout import AdapterLayout
from agentic_rl.trainers.megatron.lora import Lora
from agentic_rl.trainers.megatron.placement import Packed, Placement
from agentic_rl.trainers.megatron.shards import Shards
from agentic_rl.trainers.megatron.trainer import MegatronTrainer
from agentic_rl.weights.pieces import Shape
from agentic_rl.weights.trained import read_adapters, write_adapters
from agentic_rl.weights.transports import Gathering

_VALUE_HEAD = "value_head.weight"


class LoraTrainer(MegatronTrainer):
    _weights_folder = "adapters"

    def offload(self, *, keep_weights: bool) -> None:
        super().offload(keep_weights=keep_weights)
        if not keep_weights:
            self._memory.move_to_host(self._learning.parameters.values())

    def export(self, folder: Path) -> None:
        is_first, settings = dist.get_rank() == 0, self._settings
        parameters, read = self._learning.parameters, self._memory.readable
        gathering = self._learning.gather(lambda name: read(parameters[name]), torch.float32)
        matrices = {name: matrix.to("cpu", copy=True) for name, matrix in gathering if is_first}
        super().export(folder)
        if is_first:  # after every collective, as it may fail
            alpha, base = settings.config.lora_alpha, settings.model.path
            write_adapters(read_adapters(matrices), alpha, base, folder / "adapter")

    def checkpoint_bytes(self) -> int:
        layout = self._adapter_layout
        shapes = (shape for name in layout.adapted for shape in layout.matrices(name).values())
        return 12 * (sum(map(math.prod, shapes)) + self._is_critic * layout.config.hidden_size)

    def without_adapters(self) -> "BaseWeights":
        return BaseWeights(self)

    def _choose_what_learns(self) -> Shards:
        keys = self._settings.config
        self._adapter_layout = AdapterLayout(
            read_architecture(self._source),
            self._settings.parallelism.tensor,
            lora_rank=keys.lora_rank or 0,
            lora_targets=keys.lora_targets,
        )
        self._lora = Lora(self._chunks, self._adapter_layout, keys.lora_alpha)
        learning = dict(self._lora.parameters)
        if (head := self._shards.parameters.get(_VALUE_HEAD)) is not None:
            head.data = head.data.float()  # so that all that learns is in one buffer
            head.requires_grad_()
            learning[_VALUE_HEAD] = head
        self._memory.freeze(p for p in self._shards.parameters.values() if not p.requires_grad)
        return Shards(learning, self._adapter_layout)

    def _whole_parameters(self) -> Gathering:
        """Gathers the weights, with the adapters merged into copies.

        The base never changes, so no rounding adds up.
        """
        parameters, read, dtype = (
            self._shards.parameters,
            self._memory.readable,
            self._settings.dtype,
        )

        def shard_of(name: str) -> Tensor:
            weight, adapter = read(parameters[name]), self._lora.by_weight.get(name)
            return adapter.merged(weight, read(adapter.shard)) if adapter else weight.to(dtype)

        return self._shards.gather(shard_of, dtype)

    def _placement(
        self, find: Callable[..., Placement], name: str, shape: Shape, rank: int
    ) -> Placement | Packed:
        if name == _VALUE_HEAD:
            return super()._placement(find, name, shape, rank)
        return Packed(self._adapter_layout.matrices(name), rank * math.prod(shape))


class BaseWeights:
    """The starting model, as the policy with its adapters switched off. It costs no memory."""

    def __init__(self, policy: LoraTrainer) -> None:
        self._policy, self._lora = policy, policy._lora
        self._chunks = policy._chunks  # in which a student finds its teacher's head

    def sizing(self) -> Sizing:
        return self._policy.sizing()

    def score(self, share: Share) -> SharePass | None:
        with self._lora.switched_off():
            return self._policy.score(share)

    def predict(self, micro_batches: list[Batch]) -> list[Tensor]:
        with self._lora.switched_off():
            return self._policy.predict(micro_batches)

    def offload(self, *, keep_weights: bool) -> None:
        """Does nothing, as it has no tensors of its own."""

    def restore(self) -> None:
        """Does nothing, as it has no tensors of its own."""
