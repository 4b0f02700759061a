"""Filling a rank's layers from the model folder that a run starts from."""

from collections.abc import Sequence
from pathlib import Path

import torch
from megatron.core import parallel_state
from torch import Tensor

from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.trainers.megatron.gpt import ForestGPT
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.places import require_family


@torch.no_grad()
def load_weights(
    folder: Path, chunks: Sequence[ForestGPT], layout: McoreLayout
) -> dict[str, Tensor]:
    """Returns the expert biases of the whole model. They never change, so no rank need send one."""
    files, rank = WeightFiles(folder), parallel_state.get_tensor_model_parallel_rank()
    require_family(files, layout.family)
    for chunk in chunks:
        for name, tensor in (*chunk.globally_named_parameters(), *chunk.expert_biases()):
            if name != "value_head.weight":
                tensor.copy_(layout.shard(name, files, rank))
    return {name: files[name].to(torch.float32, copy=True) for name in layout.family.expert_biases}
