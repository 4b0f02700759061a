"""How data-parallel engines exchange their tokens around the experts, over gloo."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class GlooCommunicator(DeviceCommunicatorBase):
    """Gloo gathers and scatters only equal parts, so uneven ones go through a sum."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> Any:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.all2all_manager.combine(*args, **kwargs)

    def all_gatherv(self, parts: list[Tensor], dim: int, sizes: list[int]) -> list[Tensor]:
        def padded(part: Tensor) -> Tensor:
            shapes = ((*part.shape[:dim], size, *part.shape[dim + 1 :]) for size in sizes)
            pieces = list(map(part.new_zeros, shapes))
            pieces[self.rank_in_group] = part
            return torch.cat(pieces, dim)

        return [self.all_reduce(padded(part)) for part in parts]

    def reduce_scatterv(self, whole: Tensor, dim: int, sizes: list[int]) -> Tensor:
        return self.all_reduce(whole.clone()).split(sizes, dim)[self.rank_in_group]
