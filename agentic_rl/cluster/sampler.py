"""The samplers' actors, one for each replica, and the replicas as rollout workers see them."""

import asyncio
import os
from collections import Counter
from collections.abc import Awaitable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.monitor import join_run
from agentic_rl.core.loop import Metrics
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.runtime import heartbeat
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
