"""Running the agent on held-out tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from agentic_rl.core.episode import Group, Task
from agentic_rl.core.loop import GroupRequest, Metrics, Rollouts
from agentic_rl.loop.metrics import evaluation_metrics
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.config import RolloutConfig


@dataclass(frozen=True)
class Evaluation:
    requests: list[GroupRequest]
    rollouts: Rollouts
    measure: Callable[[list[Group], list[Metrics]], Metrics] = evaluation_metrics

    async def run(self) -> list[Group]:
        return await run_held_out(self.requests, lambda r: asyncio.gather(*self.rollouts.start(r)))


async def run_held_out(
    requests: list[GroupRequest], run: Callable[[list[GroupRequest]], Awaitable[list[Group]]]
) -> list[Group]:
    """Run the requests, and then each failed episode once more, unless it overflowed.

    It keeps its seed, so that an outage is made good but a bad reply gets no second chance.
    """
    episodes = [list(group.episodes) for group in await run(requests)]
    failed = [
        (row, member)
        for row, group in enumerate(episodes)
        for member, episode in enumerate(group)
        if episode.failure and not episode.failed_by_overflow
    ]
    if again := [replace(requests[row], size=1, first_member=member) for row, member in failed]:
        for (row, member), retried in zip(failed, await run(again), strict=True):
            [episodes[row][member]] = retried.episodes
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
