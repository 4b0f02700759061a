"""What a dry run is asked, and what it answers."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.core.batch import Batch
from agentic_rl.core.model import Loss
from agentic_rl.trainers.settings import TrainerSettings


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
    state_bytes: int  # on the device before training: weights, Adam, and Megatron's gradients
    checkpoint_bytes: int  # that this rank wrote
    recompute: bool
    micro_batch_tokens: int  # of the policy's largest
    computed_tokens: int  # by the policy, on all data-parallel ranks
    forest_tokens: int  # of the whole batch, with every shared prefix counted once


class CannotRunDryError(Exception):
    """The model needs what a dry run does not have, such as the values that it computes."""
