"""The real router and actors, before simulated engines."""

import asyncio
import random
from collections import defaultdict

import pytest

from agentic_rl.cluster.load_balancer import Claim, LoadBalancer, Ticket
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from script.benchmarks.simulated import Engine, simulate, start_engines


def request(group, member, length=1):
    return SampleRequest([9] * 4, SamplingSettings(length), 0, group, episode=member)


async def idle_beside_a_queue(engines, sampling):
    """Returns the longest such stretch, in seconds."""
    longest = stretch = 0
    while not sampling.done():
        await asyncio.sleep(1)
        is_one_idle = any(not (engine.running or engine.waiting) for engine in engines)
        stretch = stretch + 1 if is_one_idle and any(engine.waiting for engine in engines) else 0
        longest = max(longest, stretch)
    return longest


@pytest.mark.parametrize("groups", [64, 200])
def test_none_of_256_replicas_idles_while_another_has_a_queue(monkeypatch, groups):
    monkeypatch.setattr("script.benchmarks.simulated.MAX_RUNNING", 4)
    monkeypatch.setattr(Engine, "max_running", 4)
    rng, engines = random.Random(0), [Engine() for _ in range(256)]

    async def episode(router, group, member):
        for _ in range(2):
            await router.sample(request(group, member, min(60, round(rng.paretovariate(1)))))

    async def scenario():
        router = await start_engines(engines, 8 * groups)
        sampling = asyncio.gather(*(episode(router, g, m) for g in range(groups) for m in range(8)))
        await asyncio.sleep(0.1)
        assert {len(engine.running) for engine in engines} == {min(4, groups // 32)}
        return await idle_beside_a_queue(engines, sampling)

    assert simulate(scenario()) == 0


def test_replies_that_wait_for_a_full_cache_move_to_an_idle_engine():
    engines = [Engine(), Engine()]

    async def scenario():
        router = await start_engines(engines, 8)
        # Only one of the first group's fits a cache.
        asked = [request(g, m, 1 if g else 2000) for g in range(2) for m in range(4)]
        sampling = asyncio.gather(*map(router.sample, asked))
        assert await idle_beside_a_queue(engines, sampling) <= 20
        return [len(sample.ids) for sample in sampling.result()]

    assert simulate(scenario()) == [2000] * 4 + [1] * 4


def test_a_sampler_that_leaves_hands_over_its_replies_and_gets_no_more():
    engines = [Engine(), Engine()]

    async def scenario():
        router = await start_engines(engines, 4)
        sampling = asyncio.gather(*(router.sample(request(g, 0, 10)) for g in range(4)))
        await asyncio.sleep(8)
        await router.serve_with([1])
        await router.replicas.actors[0].call(SamplerActor.leave)
        late = await router.replicas.actors[0].call(SamplerActor.sample, request(9, 0))
        assert late == request(9, 0)
        return [len(sample.ids) for sample in await sampling], asyncio.get_running_loop().time()

    lengths, seconds = simulate(scenario())
    assert lengths == [10] * 4
    assert seconds < 12  # begun anew, they would take 18


def test_groups_and_episodes_stay_with_their_prefixes_when_there_is_work_for_all():
    async def scenario():
        balancer, engines = LoadBalancer(4, 256, 64), defaultdict(set)
        episodes = [(group, member) for group in range(8) for member in range(8)]
        for turn in range(3):
            for group, member in episodes:
                balancer.release(Ticket("worker", 1, (turn - 1, group, member)))
                ticket = Ticket("worker", 1, (turn, group, member))
                engines[group].add(await balancer.acquire(ticket, Claim(group, member, 9)))
            random.Random(turn).shuffle(episodes)
        return sorted(map(list, engines.values()))

    assert asyncio.run(scenario()) == [[0], [0], [1], [1], [2], [2], [3], [3]]


def test_load_is_counted_in_tokens_that_have_grown_since_they_came():
    async def scenario():
        balancer = LoadBalancer(2, 256, 64)

        async def engine(group, tokens):
            return await balancer.acquire(Ticket("worker", 1, group), Claim(group, 0, tokens))

        first = [await engine(group, tokens) for group, tokens in enumerate([100, 10, 10])]
        await asyncio.sleep(10)
        balancer.release(Ticket("worker", 1, 1), sampled=1000)
        balancer.release(Ticket("worker", 1, 2), sampled=1000)
        return [*first, *[await engine(group, 500) for group in range(3, 7)]]

    assert simulate(scenario()) == [0, 1, 1, 1, 1, 1, 0]


def test_the_places_of_a_dead_worker_and_of_cancelled_requests_are_freed():
    async def scenario():
        balancer = LoadBalancer(1, 1, 1)
        await balancer.acquire(Ticket("worker", 1, 0), Claim(0, 0, 9))
        waiting = asyncio.create_task(balancer.acquire(Ticket("other", 7, 0), Claim(1, 0, 9)))
        await asyncio.sleep(0)
        assert not waiting.done()
        waiting.cancel()
        return await asyncio.wait_for(balancer.acquire(Ticket("worker", 2, 0), Claim(0, 0, 9)), 5)

    assert asyncio.run(scenario()) == 0
