import asyncio

import pytest
from ray.exceptions import RayTaskError

from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.errors import ProcessDiedError
from agentic_rl.weights.transports import SharedMemory
from tests.support.local import CPU


class DiesAfterSending:
    async def call(self, *_):
        return ["a parcel"]

    async def watch(self):
        await asyncio.sleep(0.05)
        raise ProcessDiedError("trainer", "killed")


class Receiver:
    actors = ("one",)

    def __init__(self, hangs):
        self._hangs = hangs

    async def call(self, *_):
        pass

    async def call_each(self, *_):
        await asyncio.sleep(600 * self._hangs)
        raise RayTaskError("load", "", FileNotFoundError())

    async def watch(self):
        await asyncio.sleep(600)


@pytest.mark.parametrize("hangs", [False, True])
def test_a_trainers_death_is_told_from_what_it_does_to_the_sampler(hangs):
    sync = WeightSync(DiesAfterSending(), Receiver(hangs), SharedMemory(CPU, 1), 1)
    with pytest.raises(ProcessDiedError, match="trainer"):
        asyncio.run(sync.run(1))
