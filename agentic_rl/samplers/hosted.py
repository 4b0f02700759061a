"""A sampler whose model we hold, as placement sees it."""

import os
from pathlib import Path
from typing import Protocol

from agentic_rl.core.sampling import Sampler
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.settings import EmbeddedSettings, SamplerSettings
from agentic_rl.samplers.vllm.environment import engine_environment
from agentic_rl.weights.transports import BucketMeta, Transport


class HostedSampler(Sampler, Protocol):
    """An update is `pause` or `sleep`, `begin_update`, `load`s, `finish_update`, then `wake`.

    Requests wait through all of it, and those under way go on under the new weights.
    """

    @property
    def is_dead(self) -> bool:
        """Whether it has lost a process of its own."""
        ...

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        """The sampler's devices become the transport's receivers from this one on."""
        ...

    async def pause(self) -> None: ...

    async def sleep(self) -> None:
        """Pause, and give up device memory."""
        ...

    async def begin_update(self) -> None:
        """Take back the memory for the weights, but not for the cache."""
        ...

    async def load(self, metas: list[BucketMeta]) -> None:
        """One bucket, with a `BucketMeta` for each of the sampler's devices."""
        ...

    async def finish_update(self, version: int) -> None:
        """Raises unless every weight was replaced. No cached prefix survives."""
        ...

    async def wake(self) -> None: ...

    async def trace(self, folder: Path | None) -> None:
        """Begin a profiler's trace for this folder, or with None write it."""
        ...

    async def close(self) -> None: ...


async def open_sampler(folder: Path, settings: SamplerSettings) -> HostedSampler:
    if isinstance(settings, EmbeddedSettings):
        with heavy_imports():
            from agentic_rl.samplers.embedded.sampler import EmbeddedSampler

        return EmbeddedSampler(folder, settings)
    os.environ.update(engine_environment(settings.device))  # vLLM reads some as it is imported
    with heavy_imports():
        from agentic_rl.samplers.vllm.sampler import VllmSampler

    return await VllmSampler.start(folder, settings)
