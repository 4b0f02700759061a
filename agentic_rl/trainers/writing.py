"""Saving tensors that all ranks gather together."""

from collections import deque
from pathlib import Path

import torch.distributed as dist

from agentic_rl.weights.buckets import NamedTensors
from agentic_rl.weights.hf_folder import write_weights

ADAM_FILE = "adam.json"
MOMENTS = ("exp_avg", "exp_avg_sq")


def write_gathered(tensors: NamedTensors, folder: Path) -> None:
    """The first rank writes, and the others keep step with it."""
    if dist.get_rank() == 0:
        write_weights(tensors, folder)
    else:
        deque(tensors, maxlen=0)
