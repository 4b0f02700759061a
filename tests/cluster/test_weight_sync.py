import asyncio
import threading

import pytest
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.router import Router
from agentic_rl.cluster.trainer import TrainerActor
from agentic_rl.cluster.weight_sender import WeightSender
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.errors import ProcessDiedError
from agentic_rl.weights.transports import SharedMemory
from tests.support.local import CPU, start_alone
from tests.support.ranks import on_ranks


@pytest.mark.slow
def test_when_one_replica_dies_every_rank_stops_at_the_same_bucket():
    def sync():
        rank, taken, loaded, error = dist.get_rank(), [], [], None

        class Replica:
            async def call(self, method, meta, device, devices):
                if rank == 1 and "second" in meta.shapes:
                    raise ProcessDiedError("sampler", "killed")
                loaded.extend(meta.shapes)

        def buckets():
            for name in ("first", "second", "third", "fourth"):
                taken.append(name)
                yield {name: torch.ones(2)}

        try:
            link = SharedMemory(CPU, 2), WorkerGroup([Replica(), Replica()])
            WeightSender([link], rank, 3).send(buckets())
        except ProcessDiedError as death:
            error = death.role
        dist.all_gather_object(everyone := [None] * 3, (len(taken), loaded, error))
        return everyone

    # They gather the third while the second is being loaded, and never send it.
    assert on_ranks(Parallelism(data=3), sync) == [
        (3, ["first", "second"], None),
        (3, ["first"], "sampler"),
        (3, [], None),
    ]


def test_a_slow_load_overlaps_the_next_gather_which_leaves_its_bucket_alone():
    start_alone()
    transport, loaded = SharedMemory(CPU, 1), {}
    receiver = transport.open_receiver(0)
    loading, gathered = ([threading.Event() for _ in range(4)] for _ in "ab")

    class Replica:
        async def call(self, method, meta, device, devices):
            for name, tensor in meta.receive(receiver).items():
                loading[int(name)].set()
                assert gathered[int(name) + 1].wait(10)
                await asyncio.sleep(0.02)  # in which a hasty sender would overwrite it
                loaded[name] = tensor.tolist()

    def buckets():
        for number in range(4):
            assert not number or loading[number - 1].wait(10)
            gathered[number].set()
            if number < 3:
                yield {str(number): torch.full([2], number)}

    WeightSender([(transport, WorkerGroup([Replica()]))], 0, 1).send(buckets())
    assert loaded == {"0": [0, 0], "1": [1, 1], "2": [2, 2]}


class Side:
    """A team whose sending waits until `ending` has a result."""

    def __init__(self, role, *, dies):
        self.role, self._dies = role, dies
        self.ending = asyncio.Future()

    async def call(self, method, *_):
        return await self.ending if method is TrainerActor.send_weights else None

    async def watch(self):
        await asyncio.sleep(0.05 if self._dies else 600)
        raise ProcessDiedError(self.role, "killed")


def sync(trainer, samplers):
    running = WeightSync(None, trainer, Router(samplers), [], 1, 64).run(1)
    return asyncio.wait_for(running, 60)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_trainers_death_is_told_from_what_it_does_to_the_other_ranks(hangs):
    async def scenario():
        trainer = Side("trainer", dies=True)
        if not hangs:
            trainer.ending.set_exception(RayTaskError("send_weights", "", ConnectionError()))
        await sync(trainer, Side("sampler", dies=False))

    with pytest.raises(ProcessDiedError, match="trainer"):
        asyncio.run(scenario())


def test_a_samplers_death_ends_the_others_that_a_rank_waits_for():
    async def scenario():
        trainer, samplers = Side("trainer", dies=False), Side("sampler", dies=True)
        samplers.kill = lambda: trainer.ending.set_exception(ProcessDiedError("sampler", "ended"))
        await sync(trainer, samplers)

    with pytest.raises(ProcessDiedError, match="sampler"):
        asyncio.run(scenario())
