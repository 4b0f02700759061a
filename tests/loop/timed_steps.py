"""The real loop and feed on a simulated clock, around parts that only take time."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from unittest.mock import AsyncMock, Mock

from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.loop import Algorithm, Learned, Placement
from agentic_rl.loop.feed import TaskFeed
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.runtime.restarts import Restarts
from script.benchmarks.simulated import simulate
from tests.support.jobs import task_draws
from tests.support.scripted import rollout_config


class TakingTime(Algorithm, Placement):
    """A group takes the next of `groups_s`, and training on one takes `group_s`."""

    def __init__(self, groups_s, group_s, handover_s):
        self._groups_s, self._group_s, self._handover_s = groups_s, group_s, handover_s
        self._accumulated = 0

    def start(self, requests):
        def group(request):
            seconds = self._groups_s[request.id % len(self._groups_s)]
            return asyncio.sleep(seconds, Group([Episode({}, request.id, [], 1.0)]))

        return [asyncio.create_task(group(request)) for request in requests]

    async def accumulate(self, groups, roles):
        self._accumulated += len(groups)
        await asyncio.sleep(self._group_s * len(groups))

    async def learn(self, groups, roles):
        left, self._accumulated = len(groups) - self._accumulated, 0
        return await asyncio.sleep(1 + self._group_s * left, Learned({}))

    def state_dict(self):
        return {}

    @asynccontextmanager
    async def training(self):
        yield await asyncio.sleep(self._handover_s)

    async def publish(self, version):
        return await asyncio.sleep(2, {})


def run_steps(folder, groups_s, *, group_s=1, handover_s=0, streaming=None, staleness=0, steps=2):
    """An update takes 1 s, a sync 2 s, and the start of the last step's checkpoint 3 s."""
    parts = TakingTime(groups_s, group_s, handover_s)
    keys = rollout_config(tasks_per_step=len(groups_s))
    checkpoints = AsyncMock(latest=lambda: None, abandon=Mock())
    checkpoints.begin_save = lambda *_: asyncio.sleep(3)
    training = Training(
        schedule=StepSchedule(steps, 0, steps, staleness),
        feed=TaskFeed(task_draws([{}]), parts, parts, keys, seed=0),
        algorithm=parts,
        roles=AsyncMock(export=lambda scratch: asyncio.to_thread(scratch.mkdir)),
        placement=parts,
        evaluation=None,
        guards=Mock(skipped_steps=[]),
        measure=step_metrics,
        records=Records(folder),
        checkpoints=checkpoints,
        progress=Mock(),
        restarts=Restarts(0),
        stop=asyncio.Event(),
        streaming=streaming,
    )
    with ThreadPoolExecutor(1) as thread:  # in a browser test, this one has a loop already
        thread.submit(simulate, training.run(folder / "export")).result()
    return folder
