"""A Megatron model that also learns, with Megatron's distributed optimizer."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)

from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.model import Loss
from agentic_rl.trainers.gradient import clipping_factor
from agentic_rl.trainers.megatron.adam import KINDS, AdamState, make_optimizer
from agentic_rl.trainers.megatron.model import MegatronModel
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings
from agentic_rl.trainers.writing import ADAM_FILE, write_gathered


class MegatronTrainer(MegatronModel):
    def __init__(
        self, folder: Path, settings: ComputeSettings, adam: AdamSettings, *, critic: bool = False
    ) -> None:
        super().__init__(folder, settings, critic=critic)
        self._max_grad_norm = adam.max_grad_norm
        config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._wrapped = [DistributedDataParallel(c.config, config, c) for c in self._chunks]
        self._optimizer = make_optimizer(self._wrapped, settings.dtype, adam)
        self._state = AdamState(self._optimizer, self._shards.parameters, self._memory)

    def forward_backward(
        self, share: Share, loss: Loss[Any], teacher: MegatronModel | None = None
    ) -> SharePass | None:
        for chunk in self._wrapped:
            chunk.zero_grad_buffer()
        self._optimizer.zero_grad()
        result = self._run(self._wrapped, share, loss, teacher)
        finalize_model_grads(self._wrapped)
        return result

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """The stages of Megatron's own `step`, which would apply a gradient that is not finite."""
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        if (factor := clipping_factor(norm, self._max_grad_norm)) < 1:
            for chunk in self._wrapped:  # the optimizer's gradients are views of these buffers
                chunk.scale_gradients(factor)
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step_with_ready_grads()
        return norm

    def offload(self, *, keep_weights: bool) -> None:
        buffers = (b for c in self._wrapped for b in c.buffers + c.expert_parallel_buffers)
        self._memory.discard(buffer.grad_data for buffer in buffers)
        self._memory.move_to_host(self._state.tensors())
        super().offload(keep_weights=keep_weights)

    def save(self, folder: Path) -> None:
        """Under Hugging Face's names and in float32, whatever the layout and the precision."""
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
