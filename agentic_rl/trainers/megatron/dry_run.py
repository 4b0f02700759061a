"""What stands in for weight files and the other ranks in a dry run of Megatron."""

from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.trainers.dry_run.stand_ins import stand_in
from agentic_rl.trainers.megatron import lora_trainer, model
from agentic_rl.trainers.megatron.shards import Shards


def install(parallelism: Parallelism) -> None:
    class AloneShards(Shards):
        def __init__(self, parameters: dict[str, torch.nn.Parameter], layout: McoreLayout) -> None:
            def gather(everyone: list[Any], own: dict[str, torch.Size]) -> None:
                everyone[:] = _every_ranks_shards(own, layout, parallelism)

            with patch.object(dist, "all_gather_object", gather):
                super().__init__(parameters, layout)

    for module in (model, lora_trainer):
        stand_in(f"{module.__name__}.Shards", AloneShards)
    stand_in(f"{model.__name__}.load_weights", _load_nothing)


def _load_nothing(*_: Any) -> dict[str, Tensor]:
    """There are no weights."""
    return {}


def _every_ranks_shards(
    own: dict[str, torch.Size],
    layout: McoreLayout,
    parallelism: Parallelism,
) -> list[dict[str, torch.Size]]:
    """Which other rank sends a shard makes no difference to this one."""
    others: list[dict[str, torch.Size]] = [{} for _ in range(parallelism.ranks - 1)]
    for name, shape in layout.shard_shapes().items():
        count = 1 if layout.dimension(name) is None else parallelism.tensor
        for theirs in others[: count - (name in own)]:
            theirs[name] = torch.Size(shape)
    return [*others[: dist.get_rank()], own, *others[dist.get_rank() :]]
