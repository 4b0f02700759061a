"""Who holds the devices when, moving the policy's weights, and checks that they have arrived."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from ray.exceptions import RayTaskError

from agentic_rl.batching.rows import to_batch
from agentic_rl.cluster.actor import DEATH_NOTICE_S, WorkerGroup
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.sampler import Router, SamplerActor
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.loop import Metrics, Placement
from agentic_rl.core.model import POLICY
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.weights.transports import Transport

_IDLE_POLL_S = 0.1
_SAMPLES = 8
_PROMPT = list(range(8)) * 17  # fills one block of an engine's cache, so a stale one shows
_SETTINGS = SamplingSettings(max_new_tokens=4, min_new_tokens=4)
# One request on an empty cache repeats but for the order of a sum. A broken model is off by nats.
MAX_SLEEP_DRIFT = 0.05


@dataclass(frozen=True)
class WeightSync:
    """A `Placement`. The driver starts and ends a sync, and the ranks send its buckets.

    A replica on the trainer's devices takes turns with it, and only their weights ever meet there.
    One with devices of its own pauses only while its weights are replaced.
    """

    layout: Layout
    trainer: WorkerGroup
    samplers: WorkerGroup
    transport: Transport
    bucket_bytes: int
    context_tokens: int

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        if self.layout.takes_turns:
            await self._replicas(sharing=True).call(SamplerActor.sleep)
            await self.trainer.call(TrainerActor.restore)
        yield

    async def publish(self, version: int) -> Metrics:
        apart = self._replicas(sharing=False)
        await apart.call(SamplerActor.pause)
        await self._offload("optimizer")
        await self.run(version)
        await self._offload("everything")
        await self.samplers.call(SamplerActor.wake)
        if not apart.actors:
            return {}
        # A step's own tokens may all come from older weights, so compare on a few new ones.
        batch = await probe(Router(self.samplers), self.context_tokens, version)
        scored = await RemoteModel(self.trainer, POLICY).score(batch)
        return gap_metrics(scored.outputs.logprobs - batch.columns.sampler_logprobs)

    async def connect(self) -> None:
        # A sampler that waited for the end of a long save would look stuck.
        while not self.trainer.is_idle:
            await asyncio.sleep(_IDLE_POLL_S)
        transport = self.transport.for_ranks(len(self.trainer.actors))
        receivers = transport.receivers
        firsts = range(0, receivers, receivers // len(self.samplers.actors))
        await self._watched(
            asyncio.gather(
                self.trainer.call(TrainerActor.connect, transport, self.samplers),
                self.samplers.call_each(SamplerActor.connect, [(transport, n) for n in firsts]),
            )
        )

    async def run(self, version: int) -> None:
        await self._watched(self._move(version))

    def _replicas(self, *, sharing: bool) -> WorkerGroup:
        replicas = enumerate(self.samplers.actors)
        return WorkerGroup([actor for n, actor in replicas if self.layout.shares(n) == sharing])

    async def _offload(self, what: Literal["optimizer", "everything"]) -> None:
        if self.layout.takes_turns:
            await self.trainer.call(TrainerActor.offload, what)

    async def _watched(self, work: Awaitable[object]) -> None:
        """One side's death shows on the other as a broken connection, or as a wait without end."""
        working = asyncio.ensure_future(work)
        trainer_watch = asyncio.create_task(self.trainer.watch())
        sampler_watch = asyncio.create_task(self._watch_samplers())
        try:
            # After a sampler's death the ranks must stop by themselves, or they would be left in
            # different collectives. So only a trainer's death ends this wait early.
            await asyncio.wait([working, trainer_watch], return_when=asyncio.FIRST_COMPLETED)
            if not working.done() or isinstance(working.exception(), RayTaskError):
                await _raise_any_death([trainer_watch, sampler_watch])
            await working
        finally:
            for task in (working, trainer_watch, sampler_watch):
                task.cancel()

    async def _watch_samplers(self) -> None:
        try:
            await self.samplers.watch()
        except ProcessDiedError:
            self.samplers.kill()  # a rank may be waiting for one that waits for the dead
            raise

    async def _move(self, version: int) -> None:
        await self.samplers.call(SamplerActor.begin_update)
        await self.trainer.call(TrainerActor.send_weights, self.bucket_bytes)
        await self.samplers.call(SamplerActor.finish_update, version)


async def _raise_any_death(watches: list[asyncio.Task[Any]]) -> None:
    """A watch ends only by raising. Of several that have, the first in the list counts."""
    await asyncio.wait(watches, timeout=DEATH_NOTICE_S, return_when=asyncio.FIRST_COMPLETED)
    for watch in watches:
        if watch.done():
            await watch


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
