"""The samplers' actor, the routing among replicas, and replacing them when one dies."""

import asyncio
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.layout import SAMPLER
from agentic_rl.cluster.monitor import join_run
from agentic_rl.core.loop import Metrics, Placement
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.stopwatch import Stopwatch
from agentic_rl.samplers.backend import SamplerSettings, open_sampler
from agentic_rl.weights.transports import BucketMeta, Transport

_WATCH_EVERY_S = 0.25
_Result = TypeVar("_Result")


class SamplerActor:
    """Holds a `HostedSampler`. It exits with its engine, so the driver sees one kind of death."""

    async def start(self, folder: Path, settings: SamplerSettings) -> None:
        join_run()
        self._sampler = await open_sampler(folder, settings)
        self._metas: dict[int, BucketMeta] = {}
        self._busy, self._busy_before_s = Stopwatch(), 0.0
        self._is_traced = self._is_paused = False
        self._under_way: Counter[str] = Counter()  # requests, and other calls
        self._watch()

    async def sample(self, request: SampleRequest) -> Sample:
        with self._busy.running():
            return await self._watched(self._sampler.sample(request), "requests")

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        await self._watched(self._sampler.connect(transport, first_receiver))

    async def pause(self) -> None:
        await self._watched(self._sampler.pause())
        self._is_paused = True

    async def sleep(self) -> None:
        await self._watched(self._sampler.sleep())
        self._is_paused = True

    async def begin_update(self) -> None:
        await self._watched(self._sampler.begin_update())

    async def deliver(self, meta: BucketMeta, device: int, devices: int) -> None:
        """The bucket is loaded once each of the replica's devices has its `BucketMeta`."""
        self._metas[device] = meta
        if len(self._metas) == devices:
            await self._watched(self._sampler.load([self._metas.pop(n) for n in range(devices)]))

    async def finish_update(self, version: int) -> None:
        await self._watched(self._sampler.finish_update(version))

    async def wake(self) -> None:
        await self._watched(self._sampler.wake())
        self._is_paused = False

    async def close(self) -> None:
        await self._watched(self._sampler.close())

    async def start_meter(self, traces: Path | None) -> None:
        self._busy_before_s = self._busy.seconds
        if traces:
            await self._watched(self._sampler.trace(traces))
            self._is_traced = True

    async def stop_meter(self) -> Metrics:
        seconds = self._busy.seconds - self._busy_before_s
        if self._is_traced:
            await self._watched(self._sampler.trace(None))
            self._is_traced = False
        return {"time/sampler_busy": seconds}

    async def _watched(self, work: Awaitable[_Result], kind: str = "others") -> _Result:
        self._under_way[kind] += 1
        try:
            result = await work
        finally:
            self._under_way[kind] -= 1
            self._exit_if_dead()
        heartbeat.beat()
        return result

    def _watch(self) -> None:
        """Checking after each call is not enough: one that was under way may never return."""
        self._exit_if_dead()
        # Requests rightly wait while it is paused. With no other work, it is not stuck.
        if not self._under_way["others"] and (self._is_paused or not self._under_way["requests"]):
            heartbeat.beat()
        asyncio.get_running_loop().call_later(_WATCH_EVERY_S, self._watch)

    def _exit_if_dead(self) -> None:
        if self._sampler.is_dead:
            os._exit(1)


@dataclass(frozen=True)
class Router:
    """Deals groups to the replicas in turn. A group stays on the one that has its prefix."""

    replicas: WorkerGroup
    generation: int = 0  # how many sets of samplers came before

    async def sample(self, request: SampleRequest) -> Sample:
        actors = self.replicas.actors
        return await actors[request.group % len(actors)].call(SamplerActor.sample, request)


Started = tuple[Router, Placement]


class SamplerSupervisor:
    """A `Placement` that outlasts the samplers' deaths.

    All replicas are replaced at once, as a survivor may be stuck in a collective with the dead
    one, or hold half an update. The trainer stays as it is.
    """

    def __init__(
        self, first: Started, start: Callable[[], Awaitable[Started]], restarts: Restarts
    ) -> None:
        self.samplers, self._placement = first
        self._start, self._restarts = start, restarts
        self._version = 0
        # Held from a step's training to its sync, while the trainer's weights have no version.
        self._turn = asyncio.Lock()
        self._replacing: dict[int, asyncio.Task[None]] = {}

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        await self._turn.acquire()
        async with AsyncExitStack() as stack:
            while True:
                try:
                    await stack.enter_async_context(self._placement.training())
                    break
                except ProcessDiedError as death:
                    await self._start_anew(death)
            yield

    async def publish(self, version: int) -> Metrics:
        self._version = version
        try:
            metrics = await self._placement.publish(version)
        except ProcessDiedError as death:
            # A run that is stopping only has to save, which takes no sampler.
            is_needless = self._restarts.is_stopping and death.role == SAMPLER
            metrics = {} if is_needless else await self._start_anew(death)
        self._turn.release()
        return metrics

    @asynccontextmanager
    async def vacated(self) -> AsyncIterator[None]:
        """Inside this the samplers sleep, with their weights kept, for another model's turn."""
        async with self._turn:
            while not await self._survives(SamplerActor.sleep):
                pass
            yield
            await self._survives(SamplerActor.wake)

    async def _survives(self, method: Callable[[SamplerActor], Awaitable[None]]) -> bool:
        """Calls the samplers. If one dies, they are replaced by new ones, which are awake."""
        try:
            await self.samplers.replicas.call(method)
        except ProcessDiedError as death:
            await self._start_anew(death)
            return False
        return True

    async def sample(self, request: SampleRequest) -> Sample:
        """For the driver's own requests, which outlast a sampler's death."""
        while True:
            samplers = self.samplers
            try:
                return await samplers.sample(request)
            except ProcessDiedError as death:
                await self.replace(samplers, death)

    async def replace(self, dead: Router, death: ProcessDiedError) -> None:
        """All who notice one death share one replacement, which goes on if they are cancelled."""
        if death.role != SAMPLER:
            raise death
        if dead.generation not in self._replacing:
            self._replacing[dead.generation] = asyncio.create_task(self._in_turn(dead, death))
        await asyncio.shield(self._replacing[dead.generation])

    async def _in_turn(self, dead: Router, death: ProcessDiedError) -> None:
        async with self._turn:
            if self.samplers is dead:
                await self._start_anew(death)

    async def _start_anew(self, death: ProcessDiedError) -> Metrics:
        """A death during this is left to the caller, as the trainer may be stuck waiting."""
        if death.role != SAMPLER:
            raise death
        self._restarts.allow(death, "the samplers are replaced, and their episodes redone", of=self)
        self.samplers.replicas.kill()
        samplers, self._placement = await self._start()
        try:
            await samplers.replicas.call(SamplerActor.pause)
            metrics = await self._placement.publish(self._version)
        except ProcessDiedError:
            samplers.replicas.kill()
            raise
        self.samplers = samplers  # only now, as they began with the starting model's weights
        return metrics
