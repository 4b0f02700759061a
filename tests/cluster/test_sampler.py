import asyncio
from unittest.mock import Mock

from agentic_rl.cluster import sampler
from agentic_rl.runtime import heartbeat


def test_a_sampler_beats_by_itself_unless_it_owes_an_answer(monkeypatch):
    class Engine:
        is_dead = False

        async def sample(self, _):
            await asyncio.Future()

        async def pause(self): ...

        async def wake(self): ...

        async def hand_over(self, most): ...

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
        await actor.hand_over(1)
        assert not beat.called
        waiting.cancel()

    asyncio.run(scenario())
