"""A trainer rank's side of a weight sync."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.trainers.ranks import on_any_rank
from agentic_rl.weights.transports import Bucket, BucketMeta, SharedSender, Transport


class WeightSender:
    """Every rank has each bucket, and announces it to its own share of the samplers' devices."""

    def __init__(self, transport: Transport, rank: int, ranks: int, replicas: WorkerGroup) -> None:
        self._device, self._sender = transport.device, transport.open_sender(rank)
        replica_size = transport.receivers // len(replicas.actors)
        receivers = range(rank, transport.receivers, ranks)
        self._replicas = WorkerGroup([replicas.actors[n // replica_size] for n in receivers])
        self._addresses = [(n % replica_size, replica_size) for n in receivers]
        self._needs_trial = transport.needs_trial
        self._thread = ThreadPoolExecutor(max_workers=1)  # waits for the samplers

    def send(self, buckets: Iterable[Bucket]) -> None:
        """The ranks gather each bucket while the samplers load the one before.

        If any rank cannot deliver one, none sends another, and that rank raises.
        """
        if self._needs_trial and not self._run_trial():
            return
        loading = None
        for bucket in buckets:
            if loading and not self._is_loaded_everywhere(loading):
                return
            sender = self._sender
            meta = BucketMeta.send(bucket, sender) if sender else BucketMeta.about(bucket)
            loading = self._announce(meta)
            del bucket  # or it would stay beside the next one
        if loading and not self._is_loaded_everywhere(loading):
            return
        if self._is_loaded_everywhere(self._announce(BucketMeta.empty())) and self._sender:
            self._sender.release()

    def _run_trial(self) -> bool:
        """Finds out whether the sampler can open this rank's memory. Returns whether to go on."""
        sender = self._sender if isinstance(self._sender, SharedSender) else None
        meta = BucketMeta.empty(sender.begin_trial() if sender else None)
        if not self._is_loaded_everywhere(self._announce(meta)):
            return False
        if sender:
            sender.end_trial()
        self._needs_trial = False
        return True

    def _announce(self, meta: BucketMeta) -> Future[object]:
        notes = [(meta, *address) for address in self._addresses]
        delivery = self._replicas.call_each(SamplerActor.deliver, notes)
        return self._thread.submit(asyncio.run, delivery)

    def _is_loaded_everywhere(self, loading: Future[object]) -> bool:
        """Only a replica's last announcement waits for its load, so this is also the barrier."""
        try:
            loading.result()
        except Exception:
            on_any_rank(True, self._device)
            raise
        return not on_any_rank(False, self._device)
