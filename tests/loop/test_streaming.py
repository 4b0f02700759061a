import asyncio

import pytest

from agentic_rl.loop.streaming import Stream, Streaming
from script.benchmarks.simulated import simulate


def parts(streaming, ends_s, part_s=2.5):
    """Returns the parts that were trained during the rollout, and then the others."""
    stream, trained = Stream(streaming), []

    async def take():
        for seconds in sorted(ends_s):
            await asyncio.sleep(seconds - asyncio.get_running_loop().time())
            stream.add(place := ends_s.index(seconds), place)
        return list(range(len(ends_s)))

    async def train(part):
        assert list(part) == list(part.values())
        trained.append(await asyncio.sleep(part_s, list(part)))

    async def scenario():
        taking = asyncio.create_task(take())
        await stream.feed_until(taking, train)
        return list(map(list, stream.rest(taking.result())))

    return trained, simulate(scenario())


def test_the_trainer_takes_whatever_has_finished_while_it_worked():
    assert parts(Streaming(None), [20, 1, 3, 2, 9]) == ([[1], [2, 3], [4]], [[0]])


def test_samplers_keep_the_trainers_devices_until_enough_has_finished():
    assert parts(Streaming(None, first_wait=3), [20, 1, 3, 2, 9]) == ([[1, 2, 3], [4]], [[0]])


@pytest.mark.parametrize(
    ("ends_s", "early"), [([20, 1, 3, 2, 9], 0), ([2, 1, 20, 4, 5], 1), ([1, 2, 3, 4, 20], 2)]
)
def test_in_order_the_parts_do_not_depend_on_timing(ends_s, early):
    whole = [[0, 1], [2, 3], [4]]
    assert parts(Streaming(2), ends_s) == (whole[:early], whole[early:])
