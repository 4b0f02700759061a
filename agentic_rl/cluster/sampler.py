"""The actor of one sampler engine."""

import asyncio
import os
import sys
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from agentic_rl.cluster.monitor import join_run
from agentic_rl.cluster.streams import News, Outboxes
from agentic_rl.core.loop import Metrics
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.stopwatch import Stopwatch
from agentic_rl.samplers.backend import SamplerSettings, open_sampler
from agentic_rl.samplers.reply import HandedOverError
from agentic_rl.samplers.speed import TimedReply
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
        self._is_traced = self._is_paused = self._has_left = False
        self._timed: list[TimedReply] | None = None
        self._under_way: Counter[str] = Counter()  # requests, and other calls
        self._outboxes = Outboxes()
        self._watch()

    async def sample(self, request: SampleRequest) -> Sample | SampleRequest:
        """Returns the reply, or the request with which another engine is to go on."""
        if self._has_left:  # it was already on its way here
            return request
        started = (clock := asyncio.get_running_loop().time)()
        try:
            with self._busy.running():
                sample = await self._watched(self._sampler.sample(request), "requests")
        except HandedOverError as handed_over:
            self._note(request, handed_over.request.begun, started, clock())
            return handed_over.request
        self._note(request, sample, started, clock())
        return sample

    async def stream(
        self, request: SampleRequest, reader: str, number: int
    ) -> Sample | SampleRequest:
        """As `sample`. Meanwhile `news` gives its tokens to the reader, under this number."""
        with self._outboxes.opened(reader, number) as listener:
            answer = await self.sample(replace(request, listener=listener))
        return replace(answer, listener=None) if isinstance(answer, SampleRequest) else answer

    async def news(self, reader: str) -> News:
        return self._outboxes.take(reader)

    async def max_running(self) -> int:
        return self._sampler.max_running

    async def hand_over(self, most: int) -> None:
        """Hands back up to `most` requests.

        That counts as no progress, as a stuck engine is asked again and again.
        """
        await self._sampler.hand_over(most)

    async def leave(self) -> None:
        """Sleeps, and hands over all its requests until it wakes."""
        self._has_left = True
        await self.sleep()
        await self.hand_over(sys.maxsize)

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
        self._is_paused = self._has_left = False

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

    async def start_timing(self) -> None:
        self._timed = []

    async def stop_timing(self) -> list[TimedReply]:
        timed, self._timed = self._timed, None
        return timed or []

    def _note(
        self, request: SampleRequest, reply: Sample | None, start_s: float, end_s: float
    ) -> None:
        if self._timed is not None and reply:
            had = len(request.begun.ids) if request.begun else 0
            context, sampled = len(request.prompt_ids) + had, len(reply.ids) - had
            self._timed.append(TimedReply(start_s, end_s, context, sampled))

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
