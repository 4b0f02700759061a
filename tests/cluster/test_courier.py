import pytest
import torch
import torch.distributed as dist

from agentic_rl.cluster.actor import Team
from agentic_rl.cluster.courier import Courier
from agentic_rl.core.errors import ProcessDiedError
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.weights.transports import SharedMemory
from tests.support.local import CPU
from tests.support.ranks import on_ranks


@pytest.mark.slow
def test_when_one_replica_dies_every_rank_stops_at_the_same_bucket():
    def sync():
        rank, taken, loaded, error = dist.get_rank(), [], [], None

        class Replica:
            async def call(self, method, parcel, device, devices):
                if rank == 1 and "second" in parcel.shapes:
                    raise ProcessDiedError("sampler", "killed")
                loaded.extend(parcel.shapes)

        def buckets():
            for name in ("first", "second", "third"):
                taken.append(name)
                yield {name: torch.ones(2)}

        try:
            Courier(SharedMemory(CPU, 2), rank, 3, Team([Replica(), Replica()])).send(buckets())
        except ProcessDiedError as death:
            error = death.role
        dist.all_gather_object(everyone := [None] * 3, (len(taken), loaded, error))
        return everyone

    assert on_ranks(Parallelism(data=3), sync) == [
        (2, ["first", "second"], None),
        (2, ["first"], "sampler"),
        (2, [], None),
    ]
