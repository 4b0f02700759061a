import asyncio
from unittest.mock import Mock

import pytest

from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.trainer import TrainerActor


def give_up_on(method):
    async def scenario():
        actor = Actor("any", Mock())
        getattr(actor.handle, method.__name__).remote.return_value = asyncio.Future()
        await asyncio.wait_for(actor.call(method), 0.01)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(scenario())


@pytest.mark.parametrize(("method", "count"), [(TrainerActor.restore, 0), (SamplerActor.wake, 1)])
def test_only_an_async_actors_call_is_withdrawn(monkeypatch, method, count):
    monkeypatch.setattr("ray.is_initialized", lambda: True)
    monkeypatch.setattr("ray.cancel", cancel := Mock())

    give_up_on(method)

    assert cancel.call_count == count


def test_with_no_cluster_ray_is_not_asked_to_cancel_or_kill(monkeypatch):
    """Either call would start a cluster that is not kept on loopback."""
    monkeypatch.setattr("ray.cancel", asked := Mock())
    monkeypatch.setattr("ray.kill", asked)

    give_up_on(SamplerActor.wake)
    Actor("any", Mock()).kill()

    asked.assert_not_called()
