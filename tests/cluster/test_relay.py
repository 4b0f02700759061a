import asyncio
import pickle
from types import SimpleNamespace

import pytest

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.relay import NodeRelay, RelayActor, relays_of
from agentic_rl.errors import UserError


class Rank:
    """Also its own handle. It answers once it is released."""

    def __init__(self, number):
        self._actor_id, self.asked, self.released = number, [], asyncio.Event()
        self.echo = SimpleNamespace(remote=self._remote)

    def _remote(self, word):
        self.asked.append(word)
        return self._answer(word)

    async def _answer(self, word):
        if word == "fail":
            raise UserError("it failed")
        await self.released.wait()
        return word


def echo(rank, word):
    pass


def node(delays=()):
    """Its calls take these times to arrive."""
    actor, delays = RelayActor(), list(delays)

    async def remote(number, after, new, *rest):
        await asyncio.sleep(delays.pop(0) if delays else 0)
        copies = {key: Actor(own.name, own.handle) for key, own in new.items()}
        return await actor.relay(number, after, copies, *rest)

    return NodeRelay(Actor("node", SimpleNamespace(relay=SimpleNamespace(remote=remote))))


def group_on(relays, each=8):
    ranks = [Rank(number) for number in range(each * len(relays))]
    actors = [Actor("trainer", r, relay=relays[n // each]) for n, r in enumerate(ranks)]
    return WorkerGroup(actors), ranks


def release(ranks):
    for rank in ranks:
        rank.released.set()


@pytest.mark.parametrize(("each", "calls_to_a_node"), [(8, 1), (2, 0)])
def test_a_large_group_takes_one_call_for_each_relay(each, calls_to_a_node):
    async def scenario():
        group, ranks = group_on(relays := [node(), node(), node()], each)
        release(ranks)
        words = list(range(len(ranks)))
        assert await group.call_each(echo, zip(words)) == words
        assert [relay.node.calls for relay in relays] == [calls_to_a_node] * 3
        assert {(actor.calls, actor.answers) for actor in group.actors} == {(1, 1)}

    asyncio.run(scenario())


def test_calls_keep_their_order_and_count_as_under_way_even_if_cancelled():
    async def scenario():
        group, ranks = group_on([node(), node([0.02, 0.01]), node()])
        first, *others = (asyncio.create_task(group.call(echo, word)) for word in "abc")
        await asyncio.sleep(0.005)
        first.cancel()
        await asyncio.sleep(0.05)
        assert {(actor.calls, actor.answers) for actor in group.actors} == {(3, 0)}
        release(ranks)
        await asyncio.wait_for(asyncio.gather(*others), 5)
        assert {"".join(rank.asked) for rank in ranks} == {"abc"}

    asyncio.run(scenario())


def test_a_failure_does_not_wait_for_the_ranks_that_it_leaves_stuck():
    async def scenario():
        group, _ = group_on([node(), node(), node()])
        with pytest.raises(UserError, match="it failed"):
            await asyncio.wait_for(group.call_each(echo, [("wait",)] * 23 + [("fail",)]), 5)

    asyncio.run(scenario())


def test_neighbouring_nodes_share_a_relay():
    relays = relays_of({name: Actor(name, None) for name in "abcdef"})
    assert "".join(relay.node.name for relay in relays.values()) == "aaaaee"


def test_another_process_calls_directly():
    assert pickle.loads(pickle.dumps(Actor("sampler", None, relay=node()))).relay is None
