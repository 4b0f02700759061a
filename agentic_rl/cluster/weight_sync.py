"""Moving the policy's weights from any trainer layout to any sampler layout."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass

from ray.exceptions import RayTaskError

from agentic_rl.cluster.actor import DEATH_NOTICE_S, Team
from agentic_rl.weights.transports import Transport


@dataclass(frozen=True)
class WeightSync:
    """The driver only passes notes, and keeps one bucket in flight."""

    trainer: Team
    samplers: Team
    transport: Transport
    bucket_bytes: int

    async def connect(self) -> None:
        ends = [("connect", self.transport, own.start) for own in self._receivers()]
        await self._watched(
            asyncio.gather(
                self.trainer.call("connect", self.transport), self.samplers.call_each("use", ends)
            )
        )

    async def run(self, version: int) -> None:
        await self._watched(self._move(version))

    async def _watched(self, work: Awaitable[object]) -> None:
        """One side's death shows on the other as a broken connection, or as a wait without end."""
        working = asyncio.ensure_future(work)
        watches = [asyncio.create_task(team.watch()) for team in (self.trainer, self.samplers)]
        try:
            # Not the samplers' watch: ranks must not be left in different collectives.
            await asyncio.wait([working, watches[0]], return_when=asyncio.FIRST_COMPLETED)
            if not working.done() or isinstance(working.exception(), RayTaskError):
                first = asyncio.FIRST_COMPLETED
                ended, _ = await asyncio.wait(watches, timeout=DEATH_NOTICE_S, return_when=first)
                await next((watch for watch in watches if watch in ended), working)
            await working
        finally:
            for task in (working, *watches):
                task.cancel()

    async def _move(self, version: int) -> None:
        await self.samplers.call("use", "begin_update")
        await self.trainer.call("begin_sending", self.bucket_bytes)
        while any(sent := await self.trainer.call("send_bucket")):
            parcels = ([sent[self.transport.source(r)] for r in own] for own in self._receivers())
            await self.samplers.call_each("use", [("load", own) for own in parcels])
        await self.samplers.call("use", "finish_update", version)

    def _receivers(self) -> list[range]:
        """Those of each replica."""
        size = self.transport.receivers // len(self.samplers.actors)
        return [range(first, first + size) for first in range(0, self.transport.receivers, size)]
