"""Who holds the devices when, and checks that new weights have reached the samplers."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace

from agentic_rl.batching.rows import to_batch
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import Router
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.loop import Metrics, Placement
from agentic_rl.core.model import Model, TokenOutputs
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.errors import UserError
from agentic_rl.runtime.seeds import derive_seed

_SAMPLES = 8
_PROMPT = list(range(8)) * 17  # fills one of vLLM's cache blocks, so a stale one shows
_SETTINGS = SamplingSettings(max_new_tokens=4, min_new_tokens=4)
# One request on an empty cache repeats but for the order of a sum. A broken model is off by nats.
MAX_SLEEP_DRIFT = 0.05


@dataclass(frozen=True)
class Colocated:
    """Trainer and samplers take turns on the same devices. Only their weights ever meet there."""

    trainer: WorkerGroup
    samplers: WorkerGroup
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

    trainer: WorkerGroup
    samplers: WorkerGroup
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


async def probe(samplers: Router, context_tokens: int, version: int) -> Batch:
    """A few replies, from every replica."""
    prompt = _prompt(context_tokens)
    requests = (
        SampleRequest(prompt, _SETTINGS, derive_seed("probe", version, n), n, urgent=True)
        for n in range(max(_SAMPLES, len(samplers.replicas.actors)))
    )
    samples = await asyncio.gather(*map(samplers.sample, requests))
    turns = [Turn.of(sample, None, prompt, _SETTINGS, message={}) for sample in samples]
    return to_batch([Episode(task={}, group=0, turns=turns, reward=0.0)])


async def gap_on(batch: Batch, policy: Model[TokenOutputs]) -> Metrics:
    scored = await policy.score(batch)
    return gap_metrics(scored.outputs.logprobs - batch.columns.sampler_logprobs)


async def sleep_drift(placement: Placement, samplers: Router, context_tokens: int) -> float:
    """How far a log-prob moves over a sleep and a sync that change nothing. Call it first."""
    before = await _greedy_replies(samplers, context_tokens)
    async with placement.training():
        pass
    await placement.publish(version=0)
    return max(map(_drift, before, await _greedy_replies(samplers, context_tokens)))


async def require_sound_sleep(placement: Placement, samplers: Router, context_tokens: int) -> None:
    if (drift := await sleep_drift(placement, samplers, context_tokens)) > MAX_SLEEP_DRIFT:
        raise UserError(
            f"rollout.sleep_level: on this device, level 2 moves a log-prob by {drift:.3g} with "
            "the same weights; use level 1"
        )


async def _greedy_replies(samplers: Router, context_tokens: int) -> list[Sample]:
    """One from each replica."""
    prompt, greedy = _prompt(context_tokens), replace(_SETTINGS, temperature=0)
    requests = (SampleRequest(prompt, greedy, 0, n) for n in range(len(samplers.replicas.actors)))
    return await asyncio.gather(*map(samplers.sample, requests))


def _drift(first: Sample, second: Sample) -> float:
    """Up to the first token on which they differ, as rounding can break a tie either way."""
    same = [a == b for a, b in zip(first.ids, second.ids, strict=True)]
    length = [*same, False].index(False) + 1
    return max(abs(a - b) for a, b in zip(first.logprobs[:length], second.logprobs, strict=False))


def _prompt(context_tokens: int) -> list[int]:
    return _PROMPT[: max(1, context_tokens - _SETTINGS.max_new_tokens)]
