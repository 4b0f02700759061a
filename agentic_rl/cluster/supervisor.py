"""Replacing the samplers when one of them dies."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from agentic_rl.cluster.layout import SAMPLER
from agentic_rl.cluster.router import Router
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.core.loop import Metrics, Placement
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.samplers.speed import DecodeSpeed

Started = tuple[Router, Placement]


class SamplerSupervisor(Placement):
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

    @asynccontextmanager
    async def accumulating(self) -> AsyncIterator[None]:
        """As `training`, for passes that change no weight, and so are followed by no sync."""
        async with self.training():
            yield
        self._turn.release()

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

    async def start_timing(self) -> None:
        await self._lasting(lambda samplers: samplers.replicas.call(SamplerActor.start_timing))

    async def decode_speed(self) -> DecodeSpeed:
        """Ends the timing, and returns the speed that it found."""
        timed = await self._lasting(
            lambda samplers: samplers.replicas.call(SamplerActor.stop_timing)
        )
        return DecodeSpeed.fitted(timed)

    async def sample(self, request: SampleRequest) -> Sample:
        sample: Sample = await self._lasting(lambda samplers: samplers.sample(request))
        return sample

    async def _lasting(self, call: Callable[[Router], Awaitable[Any]]) -> Any:
        """Makes one of the driver's own calls to the samplers, and again if they die."""
        while True:
            samplers = self.samplers
            try:
                return await call(samplers)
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
        self.samplers.kill()
        samplers, self._placement = await self._start()
        try:
            await samplers.replicas.call(SamplerActor.pause)
            metrics = await self._placement.publish(self._version)
        except ProcessDiedError:
            samplers.kill()
            raise
        self.samplers = samplers  # only now, as they began with the starting model's weights
        return metrics
