"""The stream of groups that training consumes."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentic_rl.core.algorithm import Algorithm
from agentic_rl.core.episode import Group
from agentic_rl.core.rollout import GroupRequest, Rollouts
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.seeds import derive_seed
from agentic_rl.data.order import TaskOrder


class Feed(Protocol):
    taken: int  # a position, which is all that a resume needs

    @property
    def task_count(self) -> int | None:
        """Of the data that it is a position in."""
        ...

    def admit(self, steps: int) -> None:
        """Have the groups of the next `steps` under way."""
        ...

    async def take(self) -> list[Group]: ...

    def close(self) -> None: ...


@dataclass
class TaskFeed:
    """Groups come out in the order they went in, however their finishing times fall.

    So a group admitted S steps ahead is never more than S steps stale, and slow tasks lose no turn.
    """

    tasks: TaskOrder
    rollouts: Rollouts
    algorithm: Algorithm[Any]
    groups_per_step: int
    group_size: int
    settings: SamplingSettings
    seed: int
    taken: int = 0  # groups so far, which is also the position of the next one's task
    _started: deque[asyncio.Future[Group]] = field(default_factory=deque, init=False)

    @property
    def task_count(self) -> int:
        return self.tasks.per_epoch

    def admit(self, steps: int) -> None:
        """Start groups, a step's at a time, until those of the next `steps` are under way."""
        while len(self._started) < steps * self.groups_per_step:
            first = self.taken + len(self._started)
            positions = range(first, first + self.groups_per_step)
            self._started += self.rollouts.start(list(map(self._request, positions)))

    async def take(self) -> list[Group]:
        groups = await asyncio.gather(
            *(self._started.popleft() for _ in range(self.groups_per_step))
        )
        self.taken += len(groups)
        return [self.algorithm.review(group) for group in groups]

    def close(self) -> None:
        while self._started:
            self._started.pop().cancel()

    def _request(self, position: int) -> GroupRequest:
        task = self.algorithm.prepare(self.tasks[position])
        seed = derive_seed(self.seed, "train", position)
        return GroupRequest(position, task, self.group_size, self.settings, seed)
