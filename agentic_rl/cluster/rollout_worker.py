"""The rollout workers' actor, and the driver's view of them. Lost work is done again."""

import asyncio
import os
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from agentic_rl.agent_runners import AgentSettings, Runner, UserAgent
from agentic_rl.agents.crash_log import CrashLog, CrashReport, recover
from agentic_rl.chat_models import OtherModelSettings, PolicySettings
from agentic_rl.cluster.actor import MAX_CALLS, Actor, ActorPlacement
from agentic_rl.cluster.claims import Claims
from agentic_rl.cluster.monitor import join_run
from agentic_rl.cluster.router import Router, SentRouter
from agentic_rl.cluster.supervisor import SamplerSupervisor
from agentic_rl.cluster.watchdog import Watchdog
from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.compat.agentsdk.shares import split
from agentic_rl.core.episode import Failure, Group
from agentic_rl.core.loop import EpisodeId, GroupRequest
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.errors import ProcessDiedError
from agentic_rl.loop.episode_json import for_driver
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import redact_console
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.samplers.config import RolloutConfig

_ROLE = "rollout worker"
_REMEDY = "it is replaced, and its episodes are redone"
_BLOCKED = "the agent held the event loop for agent.timeout_s; use asyncio.to_thread for slow calls"
_CRASHED = "the agent ended its worker's process twice"
_BAD_TASK = "two episodes of this task ended their worker's process, and none had finished"
_TEAR_DOWN_S = 60.0
_SKIPPED = Failure("skipped", "")


@dataclass(frozen=True)
class WorkerSettings:
    agent: AgentSettings  # with its paths as the nodes see them
    rollout: RolloutConfig
    policy: PolicySettings
    # They come in a call, as Ray's dashboard and logs show the variables of a runtime_env.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    others: dict[str, OtherModelSettings] = field(default_factory=dict)  # `roles.models`


class RolloutWorker:
    """The actor that runs the user's agent. It is also the `Sampler` of that agent's policy."""

    async def start(self, folder: Path, settings: WorkerSettings) -> CrashReport:
        """Returns what the last worker in this place left behind."""
        join_run()
        self._generation = -1  # of the samplers
        os.environ.update(settings.variables)
        redact_console()
        file = Path(f"{os.environ[heartbeat.FILE_VARIABLE]}.box")
        crash = recover(file)
        with heavy_imports():
            policy = settings.policy.open(folder, self)
            others = {n: own.open(_SamplersOf(self, n)) for n, own in settings.others.items()}
        # On a thread, as the agent's module may run an event loop of its own when imported.
        agent = await asyncio.to_thread(UserAgent, settings.agent)
        crash_log = CrashLog(file, settings.agent.config.timeout_s)
        ready: asyncio.Future[Runner] = asyncio.get_running_loop().create_future()
        running = agent.running(policy, settings.rollout, crash_log, others)
        self._holding = asyncio.create_task(_hold(running, ready))
        either: list[asyncio.Future[Any]] = [ready, self._holding]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._runner = ready.result() if ready.done() else await self._holding
        crash_log.watch()
        # Episodes have their own time limit, and the crash log ends a blocked loop.
        heartbeat.beat_while(lambda: True)
        return crash

    async def run(self, requests: list[GroupRequest], samplers: SentRouter) -> list[Group]:
        if samplers.generation > self._generation:
            self._generation, self._samplers = (
                samplers.generation,
                asyncio.ensure_future(samplers.reference),
            )
        groups = await self._runner.run(requests)
        if requests[0].evaluation:  # nothing replays them, and they are most of an episode's bytes
            groups = [Group([e.without_routes() for e in group.episodes]) for group in groups]
        return [Group(list(map(for_driver, group.episodes))) for group in groups]

    async def sample(self, request: SampleRequest) -> Sample:
        """Samples from the newest samplers, as dead ones are replaced."""
        samplers: Sampler = await asyncio.shield(self._samplers)
        return await samplers.sample(request)

    async def close(self) -> None:
        self._holding.cancel()
        await asyncio.wait([self._holding])


@dataclass(frozen=True)
class _SamplersOf:
    """A `Sampler` for one of `roles.models`, among the worker's newest samplers."""

    worker: RolloutWorker
    model: str

    async def sample(self, request: SampleRequest) -> Sample:
        samplers: Router = await asyncio.shield(self.worker._samplers)
        return await samplers.others[self.model].sample(request)


async def _hold(
    running: AbstractAsyncContextManager[Runner], ready: asyncio.Future[Runner]
) -> NoReturn:
    """Sets up and tears down in one task, as anyio's scopes and so MCP's clients require."""
    async with running as runner:
        ready.set_result(runner)
        while True:
            await asyncio.Event().wait()


@dataclass
class Blame:
    """Which members of one group must not run again, after the deaths of their worker.

    A member is at fault if it blocked the loop, or was running at two deaths. The task may be the
    cause, so one other member then runs without the rest. If that one ends the process too, the
    whole group fails. A bad task thus costs three or four restarts, whatever the size of its group.
    """

    request: GroupRequest
    culprits: dict[int, Failure] = field(default_factory=dict)
    _deaths: Counter[int] = field(default_factory=Counter)
    task_is_cleared: bool = False

    @property
    def on_trial(self) -> int | None:
        """The member that must finish before the others run."""
        others = [member for member in range(self.request.size) if member not in self.culprits]
        is_in_doubt = self.culprits or self._deaths.total() > 1
        return others[0] if is_in_doubt and others[1:] and not self.task_is_cleared else None

    def to_run(self) -> GroupRequest:
        failed = self.request.failed_members | self.culprits
        if (alone := self.on_trial) is not None:
            failed = {member: _SKIPPED for member in range(self.request.size) if member != alone}
        return replace(self.request, failed_members=failed)

    def note(self, member: int, *, was_blocked: bool, where: str) -> None:
        """The process ended while this member was running."""
        fails_trial = member == self.on_trial and bool(self.culprits)
        self._deaths[member] += 1
        if was_blocked:
            self.culprits[member] = Failure("blocked", _BLOCKED + where)
        elif self._deaths[member] > 1:
            self.culprits[member] = Failure("crashed", _CRASHED + where)
        if fails_trial:
            failure = Failure("blocked" if was_blocked else "crashed", _BAD_TASK + where)
            self.culprits = dict.fromkeys(range(self.request.size), failure) | self.culprits


class Worker:
    """One worker's place, which a new process takes when the last has died."""

    def __init__(
        self,
        number: int,
        place: ActorPlacement,
        watchdog: Watchdog,
        folder: Path,
        settings: WorkerSettings,
        restarts: Restarts,
    ) -> None:
        self._places, self._watchdog, self._restarts = {number: place}, watchdog, restarts
        self._start_arguments = (folder, settings)
        self._under_way: dict[EpisodeId, tuple[Blame, int]] = {}  # with the member's number
        self.actor = asyncio.create_task(self._start(None))

    async def run(
        self, requests: list[GroupRequest], samplers: Callable[[], SentRouter]
    ) -> list[Group]:
        blames = [Blame(request) for request in requests]
        own = {b.request.episode_id(m): (b, m) for b in blames for m in range(b.request.size)}
        self._under_way |= own
        try:
            while True:
                if (groups := await self._try(blames, samplers)) is not None:
                    return groups
        finally:
            for episode in own:
                self._under_way.pop(episode, None)

    async def close(self) -> None:
        """Runs the agent's tear-down, if it has one and its process is still there to run it."""
        has_started = self.actor.done() and not (self.actor.cancelled() or self.actor.exception())
        if has_started and self._start_arguments[1].agent.config.setup:
            try:
                await asyncio.wait_for(self.actor.result().call(RolloutWorker.close), _TEAR_DOWN_S)
            except (ProcessDiedError, asyncio.TimeoutError) as error:
                logger.warning(f"agent.setup's tear-down did not finish: {str(error) or 'it hung'}")

    async def _try(
        self, blames: list[Blame], samplers: Callable[[], SentRouter]
    ) -> list[Group] | None:
        """None if the process died, or if this was only a trial."""
        current = self.actor
        actor = await asyncio.shield(current)
        trials = [blame for blame in blames if blame.on_trial is not None]
        try:
            requests = [blame.to_run() for blame in trials or blames]
            groups = await actor.call(RolloutWorker.run, requests, samplers())
        except ProcessDiedError as death:
            if death.role != _ROLE:
                raise
            if self.actor is current:
                self.actor = asyncio.create_task(self._start(death))
            return None
        for blame in trials:
            blame.task_is_cleared = True
        return None if trials else groups

    async def _start(self, death: ProcessDiedError | None) -> Actor:
        options = {"max_concurrency": MAX_CALLS}
        [actor] = (
            await self._watchdog.launch(_ROLE, RolloutWorker, self._places, **options)
        ).actors
        crash = await actor.call(RolloutWorker.start, *self._start_arguments)
        if death:
            cause = "its event loop was blocked" if crash.was_blocked else death.cause
            self._account_for(ProcessDiedError(_ROLE, cause), crash)
        return actor

    def _account_for(self, death: ProcessDiedError, crash: CrashReport) -> None:
        where = f". It was in:\n{crash.traceback}" if crash.traceback else ""
        if not crash.episode or crash.episode not in self._under_way:
            self._restarts.allow(death, _REMEDY + where, of=self)
            return
        blame, member = self._under_way[crash.episode]
        blame.note(member, was_blocked=crash.was_blocked, where=where)
        but = ", but for those at fault" if member in blame.culprits else ""
        logger.warning(f"{death}; {_REMEDY}{but}{where}")


class RolloutPool:
    """Gives work to the worker that has the fewest episodes under way."""

    def __init__(
        self,
        workers: list[Worker],
        supervisor: SamplerSupervisor,
        plan: WorkerPlan,
        *,
        whole_batches: bool,
    ) -> None:
        """`whole_batches` is for plugins, which get many groups in a call, one call at a time."""
        self._loads = dict.fromkeys(workers, 0)
        self._supervisor = supervisor
        self._whole_batches, self._steps_at_once = whole_batches, plan.steps_at_once

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        if self._whole_batches and requests:
            return self._start_batch(requests)
        return [group for request in requests for group in each_group(self._give([request]), 1)]

    def _start_batch(self, batch: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        """A step leaves workers free for the others that may be under way."""
        most = len(self._loads) // (1 if batch[0].evaluation else self._steps_at_once)
        shares = split(batch, max(1, most), (claims := Claims()).claim)
        runs = [self._give(list(share.values())) for share in shares]
        if len(shares) > 1:
            all_ended = asyncio.gather(*runs, return_exceptions=True)
            all_ended.add_done_callback(lambda _: claims.forget())
        groups: dict[int, asyncio.Future[Group]] = {}
        for share, run in zip(shares, runs, strict=True):
            groups.update(zip(share, each_group(run, len(share)), strict=True))
        return [groups[index] for index in range(len(batch))]

    def _give(self, requests: list[GroupRequest]) -> asyncio.Task[list[Group]]:
        worker = min(self._loads, key=self._loads.__getitem__)
        episodes = sum(request.size for request in requests)
        self._loads[worker] += episodes

        def unload(_: object) -> None:
            self._loads[worker] -= episodes

        run = asyncio.create_task(self._run(worker, requests))
        run.add_done_callback(unload)
        return run

    async def _run(self, worker: Worker, requests: list[GroupRequest]) -> list[Group]:
        while True:
            samplers = self._supervisor.samplers
            try:
                return await worker.run(requests, lambda: self._supervisor.samplers.sent)
            except ProcessDiedError as death:
                await self._supervisor.replace(samplers, death)


def each_group(groups: asyncio.Future[list[Group]], count: int) -> list[asyncio.Future[Group]]:
    return [asyncio.create_task(_item(groups, index)) for index in range(count)]


async def _item(groups: asyncio.Future[list[Group]], index: int) -> Group:
    return (await groups)[index]
