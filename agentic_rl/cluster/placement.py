"""Trainer and sampler taking turns on the same device."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.trainer import TrainerRanks


@dataclass(frozen=True)
class Colocated:
    trainer: TrainerRanks
    sampler: Actor

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        await self.sampler.call("sleep")
        yield

    async def publish(self, version: int) -> None:
        await self.sampler.call("pull_weights", self.trainer, version)
        await self.trainer.call("release_memory")
        await self.sampler.call("wake")
