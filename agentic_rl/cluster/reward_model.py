"""The reward model's actor, and rollouts that come back with its scores."""

import asyncio
import itertools
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.monitor import join_run
from agentic_rl.cluster.rollout_worker import each_group
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import GroupRequest, Rollouts
from agentic_rl.errors import ProcessDiedError, RewardModelDiedError
from agentic_rl.reward_model.config import RewardModelConfig
from agentic_rl.reward_model.loading import open_reward_model
from agentic_rl.reward_model.model import Case, RewardModelSettings, Score, cases_of, with_scores
from agentic_rl.runtime import heartbeat


class RewardModelActor:
    async def start(self, settings: RewardModelSettings) -> None:
        join_run()
        self._model, self._calls = await open_reward_model(settings), 0
        heartbeat.beat_while(self._is_idle)

    def _is_idle(self) -> bool:
        """It exits with its engine, so the driver sees one kind of death."""
        if self._model.is_dead:
            os._exit(1)
        return not self._calls

    async def score(self, cases: list[Case]) -> list[Score]:
        self._calls += 1
        try:
            return await self._model.score(cases)
        finally:
            self._calls -= 1
            self._is_idle()

    async def sleep(self) -> None:
        await self._model.sleep()

    async def wake(self) -> None:
        await self._model.wake()


@dataclass(frozen=True)
class RemoteRewardModel:
    replicas: WorkerGroup
    config: RewardModelConfig

    async def grade(self, group: Group) -> Group:
        """A `GroupGrader`, for replicas that have their devices to themselves."""
        replica = self.replicas.actors[group.episodes[0].group % len(self.replicas.actors)]
        with _its_own_death():
            scores = await replica.call(RewardModelActor.score, cases_of(group, self.config))
        return with_scores(group, scores, self.config.weight)

    async def grade_all(self, groups: list[Group]) -> list[Group]:
        """Each replica gets its share in one call, and so can sort it by length."""
        count, cases = len(self.replicas.actors), [cases_of(g, self.config) for g in groups]
        shares = [(list(itertools.chain(*cases[first::count])),) for first in range(count)]
        calls: Any = self.replicas.call_each(RewardModelActor.score, shares)
        answers = [iter(answer) for answer in await calls]
        scores = ([next(answers[n % count]) for _ in own] for n, own in enumerate(cases))
        return list(map(with_scores, groups, scores, itertools.repeat(self.config.weight)))


@dataclass(frozen=True)
class ScoredInTurns:
    """`Rollouts` for a reward model on the samplers' devices. A batch of groups takes one turn."""

    rollouts: Rollouts
    model: RemoteRewardModel
    vacated: Callable[[], AbstractAsyncContextManager[None]]

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        groups = asyncio.create_task(self._scored(self.rollouts.start(requests)))
        return each_group(groups, len(requests))

    async def _scored(self, started: list[asyncio.Future[Group]]) -> list[Group]:
        groups = await asyncio.gather(*started)
        async with self.vacated():
            with _its_own_death():
                await self.model.replicas.call(RewardModelActor.wake)
                groups = await self.model.grade_all(groups)
                await self.model.replicas.call(RewardModelActor.sleep)
        return groups


@contextmanager
def _its_own_death() -> Iterator[None]:
    try:
        yield
    except ProcessDiedError as death:
        raise RewardModelDiedError(death.role, death.cause) from death
