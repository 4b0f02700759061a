"""The stream of groups that training consumes."""

import asyncio
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentic_rl.core.episode import Group, grade_overflows
from agentic_rl.core.loop import Algorithm, GroupRequest, Rollouts
from agentic_rl.core.stages import StageSchedule
from agentic_rl.data.order import TaskOrder
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.config import RolloutConfig


class Feed(Protocol):
    taken: Any  # a position in JSON's types, which is all that a resume needs

    @property
    def task_count(self) -> int | None:
        """The number of tasks in the data that `taken` is a position in."""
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
    config: RolloutConfig
    seed: int
    max_draws: int = 1  # a step may draw this many times its groups, to replace unwanted ones
    taken: int = 0  # groups so far, which is also the position of the next one's task
    _started: deque[asyncio.Future[Group]] = field(default_factory=deque, init=False)

    @property
    def task_count(self) -> int:
        return self.tasks.per_epoch

    def admit(self, steps: int) -> None:
        self._start(steps * self.config.tasks_per_step)

    async def take(self) -> list[Group]:
        """A step's groups. An unwanted one is replaced at once; timing does not affect which."""
        drawn = [self._draw() for _ in range(self.config.tasks_per_step)]
        pending = set(drawn)
        try:
            while pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                unwanted = sum(not self.algorithm.wants(group.result()) for group in done)
                room = self.max_draws * self.config.tasks_per_step - len(drawn)
                drawn += (more := [self._draw() for _ in range(min(unwanted, room))])
                pending.update(more)
        finally:
            for group in pending:
                group.cancel()
        groups = grade_overflows([group.result() for group in drawn])
        return list(map(self.algorithm.review, groups))

    def close(self) -> None:
        while self._started:
            self._started.pop().cancel()

    def _draw(self) -> asyncio.Future[Group]:
        self._start(1)
        self.taken += 1
        return self._started.popleft()

    def _start(self, groups: int) -> None:
        """Starts groups, a step's worth at a time, until that many are under way."""
        while (missing := groups - len(self._started)) > 0:
            first = self.taken + len(self._started)
            positions = range(first, first + min(missing, self.config.tasks_per_step))
            self._started += self.rollouts.start(list(map(self._request, positions)))

    def _request(self, position: int) -> GroupRequest:
        task = self.algorithm.prepare(self.tasks[position])
        seed = derive_seed(self.seed, "train", position)
        return GroupRequest(position, task, self.config.group_size, self.config.sampling, seed)


@dataclass
class StagedFeed:
    feeds: list[Feed]
    stage_schedule: StageSchedule
    steps_taken: int = 0
    task_count = None

    @property
    def taken(self) -> Any:
        return [self.steps_taken, *(feed.taken for feed in self.feeds)]

    @taken.setter
    def taken(self, positions: Any) -> None:
        self.steps_taken, *own = positions
        for feed, position in zip(self.feeds, own, strict=True):
            feed.taken = position

    def admit(self, steps: int) -> None:
        coming = map(
            self.stage_schedule.stage_after, range(self.steps_taken, self.steps_taken + steps)
        )
        for stage, count in Counter(coming).items():
            self.feeds[stage].admit(count)

    async def take(self) -> list[Group]:
        groups = await self.feeds[self.stage_schedule.stage_after(self.steps_taken)].take()
        self.steps_taken += 1
        return groups

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()
