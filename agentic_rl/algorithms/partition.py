"""Dividing a batch among optimizer updates."""

import torch

from agentic_rl.core.batch import Batch


def partition(batch: Batch, parts: int) -> list[Batch]:
    """Runs of whole episodes, in order, so that a group's shared prefix stays together."""
    if parts == 1 and batch.rows:
        return [batch]
    episode = batch.columns.episode
    runs = episode.unique().tensor_split(parts)
    return [batch.rows_with(torch.isin(episode, run)) for run in runs if len(run)]
