"""Rewards from an `async (task, episodes) -> rewards` function, which sees a whole group."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.outcome import (
    Grade,
    InvalidRewardError,
    by_role,
    checked_grade,
    failure_from,
    sampler_failure,
    timeout_failure,
)
from agentic_rl.core.episode import POLICY, Episode, Failure, Group
from agentic_rl.errors import UserError
from agentic_rl.runtime.service_calls import ServiceCalls

GroupGrader = Callable[[Group], Awaitable[Group]]


@dataclass(frozen=True)
class GroupReward:
    """A `GroupGrader`. If the function fails, so do the episodes, whose rewards are not final."""

    function: Callable[..., Awaitable[Any]]
    timeout_s: float
    roles: Collection[str] = ()  # that the config lists

    async def __call__(self, group: Group) -> Group:
        if not (episodes := group.graded):
            return group
        with (calls := ServiceCalls(len(episodes))).as_current():
            grading = asyncio.create_task(self._grades(episodes))
        try:
            in_time = await calls.wait_for(grading, self.timeout_s)
        finally:
            grading.cancel()
        outcome = grading.result() if in_time else timeout_failure(self.timeout_s)
        outcome = sampler_failure(calls.outage) if calls.outage else outcome
        if isinstance(outcome, Failure):
            failure = Failure("group_reward", f"agent.group_reward failed: {outcome.detail}")
            return regraded(group, [failure] * len(episodes))
        return regraded(group, outcome)

    async def _grades(self, episodes: list[Episode]) -> list[Grade] | Failure:
        task = copy.deepcopy(episodes[0].task)
        copies = [replace(e, task=task, messages=copy.deepcopy(e.messages)) for e in episodes]
        used = {role for episode in episodes for role in (*episode.roles, *episode.role_rewards)}
        named = {*self.roles, *(used - {POLICY})}
        try:
            grades = _checked(await self.function(task, copies), len(episodes))
            return [by_role(own, e.turns, named) for own, e in zip(grades, episodes, strict=True)]
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            return failure_from(error)


def _checked(rewards: Any, count: int) -> list[Grade]:
    is_list = isinstance(rewards, Iterable) and not isinstance(rewards, str | Mapping | set)
    if not is_list or len(listed := list(rewards)) != count:
        raise InvalidRewardError(
            f"it must give a reward for each of the {count} episodes, in order, not {rewards!r:.80}"
        )
    return list(map(checked_grade, listed))


def regraded(group: Group, outcomes: Sequence[Grade | Failure]) -> Group:
    """Returns the group with these outcomes for its graded episodes, in order."""
    remaining = iter(outcomes)

    def changed(episode: Episode) -> Episode:
        if isinstance(outcome := next(remaining), Failure):
            return replace(episode, reward=None, reward_parts={}, role_rewards={}, failure=outcome)
        reward, parts, roles = outcome
        return replace(episode, reward=reward, reward_parts=parts, role_rewards=dict(roles))

    return Group([episode if episode.failure else changed(episode) for episode in group.episodes])
