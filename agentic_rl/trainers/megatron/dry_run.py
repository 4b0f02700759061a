"""What stands in for weight files and the other ranks in a dry run of Megatron."""

import re
from collections.abc import Mapping
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import expert_count
from agentic_rl.models.mcore_layout import McoreLayout, padded_vocabulary
from agentic_rl.trainers.dry_run.stand_ins import stand_in
from agentic_rl.trainers.megatron.shards import Shards


def install(parallelism: Parallelism) -> None:
    class UnreadShards(Shards):
        def __init__(self, parameters: dict[str, torch.nn.Parameter], layout: McoreLayout) -> None:
            def gather(everyone: list[Any], own: dict[str, torch.Size]) -> None:
                everyone[:] = _every_ranks_shards(own, parameters, layout, parallelism)

            with patch.object(dist, "all_gather_object", gather):
                super().__init__(parameters, layout)

        def read(self, *_: Any, **__: Any) -> None:
            """There are no weights."""

    stand_in("agentic_rl.trainers.megatron.model.Shards", UnreadShards)


def _shard_shapes(own: Mapping[str, Tensor], layout: McoreLayout) -> dict[str, torch.Size]:
    """For every tensor of the model, from this rank's: all layers are alike, and all experts."""
    config, ranks = layout.config, layout.tensor_parallel
    table = torch.Size([padded_vocabulary(config, ranks) // ranks, config.hidden_size])
    patterns = {re.sub(r"\.\d+\.", ".{}.", name): tensor.shape for name, tensor in own.items()}
    shapes = {"embedding.word_embeddings.weight": table}
    for layer in range(config.num_hidden_layers):
        for expert in range(expert_count(config) or 1):
            shapes |= {p.format(layer, expert): s for p, s in patterns.items() if "{}" in p}
    shapes["decoder.final_layernorm.weight"] = table[1:]
    return shapes if config.tie_word_embeddings else shapes | {"output_layer.weight": table}


def _every_ranks_shards(
    own: dict[str, torch.Size],
    held: Mapping[str, Tensor],
    layout: McoreLayout,
    parallelism: Parallelism,
) -> list[dict[str, torch.Size]]:
    """Which other rank sends a shard makes no difference to this one."""
    others: list[dict[str, torch.Size]] = [{} for _ in range(parallelism.ranks - 1)]
    for name, shape in _shard_shapes(held, layout).items():
        count = 1 if layout.dimension(name) is None else parallelism.tensor
        for theirs in others[: count - (name in own)]:
            theirs[name] = shape
    return [*others[: dist.get_rank()], own, *others[dist.get_rank() :]]
