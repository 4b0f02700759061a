"""Running the agent on held-out tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from agentic_rl.core.episode import Group, Task
from agentic_rl.core.loop import GroupRequest, Metrics, Rollouts
from agentic_rl.data.sets import TaskSets
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.loop.metrics import evaluation_metrics
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.config import RolloutConfig


class Evaluator(Protocol):
    @property
    def measure(self) -> Callable[[list[Group], list[Metrics]], Metrics]:
        """It is given an evaluation's groups, and the run's earlier rows."""
        ...

    async def run(self, step: int) -> list[Group]: ...


@dataclass(frozen=True)
class Evaluation:
    requests: list[GroupRequest]
    rollouts: Rollouts
    measure: Callable[[list[Group], list[Metrics]], Metrics] = evaluation_metrics
    grades_groups: bool = False

    async def run(self, step: int) -> list[Group]:
        return await run_held_out(
            [replace(request, step=step) for request in self.requests],
            lambda requests: asyncio.gather(*self.rollouts.start(requests)),
            grades_groups=self.grades_groups,
        )


def held_out_metrics(
    tasks: TaskSets, breakdown: Breakdown, groups: list[Group], earlier: list[Metrics]
) -> Metrics:
    """Returns an evaluation's figures, and each set's. `groups` has one for each task."""
    metrics, names = evaluation_metrics(groups, earlier), map(tasks.name_of, range(len(tasks)))
    return metrics | breakdown.held_out(groups, list(names), metrics["eval/miss_reward"])


async def run_held_out(
    requests: list[GroupRequest],
    run: Callable[[list[GroupRequest]], Awaitable[list[Group]]],
    *,
    grades_groups: bool = False,
) -> list[Group]:
    """Run the requests, and then each failed episode once more, unless it overflowed.

    It keeps its seed, so that an outage is made good but a bad reply gets no second chance.
    Where a group is graded as a whole, all of it runs again.
    """
    episodes = [list(group.episodes) for group in await run(requests)]
    failed = [
        (row, member)
        for row, group in enumerate(episodes)
        for member, episode in enumerate(group)
        if episode.failure and not episode.failed_by_overflow
    ]
    if grades_groups:
        failed = sorted({(row, 0) for row, _ in failed})
    again = [
        requests[row] if grades_groups else replace(requests[row], size=1, first_member=member)
        for row, member in failed
    ]
    for (row, first), retried in zip(failed, await run(again) if again else [], strict=True):
        episodes[row][first : first + len(retried.episodes)] = retried.episodes
    return list(map(Group, episodes))


def evaluation_requests(
    tasks: Sequence[Task], config: RolloutConfig, seed: int
) -> list[GroupRequest]:
    """The held-out requests, with fixed seeds so that evaluations differ by their weights alone."""
    samples, settings = config.eval_samples, config.eval_sampling
    return [
        GroupRequest(n, task, samples, settings, derive_seed(seed, "eval", n), evaluation=True)
        for n, task in enumerate(tasks)
    ]
