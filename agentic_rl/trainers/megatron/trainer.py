"""A Megatron model that also learns, with Megatron's distributed Adam."""

import functools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.model import Loss
from agentic_rl.devices.offload import Offload
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.megatron.host_adam import HostAdam
from agentic_rl.trainers.megatron.model import MegatronModel
from agentic_rl.trainers.megatron.shards import replica_group
from agentic_rl.trainers.ranks import ADAM_FILE, MOMENTS, clipping_factor, write_gathered

KINDS = ("weights", *MOMENTS)


class MegatronTrainer(MegatronModel):
    def __init__(self, folder: Path, settings: TrainerSettings, *, critic: bool = False) -> None:
        super().__init__(folder, settings, critic=critic)
        config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._wrapped = [DistributedDataParallel(c.config, config, c) for c in self._chunks]
        self._optimizer = make_optimizer(self._wrapped, settings)
        self._state = AdamState(self._optimizer, self._shards.parameters, self._memory)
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
        self._optimizer.step_with_ready_grads()
        return norm

    def offload(self, *, keep_weights: bool) -> None:
        assert not self._is_accumulating, "the gradient would be lost"
        buffers = (b for c in self._wrapped for b in c.buffers + c.expert_parallel_buffers)
        self._memory.discard(buffer.grad_data for buffer in buffers)
        if not self._settings.config.adam_on_host:
            self._memory.move_to_host(self._state.tensors())
        super().offload(keep_weights=keep_weights)

    def save(self, folder: Path) -> None:
        """Writes float32 tensors under Hugging Face's names, whatever the layout and precision."""
        for kind in KINDS:
            shard_of = functools.partial(self._state.get, kind)
            write_gathered(self._shards.gather(shard_of, torch.float32), folder / kind)
        if dist.get_rank() == 0:
            (folder / ADAM_FILE).write_text(json.dumps({"updates": self._state.updates}))

    def load(self, folder: Path) -> None:
        for kind in KINDS:
            self._shards.read(folder / kind, functools.partial(self._state.set, kind))
        self._shards.read(folder / "weights", self._set_weight)
        self._state.updates = json.loads((folder / ADAM_FILE).read_bytes())["updates"]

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

    def __init__(
        self, optimizer: Any, parameters: dict[str, nn.Parameter], memory: Offload
    ) -> None:
        self._memory = memory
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

    def get(self, kind: str, name: str) -> Tensor:
        """Joins a parameter's stretches. It is collective over the ranks that hold them."""
        parameter = self._parameters[name]
        whole = torch.zeros_like(parameter, dtype=torch.float32)
        if parameter in self._owned:
            span, tensors = self._owned[parameter]
            whole.view(-1)[span] = self._memory.readable(tensors[kind])
        dist.all_reduce(whole, group=replica_group(name))
        return whole

    def set(self, kind: str, name: str, whole: Tensor) -> None:
        if (parameter := self._parameters[name]) in self._owned:
            span, tensors = self._owned[parameter]
            tensors[kind].copy_(whole.flatten()[span])

    def tensors(self) -> list[Tensor]:
        """All that this rank owns. In float32 the master weights are views of the model's own."""
        return [tensors[kind] for _, tensors in self._owned.values() for kind in KINDS]

    @property
    def updates(self) -> int:
        return max(int(tensors["step"]) for _, tensors in self._owned.values())

    @updates.setter
    def updates(self, count: int) -> None:
        for _, tensors in self._owned.values():
            tensors["step"].fill_(count)
