"""Who holds the devices, and when new weights reach the samplers."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from agentic_rl.cluster.actor import Team
from agentic_rl.cluster.probes import gap_on, probe
from agentic_rl.cluster.sampler import Router
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.algorithm import Metrics


@dataclass(frozen=True)
class Colocated:
    """Trainer and samplers take turns on the same devices. Only their weights ever meet there."""

    trainer: Team
    samplers: Team
    sync: WeightSync

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        await self.samplers.call("use", "sleep")
        await self.trainer.call("restore")
        yield

    async def publish(self, version: int) -> Metrics:
        await self.trainer.call("offload", "optimizer")
        await self.sync.run(version)
        await self.trainer.call("offload", "everything")
        await self.samplers.call("use", "wake")
        return {}


@dataclass(frozen=True)
class Disaggregated:
    """The samplers have devices of their own, and pause only while their weights are replaced."""

    trainer: Team
    samplers: Team
    sync: WeightSync
    context_tokens: int

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        await self.samplers.call("use", "pause")
        await self.sync.run(version)
        await self.samplers.call("use", "wake")
        # A step's own tokens may all come from older weights, so compare on a few new ones.
        policy, samplers = RemoteModel(self.trainer, "policy"), Router(self.samplers)
        return await gap_on(await probe(samplers, self.context_tokens, version), policy)
