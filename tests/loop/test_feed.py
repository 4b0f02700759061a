import asyncio

import pytest

from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.loop import Algorithm
from agentic_rl.loop.feed import TaskFeed
from tests.support.jobs import task_draws
from tests.support.scripted import rollout_config


class LastFinishesFirst:
    def start(self, requests):
        self.requests = requests
        groups = [Group([Episode(r.task, r.id, [], 1.0)] * r.size) for r in requests]
        return [asyncio.create_task(asyncio.sleep(0.05 / n, g)) for n, g in enumerate(groups, 1)]


class Annotating(Algorithm):
    def prepare(self, task):
        return task | {"hint": True}

    def review(self, group):
        return Group(group.episodes[:1])


def test_groups_keep_their_order_and_pass_through_the_algorithm():
    rollouts = LastFinishesFirst()
    tasks = task_draws([{"n": n} for n in range(3)])
    feed = TaskFeed(
        tasks,
        rollouts,
        Annotating(),
        rollout_config(tasks_per_step=4, group_size=3),
        seed=0,
    )
    feed.taken = 2

    async def step():
        feed.admit([1])
        return await feed.take()

    episodes = [episode for group in asyncio.run(step()) for episode in group.episodes]
    assert [(e.group, e.task["n"]) for e in episodes] == [(2, 2), (3, 0), (4, 1), (5, 2)]
    assert all(episode.task["hint"] for episode in episodes)
    assert len({request.seed for request in rollouts.requests}) == 4
    assert feed.taken == 6


class Picky(Algorithm):
    def wants(self, group):
        return group.episodes[0].group % 3 == 0


@pytest.mark.parametrize(("max_draws", "drawn"), [(9, 7), (2, 6), (1, 3)])
def test_unwanted_groups_are_replaced_up_to_a_bound(max_draws, drawn):
    feed = TaskFeed(
        task_draws([{}]),
        LastFinishesFirst(),
        Picky(),
        rollout_config(tasks_per_step=3, group_size=2),
        0,
        max_draws,
    )

    async def step():
        feed.admit([1])
        return await feed.take()

    assert [group.episodes[0].group for group in asyncio.run(step())] == list(range(drawn))
    assert feed.taken == drawn


def test_a_replacement_does_not_wait_for_the_slowest():
    class FirstWaitsForAReplacement:
        def start(self, requests):
            return [asyncio.create_task(self.run(request.id)) for request in requests]

        async def run(self, id):
            await replaced.wait() if id == 0 else replaced.set() if id == 3 else None
            return Group([Episode({}, id, [], 1.0)])

    async def step():
        feed = TaskFeed(
            task_draws([{}]),
            FirstWaitsForAReplacement(),
            Picky(),
            rollout_config(tasks_per_step=2, group_size=1),
            0,
            9,
        )
        return await asyncio.wait_for(feed.take(), 60)

    replaced = asyncio.Event()
    assert len(asyncio.run(step())) == 4


def test_groups_that_end_together_are_replaced_together():
    class AllAtOnce:
        def start(self, requests):
            starts.append(len(requests))
            groups = (Group([Episode(r.task, r.id, [], 1.0)]) for r in requests)
            return [asyncio.create_task(asyncio.sleep(0, group)) for group in groups]

    class WantingNone(Algorithm):
        def wants(self, group):
            return False

    starts, keys = [], rollout_config(tasks_per_step=4)
    asyncio.run(TaskFeed(task_draws([{}]), AllAtOnce(), WantingNone(), keys, 0, max_draws=3).take())
    assert starts == [4, 4, 4]
