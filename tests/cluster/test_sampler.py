import asyncio
from unittest.mock import AsyncMock, Mock

from agentic_rl.cluster import sampler
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import Router
from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from agentic_rl.runtime import heartbeat


def test_a_group_stays_on_one_replica_and_groups_are_spread_evenly():
    replicas = [AsyncMock() for _ in range(3)]
    for seed, group in enumerate([4, 5, 6, 7, 8, 9] * 2):
        request = SampleRequest([seed], SamplingSettings(1), seed, group)
        asyncio.run(Router(WorkerGroup(replicas)).sample(request))
    served = [[call.args[-1].group for call in replica.call.call_args_list] for replica in replicas]
    assert served == [[6, 9, 6, 9], [4, 7, 4, 7], [5, 8, 5, 8]]


def test_a_sampler_beats_by_itself_unless_it_owes_an_answer(monkeypatch):
    class Engine:
        is_dead = False

        async def sample(self, _):
            await asyncio.Future()

        async def pause(self): ...

        async def wake(self): ...

    async def open_sampler(*_):
        return Engine()

    monkeypatch.setattr(sampler, "open_sampler", open_sampler)
    monkeypatch.setattr(heartbeat, "beat", beat := Mock())

    async def scenario():
        def beats():
            beat.reset_mock()
            actor._watch()
            return beat.called

        await (actor := sampler.SamplerActor()).start(None, None)
        assert beats()
        waiting = asyncio.create_task(actor.sample(None))
        await asyncio.sleep(0)
        assert not beats()
        await actor.pause()
        assert beats()
        await actor.wake()
        assert not beats()
        waiting.cancel()

    asyncio.run(scenario())
