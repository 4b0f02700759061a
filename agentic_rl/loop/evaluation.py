"""Running the agent on held-out tasks."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from agentic_rl.core.episode import Group, Task
from agentic_rl.core.rollout import GroupRequest, Rollouts
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.seeds import derive_seed


@dataclass(frozen=True)
class Evaluation:
    requests: list[GroupRequest]
    rollouts: Rollouts

    async def run(self) -> list[Group]:
        return await asyncio.gather(*self.rollouts.start(self.requests))


def evaluation_requests(
    tasks: Sequence[Task], samples: int, settings: SamplingSettings, seed: int
) -> list[GroupRequest]:
    """Always with the same seeds, so that two evaluations differ by their weights alone."""
    return [
        GroupRequest(n, task, samples, settings, derive_seed(seed, "eval", n), evaluation=True)
        for n, task in enumerate(tasks)
    ]
