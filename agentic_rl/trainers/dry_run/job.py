"""What a dry run is asked, the made-up batches that it runs, and what it answers."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agentic_rl.core.batch import Batch, Columns, Row
from agentic_rl.core.model import Loss
from agentic_rl.core.prefix import PrefixTree
from agentic_rl.trainers.backend import TrainerSettings

_INDEX_COLUMNS = ("episode", "turn", "sampler_version")


@dataclass(frozen=True)
class DryJob:
    """One training step. Each model folder needs only its config.json."""

    folder: Path
    settings: TrainerSettings  # their device is the one to model, and need not be here
    batch: Batch
    losses: dict[str, Loss[Any]]  # for each role that trains
    room_bytes: int  # what a rank's tensors may take of its device
    bucket_bytes: int = 2**27
    expert_load: float = 1.0  # the tokens that this rank's experts get, over the mean of all ranks
    # The batch is then for one data-parallel rank, which runs only enough of it to reach its peak.
    is_sample: bool = False
    stops_when_full: bool = False  # with torch.OutOfMemoryError


@dataclass(frozen=True)
class Usage:
    """What one rank used in one phase. Bytes are the most that tensors took at once."""

    device_bytes: int
    host_bytes: int
    operators: Counter[str]  # that compute on the device
    collectives: Counter[str]
    host_reads: int  # each waits for the device


@dataclass(frozen=True)
class RankReport:
    phases: dict[str, Usage]  # train, sync, rollout and save
    state_bytes: int  # on the device before training: weights, Adam, and any gradients
    bucket_bytes: int  # of the largest in a sync
    written_bytes: int  # this rank's part of a checkpoint
    checkpoint_bytes: int  # of all the ranks
    recompute: bool
    micro_batch_tokens: int  # of the policy's largest
    computed_tokens: int  # by the policy, on all data-parallel ranks
    forest_tokens: int  # of the whole batch, with every shared prefix counted once


class CannotRunDryError(Exception):
    """The model needs what a dry run does not have, such as the values that it computes."""


def groups_of(shapes: list[tuple[int, int, int]]) -> list[Row]:
    """Groups of rows that share a prompt. Each group's first row trains on the prompt too.

    A shape is the number of rows, the tokens of the prompt, and those of a reply.
    """
    tree, rows = PrefixTree(), []
    for group, (size, prompt_tokens, reply_tokens) in enumerate(shapes):
        prompt = tree.extend(tree.empty, np.full(prompt_tokens, group))
        for member in range(size):
            path = tree.extend(prompt, np.full(reply_tokens, member))
            rows.append(Row(path, np.arange(prompt_tokens if member else 1, path.length)))
    return rows


def as_batch(rows: list[Row], *, with_teacher: bool = False) -> Batch:
    """A batch of these rows, with every column that a loss may read."""
    actions = sum(len(row.actions) for row in rows)
    index, number = torch.zeros(actions, dtype=torch.long), torch.ones(actions)
    columns = {n: index if n in _INDEX_COLUMNS else number for n in Columns.__annotations__}
    return Batch(rows, Columns(**columns), rows if with_teacher else None)
