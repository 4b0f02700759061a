"""Episodes from an `async (task, chat) -> reward` function."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

from agentic_rl.agents.chat import Chat, Recording
from agentic_rl.agents.outcome import checked_reward, failure_from, timeout_failure
from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Episode, Failure, Group, Task
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.seeds import derive_seed

Agent = Callable[[Task, Chat], Awaitable[Any]]


class FunctionRunner:
    def __init__(self, agent: Agent, policy: Policy, timeout_s: float, max_episodes: int) -> None:
        self._agent = agent
        self._policy = policy
        self._timeout_s = timeout_s
        self._vacancies = asyncio.Semaphore(max_episodes)

    async def run(self, requests: list[GroupRequest]) -> list[Group]:
        return await asyncio.gather(*map(self._group, requests))

    async def _group(self, request: GroupRequest) -> Group:
        attempts = (self._episode(request, member) for member in range(request.size))
        return Group(await asyncio.gather(*attempts))

    async def _episode(self, request: GroupRequest, member: int) -> Episode:
        recording = Recording()
        seed = derive_seed(request.seed, member)
        chat = Chat(self._policy, request.settings, seed, request.id, recording)
        async with self._vacancies:  # outside the timeout: waiting for a place is not slowness
            outcome = await self._within_timeout(request.task, chat)
        if recording.sampler_error:
            outcome = failure_from(recording.sampler_error)
        elif not recording.turns and not isinstance(outcome, Failure):
            outcome = Failure("no_model_call", "the agent returned without calling chat.complete")
        return Episode(
            task=request.task,
            group=request.id,
            turns=list(recording.turns),
            reward=None if isinstance(outcome, Failure) else outcome,
            failure=outcome if isinstance(outcome, Failure) else None,
            messages=recording.messages,
            ran_out_of_context=recording.ran_out_of_context,
        )

    async def _within_timeout(self, task: Task, chat: Chat) -> float | Failure:
        attempt = asyncio.create_task(self._attempt(task, chat))
        try:
            await asyncio.wait([attempt], timeout=self._timeout_s)
            if not attempt.done():
                return timeout_failure(self._timeout_s)
            return attempt.result()
        finally:
            attempt.cancel()

    async def _attempt(self, task: Task, chat: Chat) -> float | Failure:
        try:
            # A copy, so that an agent that edits its task does not disturb the group's others.
            return checked_reward(await self._agent(copy.deepcopy(task), chat))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            return failure_from(error)
