"""The stream of groups that training consumes."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from agentic_rl.core.episode import Group, grade_overflows
from agentic_rl.core.loop import Algorithm, GroupRequest, Metrics, Rollouts
from agentic_rl.core.stages import StageSchedule
from agentic_rl.data.sampler import Draw, TaskDraws
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.config import RolloutConfig

OnFinished = Callable[[int, Group], None]  # is given a group's place in its step, and the group
Admitted = Sequence[asyncio.Future[Group]] | None


class Feed(Protocol):
    """The source of each step's groups."""

    taken: Any  # a position in JSON's types, which is all that a resume needs

    @property
    def task_count(self) -> int | None:
        """The number of tasks in the data that `taken` is a position in."""
        ...

    @property
    def metrics(self) -> Metrics:
        """What it can tell of the groups that were last taken."""
        return {}

    def admit(self, steps: Sequence[int]) -> Admitted:
        """Have the groups of these steps under way. The first is the next to be taken.

        Returns those groups for the timeline to watch, or None if it cannot tell of them.
        """
        ...

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        """Returns a step's groups. It may report some earlier, as they are before any review."""
        ...

    def close(self) -> None: ...


@dataclass
class TaskFeed:
    """Groups come out in the order they went in, however their finishing times fall.

    So a group admitted S steps ahead is never more than S steps stale, and slow tasks lose no turn.
    """

    draws: TaskDraws
    rollouts: Rollouts
    algorithm: Algorithm[Any]
    config: RolloutConfig
    seed: int
    max_draws: int = 1  # a step may draw this many times its groups, to replace unwanted ones
    breakdown: Breakdown = field(default_factory=Breakdown)
    metrics: Metrics = field(default_factory=dict, init=False)
    _step: int = field(default=1, init=False)
    _started: deque[asyncio.Future[Group]] = field(default_factory=deque, init=False)

    @property
    def taken(self) -> Any:
        return self.draws.state

    @taken.setter
    def taken(self, state: Any) -> None:
        self.draws.state = state

    @property
    def task_count(self) -> int:
        return len(self.draws.tasks)

    def admit(self, steps: Sequence[int]) -> Admitted:
        self._step = steps[0]
        for count, step in enumerate(steps, start=1):
            self._start(count * self.config.tasks_per_step, step)
        return list(self._started)

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        """A step's groups. An unwanted one is replaced at once; timing does not affect which."""
        drawn: dict[asyncio.Future[Group], Draw] = {}
        pending: dict[asyncio.Future[Group], int] = {}  # with each one's place
        finished: asyncio.Queue[asyncio.Future[Group]] = asyncio.Queue()
        most = self.max_draws * self.config.tasks_per_step

        def draw(groups: int) -> None:
            self._start(groups, self._step)
            for _ in range(groups):
                pending[future := self._started.popleft()] = len(drawn)
                drawn[future] = self.draws.take()
                future.add_done_callback(finished.put_nowait)

        draw(self.config.tasks_per_step)
        try:
            while pending:
                done = [await finished.get()]
                done += (finished.get_nowait() for _ in range(finished.qsize()))
                for place, group in [(pending.pop(future), future.result()) for future in done]:
                    if on_finished and group.graded:  # or its overflows need the step's rewards
                        on_finished(place, *grade_overflows([group]))
                # Together, as a reward model may take a turn on the devices for each start.
                unwanted = sum(not self.algorithm.wants(future.result()) for future in done)
                draw(min(unwanted, most - len(drawn)))
        finally:
            for future in pending:
                future.cancel()
        groups = grade_overflows([group.result() for group in drawn])
        groups = list(map(self.algorithm.review, groups))
        self._observe(list(drawn.values()), groups)
        return groups

    def close(self) -> None:
        while self._started:
            self._started.pop().cancel()

    def _start(self, groups: int, step: int) -> None:
        """Starts groups until that many are under way."""
        if (missing := groups - len(self._started)) > 0:
            self._started += self.rollouts.start([self._request(step) for _ in range(missing)])

    def _request(self, step: int) -> GroupRequest:
        position, index = self.draws.next()
        task, keys = self.algorithm.prepare(self.draws.tasks[index]), self.config
        seed = derive_seed(self.seed, "train", position)
        return GroupRequest(position, task, keys.group_size, keys.sampling, seed, step=step)

    def _observe(self, drawn: list[Draw], groups: list[Group]) -> None:
        draws = self.draws
        for draw, group in zip(drawn, groups, strict=True):
            draws.observe(draw, group.rewards)
        counts = {"tasks/skipped": draws.skipped, "tasks/too_long": len(draws.too_long)}
        names, draws.skipped = [draws.tasks.name_of(draw.task) for draw in drawn], 0
        self.metrics = {k: n for k, n in counts.items() if n} | self.breakdown.training(
            groups, names
        )


@dataclass
class StagedFeed:
    """A `Feed` that gives each step to the feed of its stage."""

    feeds: list[Feed]
    stage_schedule: StageSchedule
    steps_taken: int = 0
    task_count = None
    metrics: Metrics = field(default_factory=dict, init=False)

    @property
    def taken(self) -> Any:
        return [self.steps_taken, *(feed.taken for feed in self.feeds)]

    @taken.setter
    def taken(self, positions: Any) -> None:
        self.steps_taken, *own = positions
        for feed, position in zip(self.feeds, own, strict=True):
            feed.taken = position

    def admit(self, steps: Sequence[int]) -> Admitted:
        stages = [self.stage_schedule.stage_after(self.steps_taken + n) for n in range(len(steps))]
        admitted: list[asyncio.Future[Group]] = []
        for stage in dict.fromkeys(stages):
            its_steps = [s for s, own in zip(steps, stages, strict=True) if own == stage]
            admitted += self.feeds[stage].admit(its_steps) or ()
        return admitted

    async def take(self, on_finished: OnFinished | None = None) -> list[Group]:
        feed = self.feeds[self.stage_schedule.stage_after(self.steps_taken)]
        groups, self.metrics = await feed.take(on_finished), feed.metrics
        self.steps_taken += 1
        return groups

    def close(self) -> None:
        for feed in self.feeds:
            feed.close()


@dataclass(frozen=True)
class GradedRollouts:
    """`Rollouts` whose groups each go through a grader as they finish."""

    rollouts: Rollouts
    grade: Callable[[Group], Awaitable[Group]]

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._graded(own)) for own in self.rollouts.start(requests)]

    async def _graded(self, group: asyncio.Future[Group]) -> Group:
        return await self.grade(await group)
