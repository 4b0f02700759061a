"""The sampler's actor, and the sampler as rollout workers see it."""

from dataclasses import dataclass
from pathlib import Path

from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.trainer import TrainerRanks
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

    async def pull_weights(self, trainer: TrainerRanks, version: int) -> None:
        await self._sampler.load_weights(trainer.weight_buckets(), version)

    async def wake(self) -> None:
        self._sampler.wake()


@dataclass(frozen=True)
class RemoteSampler:
    actor: Actor

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.actor.call("sample", request)
