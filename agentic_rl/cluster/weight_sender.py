"""A trainer rank's side of a weight sync."""

import asyncio
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.trainers.ranks import on_any_rank
from agentic_rl.weights.transports import Bucket, BucketMeta, SharedSender, Transport

_Notice = tuple[Actor, tuple[BucketMeta, int, int]]  # an engine, and the arguments of `deliver`
Link = tuple[Transport, WorkerGroup]  # with the engines whose devices are its receivers


class _LinkEnd:
    """This rank's end of one link."""

    def __init__(self, link: Link, rank: int, ranks: int) -> None:
        transport, engines = link
        self.sender, self.needs_trial = transport.open_sender(rank), transport.needs_trial
        size, receivers = (
            transport.receivers // len(engines.actors),
            transport.receivers_of(rank, ranks),
        )
        self._addresses = [(engines.actors[n // size], n % size, size) for n in receivers]

    def send(self, bucket: Bucket) -> list[_Notice]:
        sender = self.sender
        return self.notices(BucketMeta.send(bucket, sender) if sender else BucketMeta.about(bucket))

    def notices(self, meta: BucketMeta) -> list[_Notice]:
        return [(engine, (meta, device, size)) for engine, device, size in self._addresses]


class WeightSender:
    """Every rank has each bucket, and announces it to its own share of the samplers' devices."""

    def __init__(self, links: list[Link], rank: int, ranks: int) -> None:
        self._device = links[0][0].device
        self._ends = [_LinkEnd(link, rank, ranks) for link in links]
        self._thread = ThreadPoolExecutor(max_workers=1)  # waits for the samplers

    def send(self, buckets: Iterable[Bucket]) -> None:
        """The ranks gather each bucket while the samplers load the one before.

        If any rank cannot deliver one, none sends another, and that rank raises.
        """
        if not all(self._run_trial(end) for end in self._ends if end.needs_trial):
            return
        loading = None
        for bucket in buckets:
            if loading and not self._is_loaded_everywhere(loading):
                return
            loading = self._announce([n for end in self._ends for n in end.send(bucket)])
            del bucket  # or it would stay beside the next one
        if loading and not self._is_loaded_everywhere(loading):
            return
        last = [n for end in self._ends for n in end.notices(BucketMeta.empty())]
        if self._is_loaded_everywhere(self._announce(last)):
            for sender in filter(None, (end.sender for end in self._ends)):
                sender.release()

    def _run_trial(self, end: _LinkEnd) -> bool:
        """Finds out whether the sampler can open this rank's memory. Returns whether to go on."""
        sender = end.sender if isinstance(end.sender, SharedSender) else None
        meta = BucketMeta.empty(sender.begin_trial() if sender else None)
        if not self._is_loaded_everywhere(self._announce(end.notices(meta))):
            return False
        if sender:
            sender.end_trial()
        end.needs_trial = False
        return True

    def _announce(self, notices: list[_Notice]) -> Future[object]:
        engines = WorkerGroup([engine for engine, _ in notices])
        delivery = engines.call_each(SamplerActor.deliver, [note for _, note in notices])
        return self._thread.submit(asyncio.run, delivery)

    def _is_loaded_everywhere(self, loading: Future[object]) -> bool:
        """Whether every sampler has loaded the bucket.

        Only a replica's last announcement waits for its load, so this is also the barrier.
        """
        try:
            loading.result()
        except Exception:
            on_any_rank(True, self._device)
            raise
        return not on_any_rank(False, self._device)
