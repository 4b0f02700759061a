"""Moving the policy's weights from any trainer layout to any sampler layout."""

import asyncio
from dataclasses import dataclass

from agentic_rl.cluster.actor import Team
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
        await asyncio.gather(
            self.trainer.call("connect", self.transport), self.samplers.call_each("use", ends)
        )

    async def run(self, version: int) -> None:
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
