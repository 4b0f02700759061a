"""AdamW with its master weights and moments in the host's memory."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from agentic_rl.devices.device import Device
from agentic_rl.devices.offload import host_buffer
from agentic_rl.runtime import heartbeat
from agentic_rl.trainers.ranks import MOMENTS

_BUCKET_VALUES = 2**25
# Some values of each parameter: the parameter, their place in it, and their place in the bucket.
_Bucket = list[tuple[Tensor, slice, slice]]


class HostAdam:
    """Takes the place of the optimizer inside Megatron's distributed one.

    Its parameters are flat stretches of the model's own, with gradients in `decoupled_grad`.
    Megatron's `HybridDeviceOptimizer` offloads only CUDA tensors, and keeps a second copy of every
    gradient on the host. Here the gradients pass through one small bucket.
    """

    def __init__(self, param_groups: list[dict[str, Any]], device: Device) -> None:
        self.param_groups, self._device = param_groups, device
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for parameter in (p for group in param_groups for p in group["params"]):
            state = {kind: torch.empty(parameter.shape) for kind in ("weights", *MOMENTS)}
            state["weights"].copy_(parameter.detach())
            for moment in () if parameter.is_meta else MOMENTS:  # a dry run has no values
                state[moment].zero_()
            self.state[parameter] = state | {"step": torch.zeros(())}
        size = min(_BUCKET_VALUES, sum(parameter.numel() for parameter in self.state))
        self._bucket = host_buffer(size, torch.float32, device.torch_device)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for bucket in _buckets(group["params"], len(self._bucket)):
                for parameter, own, place in bucket:
                    gradient = vars(parameter)["decoupled_grad"][own]
                    self._bucket[place].copy_(gradient, non_blocking=True)
                self._device.synchronize()
                if not bucket[0][0].is_meta:
                    self._update(bucket, group)
                for parameter, own, place in bucket:
                    parameter[own].copy_(self._as(parameter, place), non_blocking=True)
                heartbeat.beat()
        for state in self.state.values():
            state["step"] += 1

    def _update(self, bucket: _Bucket, group: dict[str, Any]) -> None:
        """Applies the bucket's gradients, and leaves the new weights in their place."""
        masters, means, squares = (
            [self.state[parameter][kind][own] for parameter, own, _ in bucket]
            for kind in ("weights", *MOMENTS)
        )
        adamw(
            masters,
            [self._bucket[place] for _, _, place in bucket],
            means,
            squares,
            max_exp_avg_sqs=[],
            state_steps=[self.state[parameter]["step"].clone() for parameter, _, _ in bucket],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{key: group[key] for key in ("lr", "weight_decay", "eps")},
        )
        for (parameter, _, place), master in zip(bucket, masters, strict=True):
            self._as(parameter, place).copy_(master)

    def _as(self, parameter: Tensor, place: slice) -> Tensor:
        """Room in the bucket for as many values of the parameter's type."""
        return self._bucket[place].view(parameter.dtype)[: place.stop - place.start]


def _buckets(parameters: list[Tensor], size: int) -> Iterator[_Bucket]:
    bucket: _Bucket = []
    used = 0
    for parameter in parameters:
        for start in range(0, len(parameter), size):
            count = min(size, len(parameter) - start)
            if used + count > size:
                yield bucket
                bucket, used = [], 0
            bucket.append((parameter, slice(start, start + count), slice(used, used + count)))
            used += count
    if bucket:
        yield bucket
