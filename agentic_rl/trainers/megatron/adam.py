"""Megatron's distributed Adam, and its state seen parameter by parameter."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor, nn

from agentic_rl.devices.offload import Offload
from agentic_rl.trainers.megatron.shards import replica_group
from agentic_rl.trainers.settings import AdamSettings
from agentic_rl.trainers.writing import MOMENTS

KINDS = ("weights", *MOMENTS)


def make_optimizer(chunks: Sequence[nn.Module], dtype: torch.dtype, adam: AdamSettings) -> Any:
    config = OptimizerConfig(
        lr=0.0,  # each step brings its own
        adam_beta1=adam.betas[0],
        adam_beta2=adam.betas[1],
        adam_eps=adam.eps,
        weight_decay=adam.weight_decay,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        use_distributed_optimizer=True,
    )
    optimizer = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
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
                state = {moment: torch.zeros_like(master) for moment in MOMENTS}
                state["step"] = master.new_zeros(())
                part.optimizer.state[master] = state
                span = part._get_model_param_range_map(parameter)["param"]
                self._owned[parameter] = slice(span.start, span.end), state | {"weights": master}

    def get(self, kind: str, name: str) -> Tensor:
        """Collective over the ranks that hold this parameter."""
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
        """In float32 the master weights are views of the model's own."""
        return [tensors[kind] for _, tensors in self._owned.values() for kind in KINDS]

    @property
    def updates(self) -> int:
        return max(int(tensors["step"]) for _, tensors in self._owned.values())

    @updates.setter
    def updates(self, count: int) -> None:
        for _, tensors in self._owned.values():
            tensors["step"].fill_(count)
