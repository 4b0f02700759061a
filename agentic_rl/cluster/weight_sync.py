"""Moving the policy's weights from any trainer layout to any sampler layout."""

import asyncio
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from typing import Any

from ray.exceptions import RayTaskError
from torch import Tensor

from agentic_rl.cluster.actor import DEATH_NOTICE_S, WorkerGroup
from agentic_rl.errors import ProcessDiedError
from agentic_rl.trainers.ranks import on_any_rank
from agentic_rl.weights.transports import BucketMeta, Transport

_IDLE_POLL_S = 0.1


@dataclass(frozen=True)
class WeightSync:
    """The driver only starts and ends it. The buckets are left to each rank's `WeightSender`."""

    trainer: WorkerGroup
    samplers: WorkerGroup
    transport: Transport
    bucket_bytes: int

    async def connect(self) -> None:
        # A sampler that waited for the end of a long save would look stuck.
        while not self.trainer.is_idle:
            await asyncio.sleep(_IDLE_POLL_S)
        receivers = self.transport.receivers
        firsts = range(0, receivers, receivers // len(self.samplers.actors))
        await self._watched(
            asyncio.gather(
                self.trainer.call("connect", self.transport, self.samplers),
                self.samplers.call_each("use", [("connect", self.transport, n) for n in firsts]),
            )
        )

    async def run(self, version: int) -> None:
        await self._watched(self._move(version))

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
        await self.samplers.call("use", "begin_update")
        await self.trainer.call("send_weights", self.bucket_bytes)
        await self.samplers.call("use", "finish_update", version)


async def _raise_any_death(watches: list[asyncio.Task[Any]]) -> None:
    """A watch ends only by raising. Of several that have, the first in the list counts."""
    await asyncio.wait(watches, timeout=DEATH_NOTICE_S, return_when=asyncio.FIRST_COMPLETED)
    for watch in watches:
        if watch.done():
            await watch


class WeightSender:
    """Every rank has each bucket, and announces it to its own share of the samplers' devices."""

    def __init__(self, transport: Transport, rank: int, ranks: int, replicas: WorkerGroup) -> None:
        self._device, self._sender = transport.device, transport.open_sender(rank)
        replica_size = transport.receivers // len(replicas.actors)
        receivers = range(rank, transport.receivers, ranks)
        self._replicas = WorkerGroup([replicas.actors[n // replica_size] for n in receivers])
        self._addresses = [(n % replica_size, replica_size) for n in receivers]

    def send(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        """One at a time. If any rank cannot deliver one, all stop there, and that rank raises."""
        for bucket in buckets:
            meta = (
                BucketMeta.send(bucket, self._sender) if self._sender else BucketMeta.about(bucket)
            )
            notes = [(meta, *address) for address in self._addresses]
            try:
                asyncio.run(self._replicas.call_each("deliver", notes))
            except Exception:
                on_any_rank(True, self._device)
                raise
            if on_any_rank(False, self._device):
                return
        if self._sender:
            self._sender.release()
