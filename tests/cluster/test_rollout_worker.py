import asyncio
from types import SimpleNamespace

import pytest

from agentic_rl.agents.crash_log import CrashReport
from agentic_rl.cluster.claims import Claims
from agentic_rl.cluster.rollout_worker import RolloutPool, RolloutWorker, Worker
from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime.restarts import Restarts

SIZE = 16


class Processes:
    """A watchdog whose workers die in the first fatal member that they run."""

    def __init__(self, fatal, *, blocks=False, unlucky=()):
        self._fatal, self._blocks, self._unlucky = fatal, blocks, list(unlucky)
        self._wreck, self.deaths = CrashReport(None, False, ""), 0

    async def launch(self, *_, **__):
        return SimpleNamespace(actors=[self])

    async def call(self, method, requests, _):
        if method is RolloutWorker.start:
            return self._wreck
        [request] = requests
        running = [m for m in range(request.size) if m not in request.failed_members]
        fatal = [self._unlucky.pop()] if self._unlucky else [m for m in running if m in self._fatal]
        if fatal:
            self.deaths += 1
            self._wreck = CrashReport(request.episode_id(fatal[0]), self._blocks, "")
            raise ProcessDiedError("rollout worker", "killed")
        return [{m: failure.cause for m, failure in request.failed_members.items()}]


def failures(processes):
    async def scenario():
        worker = Worker(0, None, processes, None, None, Restarts(0))
        request = GroupRequest(5, {}, SIZE, SamplingSettings(1), seed=0)
        return await worker.run([request], lambda: None)

    [group] = asyncio.run(scenario())
    return group


@pytest.mark.parametrize(("cause", "deaths"), [("crashed", 3), ("blocked", 2)])
def test_a_bad_task_costs_few_restarts_whatever_the_size_of_its_group(cause, deaths):
    processes = Processes(range(SIZE), blocks=cause == "blocked")
    assert failures(processes) == dict.fromkeys(range(SIZE), cause)
    assert processes.deaths == deaths


def test_members_that_crash_on_their_own_replies_fail_alone():
    assert failures(Processes({3, 4, 9})) == dict.fromkeys((3, 4, 9), "crashed")


def test_members_that_were_only_running_when_their_worker_was_killed_do_not_fail():
    assert failures(Processes((), unlucky=[2, 0, 5])) == {}


class Answering:
    """A worker whose groups are the requests' ids. It never ends that of request 0."""

    def __init__(self):
        self.calls = []

    async def run(self, requests, _):
        self.calls.append(ids := [request.id for request in requests])
        if 0 in ids:
            await asyncio.Event().wait()
        return ids


def given(count, batches, *, steps_at_once=1, evaluation=False, whole_batches=False):
    """Returns each worker's calls. A batch starts when the one before has ended all that it can."""
    workers, plan = [Answering() for _ in range(count)], WorkerPlan(count, False, steps_at_once)
    pool = RolloutPool(workers, SimpleNamespace(samplers=None), plan, whole_batches=whole_batches)

    async def scenario():
        for ids in batches:
            requests = [GroupRequest(n, {"n": n}, 2, None, n, evaluation) for n in ids]
            await asyncio.wait(groups := pool.start(requests), timeout=0.02)
            assert all(g.result() == n for n, g in zip(ids, groups, strict=True) if g.done())

    asyncio.run(scenario())
    return [worker.calls for worker in workers]


def test_a_group_goes_to_the_worker_with_the_fewest_episodes():
    assert given(2, [[0, 1], [2], [3]]) == [[[0]], [[1], [2], [3]]]


def test_a_plugins_step_leaves_workers_for_the_next_and_an_evaluation_takes_all(monkeypatch):
    monkeypatch.setattr(Claims, "forget", lambda _: None)
    keys = {"steps_at_once": 2, "whole_batches": True}
    assert given(4, [[0, 1, 2, 3], [4, 5]], **keys) == [[[0, 2]], [[1, 3], [4]], [[5]], []]
    assert given(4, [[1, 2, 3]], evaluation=True, **keys) == [[[1]], [[2]], [[3]], []]
