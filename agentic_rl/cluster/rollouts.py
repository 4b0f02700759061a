"""The rollout workers as the driver sees them. Work that a dead process loses is done again."""

import asyncio
import itertools
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from agentic_rl.agents.black_box import Wreck
from agentic_rl.cluster.actor import MAX_CALLS, Actor, Seat
from agentic_rl.cluster.serving import Serving
from agentic_rl.cluster.worker import RolloutActor, WorkerSettings
from agentic_rl.core.episode import Failure, Group
from agentic_rl.core.errors import ProcessDiedError
from agentic_rl.core.restarts import Restarts
from agentic_rl.core.rollout import EpisodeId, GroupRequest
from agentic_rl.core.sampling import Sampler

_ROLE = "rollout worker"
_REMEDY = "it is replaced, and its episodes are redone"
_BLOCKED = "the agent held the event loop for agent.timeout_s; use asyncio.to_thread for slow calls"
_CRASHED = "the agent ended its worker's process twice"


class Worker:
    """One worker's place, which a new process takes when the last has died."""

    def __init__(
        self, seat: Seat, folder: Path, settings: WorkerSettings, restarts: Restarts
    ) -> None:
        self._seat, self._restarts = seat, restarts
        self._start_arguments = (folder, settings, f"rollout-worker-{uuid.uuid4().hex}")
        self._suspects: set[EpisodeId] = set()
        self._culprits: dict[EpisodeId, Failure] = {}
        self.actor = asyncio.create_task(self._start(None))

    async def run(
        self, requests: list[GroupRequest], samplers: Callable[[], Sampler]
    ) -> list[Group]:
        while True:
            current = self.actor
            actor = await asyncio.shield(current)
            try:
                remaining = list(map(self._without_culprits, requests))
                groups = await actor.call("run", remaining, samplers())
            except ProcessDiedError as death:
                if death.role != _ROLE:
                    raise
                if self.actor is current:
                    self.actor = asyncio.create_task(self._start(death))
            else:
                self._forget(requests)
                return groups

    async def _start(self, death: ProcessDiedError | None) -> Actor:
        actor = Actor.launch(_ROLE, RolloutActor, self._seat, max_concurrency=MAX_CALLS)
        wreck = await actor.call("start", *self._start_arguments)
        if death:
            cause = "its event loop was blocked" if wreck.was_blocked else death.cause
            self._account_for(ProcessDiedError(_ROLE, cause), wreck)
        return actor

    def _account_for(self, death: ProcessDiedError, wreck: Wreck) -> None:
        """Blame the episode that blocked the loop, or that was running at two deaths."""
        where = f". It was in:\n{wreck.traceback}" if wreck.traceback else ""
        if not (episode := wreck.episode):
            self._restarts.allow(death, _REMEDY + where, of=self)
            return
        if wreck.was_blocked:
            self._culprits[episode] = Failure("blocked", _BLOCKED + where)
        elif episode in self._suspects:
            self._culprits[episode] = Failure("crashed", _CRASHED + where)
        self._suspects.add(episode)
        but = ", but for the one at fault" if episode in self._culprits else ""
        self._restarts.warn(f"{death}; {_REMEDY}{but}{where}")

    def _without_culprits(self, request: GroupRequest) -> GroupRequest:
        found = {m: self._culprits.get(request.episode_id(m)) for m in range(request.size)}
        return replace(request, failed_members={m: f for m, f in found.items() if f})

    def _forget(self, requests: list[GroupRequest]) -> None:
        """The next evaluation has the same ids, and gets a new try."""
        for episode in (r.episode_id(member) for r in requests for member in range(r.size)):
            self._suspects.discard(episode)
            self._culprits.pop(episode, None)


class RolloutPool:
    def __init__(self, workers: list[Worker], serving: Serving, *, whole_batches: bool) -> None:
        """`whole_batches` is for plugins. Otherwise each group goes to the next worker in turn."""
        self._workers = itertools.cycle(workers)
        self._serving = serving
        self._whole_batches = whole_batches

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        futures: list[asyncio.Future[Group]] = []
        for share in [requests] if self._whole_batches else [[request] for request in requests]:
            groups = asyncio.create_task(self._run(next(self._workers), share))
            futures += (asyncio.create_task(_item(groups, index)) for index in range(len(share)))
        return futures

    async def _run(self, worker: Worker, requests: list[GroupRequest]) -> list[Group]:
        while True:
            samplers = self._serving.samplers
            try:
                return await worker.run(requests, lambda: self._serving.samplers)
            except ProcessDiedError as death:
                await self._serving.replace(samplers, death)


async def _item(groups: asyncio.Future[list[Group]], index: int) -> Group:
    return (await groups)[index]
