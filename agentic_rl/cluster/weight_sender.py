"""A trainer rank's side of a weight sync."""

import asyncio
from collections.abc import Iterable

from torch import Tensor

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.trainers.ranks import on_any_rank
from agentic_rl.weights.transports import BucketMeta, Transport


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
                asyncio.run(self._replicas.call_each(SamplerActor.deliver, notes))
            except Exception:
                on_any_rank(True, self._device)
                raise
            if on_any_rank(False, self._device):
                return
        if self._sender:
            self._sender.release()
