"""Rollouts whose finished episodes survive a kill, one by one."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import Memo
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.loop.episode_json import as_json, from_json

_OUTAGE = "ApiDownError"


@dataclass
class RememberedRollouts:
    """So a group of another size keeps the members that it has. A failure is tried again."""

    run: Callable[[GroupRequest, int], Awaitable[Episode]]
    memo: Memo
    circumstances: Callable[[], object]  # all that an episode depends on, beside its request
    reused: int = 0

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._group(request)) for request in requests]

    async def _group(self, request: GroupRequest) -> Group:
        return Group(
            await asyncio.gather(*(self._episode(request, m) for m in range(request.size)))
        )

    async def _episode(self, request: GroupRequest, member: int) -> Episode:
        asked = (request.task, vars(request.settings), request.seed, request.first_member + member)
        key = ("episode", self.circumstances(), asked)
        if saved := self.memo.get(key):
            self.reused += 1
            return replace(from_json(saved), task=request.task)
        episode = (await self.run(request, member)).without_versions()
        if not episode.failure:
            self.memo.put(key, as_json(episode))
        elif episode.failure.cause == _OUTAGE and not self.memo.get(("outage", key)):
            self.memo.put(("outage", key), True)  # a second time, it is that episode's own fault
            raise UserError(f"{episode.failure.detail.splitlines()[-1]}; the same command resumes")
        return episode
