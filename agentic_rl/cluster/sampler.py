"""The samplers' actors, one for each replica, and the replicas as rollout workers see them."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.cluster.actor import Team
from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.hosted import open_sampler
from agentic_rl.samplers.settings import SamplerSettings

ROLE = "sampler"
_WATCH_EVERY_S = 1.0


class SamplerActor:
    """It exits when its engine has, so that the driver sees one kind of death."""

    async def start(self, folder: Path, settings: SamplerSettings) -> None:
        self._sampler = await open_sampler(folder, settings)
        self._watch()

    async def use(self, method: str, *args: Any) -> Any:
        """Any method of a `HostedSampler`."""
        try:
            return await getattr(self._sampler, method)(*args)
        finally:
            self._exit_if_dead()

    def _watch(self) -> None:
        """A call that was under way may never return."""
        self._exit_if_dead()
        asyncio.get_running_loop().call_later(_WATCH_EVERY_S, self._watch)

    def _exit_if_dead(self) -> None:
        if self._sampler.is_dead:
            os._exit(1)


@dataclass(frozen=True)
class Router:
    """Groups are numbered in a row, so each replica gets its share, and keeps each one's prefix."""

    replicas: Team
    generation: int = 0  # how many sets of samplers came before

    async def sample(self, request: SampleRequest) -> Sample:
        actors = self.replicas.actors
        return await actors[request.group % len(actors)].call("use", "sample", request)
