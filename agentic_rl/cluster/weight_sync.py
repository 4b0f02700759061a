"""Weight sync, and the turns that the trainer and the samplers take on shared devices."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import starmap
from typing import Any, Literal

from ray.exceptions import RayTaskError

from agentic_rl.cluster.actor import DEATH_NOTICE_S, WorkerGroup
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.probes import probe
from agentic_rl.cluster.router import Router
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.cluster.weight_sender import Link
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import POLICY
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.loop import Metrics, Placement, of_model
from agentic_rl.core.model import role_of
from agentic_rl.errors import ProcessDiedError
from agentic_rl.weights.transports import Transport

_IDLE_POLL_S = 0.1


@dataclass
class WeightSync(Placement):
    """The driver starts and ends a sync, and the ranks send its buckets.

    An engine on the trainer's devices takes turns with it, and only their weights ever meet there.
    One with devices of its own pauses only while its weights are replaced, and takes over the
    replies of the others while they sleep.
    """

    layout: Layout
    trainer: WorkerGroup
    router: Router
    links: list[Link]
    bucket_bytes: int
    context_tokens: int
    is_stale: bool = False  # a step's tokens may then all come from older weights
    model: str = POLICY
    # The policy's sync leads those of the other trained models, whose engines share no device.
    others: list["WeightSync"] = field(default_factory=list)
    _trainer_has_devices: bool = field(default=False, init=False)
    _unscored_probe: Batch | None = field(default=None, init=False)
    _gap: Metrics = field(default_factory=dict, init=False)

    @property
    def samplers(self) -> WorkerGroup:
        return self.router.replicas

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        if self.layout.takes_turns and not self._trainer_has_devices:
            if own := self.layout.own_engines:
                await self.router.serve_with(own)
            sharing = engines_of(self.layout, self.samplers, sharing=True)
            await sharing.call(SamplerActor.leave if own else SamplerActor.sleep)
            await self.trainer.call(TrainerActor.restore)
            self._trainer_has_devices = True
            await self._score_probes()
        yield

    async def publish(self, version: int) -> Metrics:
        """Sends the trainer's weights to the samplers, and returns any probe's log-prob gap."""
        for sync in (*self.others, self):  # the policy's is last, as the trainer then leaves
            await sync._replace_weights(version)
            if self.is_stale or not self.layout.takes_turns:
                sync._unscored_probe = await probe(sync.router, sync.context_tokens, version)
        if not self.layout.takes_turns:
            await self._score_probes()
        gap, self._gap = self._gap, {}
        return gap

    async def connect(self) -> None:
        # A sampler that waited for the end of a long save would look stuck.
        while not self.trainer.is_idle:
            await asyncio.sleep(_IDLE_POLL_S)
        ranks = len(self.trainer.actors)
        links = [(transport.for_ranks(ranks), engines) for transport, engines in self.links]
        joining = starmap(_join, links)
        await self._watched(
            asyncio.gather(self.trainer.call(TrainerActor.connect, links, self._role), *joining)
        )

    async def run(self, version: int) -> None:
        await self._watched(self._move(version))

    @property
    def _role(self) -> str:
        return role_of(self.model)

    async def _replace_weights(self, version: int) -> None:
        await engines_of(self.layout, self.samplers, sharing=False).call(SamplerActor.pause)
        self._trainer_has_devices = False
        await self._offload("optimizer")
        await self.run(version)
        await self._offload("everything")
        await self.samplers.call(SamplerActor.wake)
        await self.router.serve_with(list(range(self.layout.engines)))

    async def _score_probes(self) -> None:
        """A trainer that takes turns does so in its next turn, while it has the same weights."""
        for sync in (self, *self.others):
            batch, sync._unscored_probe = sync._unscored_probe, None
            if batch:
                scored = await RemoteModel(self.trainer, sync._role, sync._role).score(batch)
                gap = gap_metrics(scored.outputs.logprobs - batch.columns.sampler_logprobs)
                self._gap |= of_model(sync.model, gap)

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
        await self.trainer.call(TrainerActor.send_weights, self.bucket_bytes, self._role)
        await self.samplers.call(SamplerActor.finish_update, version)


def engines_of(layout: Layout, engines: WorkerGroup, *, sharing: bool) -> WorkerGroup:
    """Returns the engines that are on the trainer's devices, or else the others."""
    return WorkerGroup([own for n, own in enumerate(engines.actors) if layout.shares(n) == sharing])


async def _join(transport: Transport, engines: WorkerGroup) -> None:
    firsts = range(0, transport.receivers, transport.receivers // len(engines.actors))
    await engines.call_each(SamplerActor.connect, [(transport, first) for first in firsts])


async def _raise_any_death(watches: list[asyncio.Task[Any]]) -> None:
    """A watch ends only by raising. Of several that have, the first in the list counts."""
    await asyncio.wait(watches, timeout=DEATH_NOTICE_S, return_when=asyncio.FIRST_COMPLETED)
    for watch in watches:
        if watch.done():
            await watch
