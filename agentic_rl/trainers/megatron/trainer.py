"""A Megatron model that also learns, with Megatron's distributed Adam."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.model import Loss
from agentic_rl.models.mcore_layout import McoreLayout, is_expert
from agentic_rl.models.registry import read_architecture
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.megatron.host_adam import HostAdam
from agentic_rl.trainers.megatron.model import MegatronModel
from agentic_rl.trainers.megatron.placement import Packed, Placement
from agentic_rl.trainers.megatron.shards import Shards, replica_group
from agentic_rl.trainers.ranks import MOMENTS, clipping_factor
from agentic_rl.trainers.saving import SavesInPieces, Snapshot, saved_updates
from agentic_rl.weights.pieces import Piece, Shape, open_tensors, read_pieces

KINDS = ("weights", *MOMENTS)


class MegatronTrainer(MegatronModel, SavesInPieces):
    """One rank's part of a model that learns, with its gradient and its optimizer."""

    _weights_folder = "weights"  # of a checkpoint

    def __init__(self, folder: Path, settings: TrainerSettings, *, critic: bool = False) -> None:
        super().__init__(folder, settings, critic=critic)
        self._learning = self._choose_what_learns()
        config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._wrapped = [DistributedDataParallel(c.config, config, c) for c in self._chunks]
        self._optimizer = make_optimizer(self._wrapped, settings)
        self._state = AdamState(self._optimizer, self._learning.parameters)
        self._is_accumulating = False

    def forward_backward(
        self, share: Share, loss: Loss[Any], teacher: MegatronModel | None = None
    ) -> SharePass | None:
        self._begin_gradient()
        return self._run(self._wrapped, share, loss, teacher)

    @torch.no_grad()
    def step(self, lr: float, denominator: float = 1.0) -> float:
        """The stages of Megatron's own `step`, which would apply a gradient that is not finite."""
        self._begin_gradient()
        self._finish_gradient()
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm()) / denominator
        if not math.isfinite(norm):
            return norm
        factor = clipping_factor(norm, self._settings.config.max_grad_norm) / denominator
        if factor != 1:
            for chunk in self._wrapped:  # the optimizer's gradients are views of these buffers
                chunk.scale_gradients(factor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._wait_for_copy()
        self._optimizer.step_with_ready_grads()
        return norm

    def offload(self, *, keep_weights: bool) -> None:
        self._wait_for_copy()
        buffers = (b for c in self._wrapped for b in c.buffers + c.expert_parallel_buffers)
        put_away = self._memory.move_to_host if self._is_accumulating else self._memory.discard
        put_away(buffer.grad_data for buffer in buffers)
        if not self._settings.config.adam_on_host:
            self._memory.move_to_host(self._state.tensors())
        super().offload(keep_weights=keep_weights)

    def snapshot(self) -> Snapshot:
        """Float32 pieces under Hugging Face's names, whatever the layout and precision."""
        state: dict[str, list[Piece]] = {kind: [] for kind in KINDS}
        for name, placement in self._to_write.items():
            for kind, start, values in self._state.stretches(name):
                state[kind] += placement.pieces(self._memory.current(values), start)
        return Snapshot({self._folder(kind): state[kind] for kind in KINDS}, self._state.updates)

    def load(self, folder: Path) -> None:
        self._wait_for_copy()
        state: dict[str, list[Piece]] = {kind: [] for kind in KINDS}
        rank = parallel_state.get_tensor_model_parallel_rank()
        for name, tensor in self._learning.parameters.items():
            placement = self._placement(Placement.to_read, name, tuple(tensor.shape), rank)
            state["weights"] += placement.pieces(tensor.detach().view(-1))
            for kind, start, values in self._state.stretches(name):
                if values.untyped_storage() is not tensor.untyped_storage():
                    state[kind] += placement.pieces(values.detach(), start)
        shapes = self._saved_shapes()
        for kind in KINDS:
            files = open_tensors(folder / self._folder(kind))
            files.require_shapes(shapes)
            read_pieces(files, state[kind])
        self._state.updates = saved_updates(folder)

    def _choose_what_learns(self) -> Shards:
        """Returns the parameters that get gradients and Adam's state, and that are saved."""
        return self._shards

    def _folder(self, kind: str) -> str:
        return self._weights_folder if kind == "weights" else kind

    def _placement(
        self, find: Callable[..., Placement], name: str, shape: Shape, rank: int
    ) -> Placement | Packed:
        return find(self._mapping, name, shape, rank)

    @functools.cached_property
    def _mapping(self) -> McoreLayout:
        return McoreLayout(read_architecture(self._source), self._settings.parallelism.tensor)

    @functools.cached_property
    def _to_write(self) -> dict[str, Placement | Packed]:
        """The placements of the tensors that this rank and its replicas write."""
        placements, tensor_rank = {}, parallel_state.get_tensor_model_parallel_rank()
        for name, tensor in self._learning.parameters.items():
            if not getattr(tensor, "shared", False):  # the last stage's copy of a tied embedding
                # An expert's replicas include the tensor-parallel ranks. Of any other tensor that
                # those do not split, only the first has rows in the placement.
                rank = 0 if is_expert(name) else tensor_rank
                placements[name] = self._placement(
                    Placement.to_write, name, tuple(tensor.shape), rank
                )
        return placements

    def _saved_shapes(self) -> dict[str, Shape]:
        """Returns the shape of every tensor in this model's checkpoint. It is collective."""
        own = [p.shapes for name, p in self._to_write.items() if replica_group(name).rank() == 0]
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        return {
            name: shape for theirs in everyone for some in theirs for name, shape in some.items()
        }

    def _begin_gradient(self) -> None:
        if not self._is_accumulating:
            for chunk in self._wrapped:
                chunk.zero_grad_buffer()
            self._optimizer.zero_grad()
        self._is_accumulating = True

    def _finish_gradient(self) -> None:
        """Sums it over the ranks, once for however many passes."""
        if self._is_accumulating:
            finalize_model_grads(self._wrapped)
        self._is_accumulating = False


def make_optimizer(chunks: Sequence[nn.Module], settings: TrainerSettings) -> Any:
    keys, dtype = settings.config, settings.dtype
    config = OptimizerConfig(
        lr=0.0,  # each step brings its own
        adam_beta1=keys.adam_betas[0],
        adam_beta2=keys.adam_betas[1],
        adam_eps=keys.adam_eps,
        weight_decay=keys.weight_decay,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=True,
    )
    # With this, Megatron leaves the master weights to the optimizer inside, as it does for
    # Transformer Engine's. Its public switch would insist on that library.
    config.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = keys.adam_on_host
    optimizer = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
    for part in optimizer.chained_optimizers if keys.adam_on_host else ():
        part.optimizer = HostAdam(part.optimizer.param_groups, settings.device)
    for group in optimizer.param_groups:
        group["fused"] = True  # Megatron leaves torch's AdamW on its slowest implementation
        group["weight_decay"] *= group["wd_mult"]  # spares norms and biases, as its scheduler would
    return optimizer


class AdamState:
    """Data-parallel ranks each own a stretch of a parameter's master weights and moments."""

    def __init__(self, optimizer: Any, parameters: dict[str, nn.Parameter]) -> None:
        self._parameters = parameters
        self._owned: dict[nn.Parameter, tuple[slice, dict[str, Tensor]]] = {}
        for part in optimizer.chained_optimizers:  # experts have one of their own
            for parameter, (group, index) in part.model_param_group_index_map.items():
                master = part.optimizer.param_groups[group]["params"][index]
                # Torch would wait for the first step, but a checkpoint is loaded before it.
                if master not in part.optimizer.state:
                    moments = {moment: torch.zeros_like(master) for moment in MOMENTS}
                    part.optimizer.state[master] = moments | {"step": master.new_zeros(())}
                state = {"weights": master} | part.optimizer.state[master]
                span = part._get_model_param_range_map(parameter)["param"]
                self._owned[parameter] = slice(span.start, span.end), state

    def stretches(self, name: str) -> Iterator[tuple[str, int, Tensor]]:
        """This rank's values of each kind, if any, and their start in the flattened parameter."""
        if (parameter := self._parameters[name]) in self._owned:
            span, tensors = self._owned[parameter]
            yield from ((kind, span.start, tensors[kind]) for kind in KINDS)

    def tensors(self) -> list[Tensor]:
        """All that this rank owns. In float32 the master weights are views of the model's own."""
        return [tensors[kind] for _, tensors in self._owned.values() for kind in KINDS]

    @property
    def updates(self) -> int:
        """The number of Adam's steps so far.

        Of small adapters, a rank after the first may own nothing but padding.
        """
        return max((int(tensors["step"]) for _, tensors in self._owned.values()), default=0)

    @updates.setter
    def updates(self, count: int) -> None:
        for _, tensors in self._owned.values():
            tensors["step"].fill_(count)
