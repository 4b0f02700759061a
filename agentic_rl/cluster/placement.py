"""Who holds the devices, and how new weights reach the sampler."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from agentic_rl.batching.rows import to_batch
from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.trainer import RemoteModel, TrainerRanks
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed

_PROBE_SAMPLES = 8
_PROBE_PROMPT = list(range(8))
_PROBE = SamplingSettings(max_new_tokens=4, min_new_tokens=4)


@dataclass(frozen=True)
class Colocated:
    """Trainer and sampler take turns on the same devices."""

    trainer: TrainerRanks
    sampler: Actor

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        await self.sampler.call("sleep")
        yield

    async def publish(self, version: int) -> Metrics:
        await self.sampler.call("pull_weights", self.trainer, version)
        await self.trainer.call("release_memory")
        await self.sampler.call("wake")
        return {}


@dataclass(frozen=True)
class Disaggregated:
    """The sampler has a device of its own, and pauses only while its weights are replaced."""

    trainer: TrainerRanks
    sampler: Actor

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        await self.sampler.call("sleep")
        await self.sampler.call("pull_weights", self.trainer, version)
        await self.sampler.call("wake")
        return await self._probe(version)

    async def _probe(self, version: int) -> Metrics:
        """A step's own tokens may all come from older weights, so compare on a few new ones."""
        seeds = (derive_seed("probe", version, index) for index in range(_PROBE_SAMPLES))
        requests = (SampleRequest(_PROBE_PROMPT, _PROBE, seed, urgent=True) for seed in seeds)
        samples = await asyncio.gather(*(self.sampler.call("sample", r) for r in requests))
        turns = [Turn.of(sample, None, _PROBE_PROMPT, _PROBE, message={}) for sample in samples]
        batch = to_batch([Episode(task={}, group=0, turns=turns, reward=0.0)])
        scored = await RemoteModel(self.trainer, "policy").score(batch)
        return gap_metrics(scored.outputs.logprobs - batch.columns.sampler_logprobs)
