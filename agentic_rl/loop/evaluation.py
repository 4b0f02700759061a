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
    tasks: Sequence[Task]
    rollouts: Rollouts
    samples: int
    settings: SamplingSettings
    seed: int

    async def run(self) -> list[Group]:
        """Every run uses the same seeds, so that two steps differ by their weights alone."""
        requests = [self._request(index, task) for index, task in enumerate(self.tasks)]
        return await asyncio.gather(*self.rollouts.start(requests))

    def _request(self, index: int, task: Task) -> GroupRequest:
        seed = derive_seed(self.seed, "eval", index)
        return GroupRequest(index, task, self.samples, self.settings, seed, evaluation=True)
