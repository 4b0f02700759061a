import asyncio
from types import SimpleNamespace

import pytest

from agentic_rl.agents.crash_log import CrashReport
from agentic_rl.cluster.rollout_worker import RolloutWorker, Worker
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
