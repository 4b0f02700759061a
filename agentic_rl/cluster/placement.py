"""Who holds the devices, and when new weights reach the samplers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass

from agentic_rl.batching.rows import to_batch
from agentic_rl.cluster.actor import Team
from agentic_rl.cluster.sampler import Router
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed

_PROBE_SAMPLES = 8
_PROBE_PROMPT = list(range(8)) * 17  # fills one of vLLM's cache blocks, so a stale one shows
_PROBE = SamplingSettings(max_new_tokens=4, min_new_tokens=4)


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
        return await self._probe(version)

    async def _probe(self, version: int) -> Metrics:
        """A step's own tokens may all come from older weights, so compare on a few new ones."""
        prompt = _PROBE_PROMPT[: max(1, self.context_tokens - _PROBE.max_new_tokens)]
        requests = (
            SampleRequest(prompt, _PROBE, derive_seed("probe", version, n), n, urgent=True)
            for n in range(max(_PROBE_SAMPLES, len(self.samplers.actors)))
        )
        samples = await asyncio.gather(*map(Router(self.samplers).sample, requests))
        turns = [Turn.of(sample, None, prompt, _PROBE, message={}) for sample in samples]
        batch = to_batch([Episode(task={}, group=0, turns=turns, reward=0.0)])
        scored = await RemoteModel(self.trainer, "policy").score(batch)
        return gap_metrics(scored.outputs.logprobs - batch.columns.sampler_logprobs)
