import asyncio
import os
from unittest import mock

import pytest
import ray

from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.claims import Claims
from agentic_rl.cluster.layout import DeviceRange, Layout
from agentic_rl.cluster.nodes import ResourcePool
from agentic_rl.cluster.ray_cluster import PrivateRay
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.selection import DEVICES


@pytest.mark.slow
@pytest.mark.own_process
def test_an_actor_sees_just_its_own_gpus_among_those_that_the_user_allows():
    """Ray only counts GPUs, so this needs none."""
    trainer, sampler = DeviceRange(Parallelism(data=2)), DeviceRange(Parallelism(tensor=2), first=2)
    layout = Layout(DEVICES["cuda"], {"trainer": trainer, "sampler": sampler})

    class Look:
        def visible(self):
            return os.environ["CUDA_VISIBLE_DEVICES"]

    async def scenario():
        resources = await ResourcePool.make(layout, {})
        places = [resources.place(own, range(4)) for own in ([0], [1], layout.replica_devices(0))]
        seen = await asyncio.gather(*(Actor.launch("", Look, s).call(Look.visible) for s in places))
        assert "GPU" not in ray.available_resources()
        return seen

    with (
        mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="2,3,6,7"),
        PrivateRay("cuda").running(layout),
    ):
        assert asyncio.run(scenario()) == ["2", "3", "6,7"]
        assert_the_first_claim_holds()  # here, to spare a start of Ray


def assert_the_first_claim_holds():
    first, second = Claims(), Claims()
    answers = [claims.claim(b"prompt", n) for claims in (first, second) for n in (1, 2, 1)]
    assert answers == [True, False, True] * 2
    first.forget()
    assert (first.claim(b"prompt", 2), second.claim(b"prompt", 2)) == (True, False)
