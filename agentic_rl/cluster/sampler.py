"""The sampler's actor, and the sampler as rollout workers see it."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from agentic_rl.cluster.actor import Actor
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.embedded.settings import EmbeddedSettings


class SamplerActor:
    async def start(self, folder: Path, settings: EmbeddedSettings) -> None:
        from agentic_rl.samplers.embedded.sampler import EmbeddedSampler

        self._sampler = EmbeddedSampler(folder, settings)

    async def sample(self, request: SampleRequest) -> Sample:
        return await self._sampler.sample(request)

    async def sleep(self) -> None:
        await self._sampler.sleep()

    async def pull_weights(self, trainer: Actor, version: int) -> None:
        await self._sampler.load_weights(_buckets_from(trainer), version)

    async def wake(self) -> None:
        self._sampler.wake()


async def _buckets_from(trainer: Actor) -> AsyncIterator[dict[str, Tensor]]:
    await trainer.call("begin_sending")
    while bucket := await trainer.call("next_bucket"):
        yield {name: tensor.view() for name, tensor in bucket.items()}


@dataclass(frozen=True)
class RemoteSampler:
    actor: Actor

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.actor.call("sample", request)
