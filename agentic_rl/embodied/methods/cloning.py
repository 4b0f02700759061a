"""Cloning demonstrations, as a run's first steps."""

from dataclasses import replace

import numpy as np
import torch

from agentic_rl.core.loop import Metrics
from agentic_rl.embodied.methods.base import Method
from agentic_rl.embodied.spaces import Array
from agentic_rl.embodied.transitions import Transitions


def _windows(data: Transitions, chunk: int) -> tuple[Array, Array]:
    """Returns [rows, chunk]: the rows from each one on, and whether those are in its episode."""
    ends = np.flatnonzero(data.is_last)[np.cumsum(data.is_last) - data.is_last, None]
    rows = np.arange(len(data))[:, None] + np.arange(chunk)
    return np.minimum(rows, ends), rows <= ends


def in_chunks(data: Transitions, chunk: int) -> Transitions:
    """Returns whole episodes of single actions as if they had been decided a chunk at a time."""
    rows, executed = _windows(data, chunk)
    starts = np.flatnonzero(np.roll(data.is_last, 1))[np.cumsum(data.is_last) - data.is_last]
    kept = (np.arange(len(data)) - starts) % chunk == 0
    rows, executed = rows[kept], executed[kept]
    return replace(
        data,
        observations={key: own[kept] for key, own in data.observations.items()},
        executed=executed,
        rewards=data.rewards[rows, 0] * executed,
        **{name: getattr(data, name)[rows, 0] for name in ("actions", "draws", "logprobs")},
        **{
            name: getattr(data, name)[rows[:, -1]]
            for name in ("terminated", "intervened", "version", "is_last")
        },
    )


def clone(method: Method, data: Transitions, generator: torch.Generator) -> Metrics:
    """Takes one step's updates. Every action of an episode begins a chunk to imitate."""
    keys, size = method.config.demonstrations, method.keys.minibatch_size
    windows, executed = _windows(data, method.policy.chunk)
    actions = method.tensor(data.actions[windows, 0])
    weights, terms = method.tensor(executed / (size * executed.sum(1).mean())), []
    for _ in range(keys.updates_per_step):
        rows = torch.randint(len(data), (size,), generator=generator)
        for own in method.ranks.micro_batches(rows):
            losses = method.policy.imitation_loss(
                method.inputs(data.observations, own), actions[own]
            )
            (loss := (losses * weights[own]).sum()).backward()
            terms.append(loss.detach()[None])
        method.adam.step(keys.lr)
    return method.means(("policy/loss",), terms, keys.updates_per_step) | method.adam.metrics(
        "policy"
    )
