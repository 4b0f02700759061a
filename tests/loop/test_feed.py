import asyncio

from agentic_rl.core.algorithm import Algorithm
from agentic_rl.core.episode import Episode, Group
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.feed import TaskFeed
from tests.support.scripted import SETTINGS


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
    tasks = TaskOrder([{"n": n} for n in range(3)], None)
    feed = TaskFeed(tasks, rollouts, Annotating(), 4, 3, SETTINGS, seed=0, taken=2)

    async def step():
        feed.admit(1)
        return await feed.take()

    episodes = [episode for group in asyncio.run(step()) for episode in group.episodes]
    assert [(e.group, e.task["n"]) for e in episodes] == [(2, 2), (3, 0), (4, 1), (5, 2)]
    assert all(episode.task["hint"] for episode in episodes)
    assert len({request.seed for request in rollouts.requests}) == 4
    assert feed.taken == 6
