"""A trainer rank's part in a weight sync."""

import asyncio
from collections.abc import Iterable

from torch import Tensor

from agentic_rl.cluster.actor import Team
from agentic_rl.trainers.ranks import on_any_rank
from agentic_rl.weights.parcels import Parcel
from agentic_rl.weights.transports import Transport


class Courier:
    """Every rank has each bucket, and announces it to its own share of the samplers' devices."""

    def __init__(self, transport: Transport, rank: int, ranks: int, replicas: Team) -> None:
        self._device, self._outlet = transport.device, transport.outlet(rank)
        replica_size = transport.receivers // len(replicas.actors)
        receivers = range(rank, transport.receivers, ranks)
        self._replicas = Team([replicas.actors[n // replica_size] for n in receivers])
        self._addresses = [(n % replica_size, replica_size) for n in receivers]

    def send(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        """One at a time. If any rank cannot deliver one, all stop there, and that rank raises."""
        for bucket in buckets:
            parcel = Parcel.send(bucket, self._outlet) if self._outlet else Parcel.about(bucket)
            notes = [(parcel, *address) for address in self._addresses]
            try:
                asyncio.run(self._replicas.call_each("deliver", notes))
            except Exception:
                on_any_rank(True, self._device)
                raise
            if on_any_rank(False, self._device):
                return
        if self._outlet:
            self._outlet.release()
