"""Writing Hugging Face's tensors as a checkpoint, with one rank's part in memory at a time."""

import re
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agentic_rl.weights.checkpoint.arguments import to_arguments
from agentic_rl.weights.checkpoint.layout import (
    TRACKER_FILE,
    CheckpointLayout,
    Rank,
    iteration_folder,
)

_HAS_EXTRA_STATE = re.compile(r"(.*\.linear_\w+)\.weight")


def write_checkpoint(tensors: Mapping[str, Tensor], layout: CheckpointLayout, folder: Path) -> None:
    write_iteration(tensors, layout, iteration_folder(folder, 1), 1)
    (folder / TRACKER_FILE).write_text("1")


def write_iteration(
    tensors: Mapping[str, Tensor], layout: CheckpointLayout, folder: Path, iteration: int
) -> None:
    header = {
        "args": Namespace(**to_arguments(layout), params_dtype=tensors["model.norm.weight"].dtype),
        "checkpoint_version": 3.0,
        "iteration": iteration,
        "num_floating_point_operations_so_far": 0,
    }
    for rank in layout.ranks():
        path = layout.file(folder, rank)
        path.parent.mkdir(parents=True)
        torch.save(header | _models(tensors, layout, rank), path)


def _models(tensors: Mapping[str, Tensor], layout: CheckpointLayout, rank: Rank) -> dict[str, Any]:
    """Megatron's linear layers each expect an `_extra_state`, even an empty one."""
    models: dict[str, dict[str, Tensor | None]] = {}
    for entry in layout.entries(rank):
        state = models.setdefault(entry.model, {})
        # A copy, as a view would be saved with all the tensor that it is part of.
        shard = layout.tensor_of(entry, rank, tensors)
        state[entry.key] = shard.clone(memory_format=torch.contiguous_format)
        if linear := _HAS_EXTRA_STATE.fullmatch(entry.key):
            state[f"{linear[1]}._extra_state"] = None
        elif entry.key == "decoder.final_layernorm.weight":
            state["output_layer._extra_state"] = None
    return models
