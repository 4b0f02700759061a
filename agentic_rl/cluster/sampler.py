"""The samplers' actors, one for each replica, and the replicas as rollout workers see them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.cluster.actor import Team
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.hosted import open_sampler
from agentic_rl.samplers.settings import SamplerSettings


class SamplerActor:
    async def start(self, folder: Path, settings: SamplerSettings) -> None:
        self._sampler = await open_sampler(folder, settings)

    async def use(self, method: str, *args: Any) -> Any:
        """Any method of a `HostedSampler`."""
        return await getattr(self._sampler, method)(*args)


@dataclass(frozen=True)
class Router:
    """Groups are numbered in a row, so each replica gets its share, and keeps each one's prefix."""

    replicas: Team

    async def sample(self, request: SampleRequest) -> Sample:
        actors = self.replicas.actors
        return await actors[request.group % len(actors)].call("use", "sample", request)
