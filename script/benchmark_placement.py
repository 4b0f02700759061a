"""Compares all placements on 64 simulated devices, and checks the one that `auto` chooses.

The loop, feed, method, router and weight sync are the real ones. The cost model is at the top of
benchmarks/simulated.py, and all seconds are its own, so the machine need not be idle.
"""

import argparse
import asyncio
import math
import random
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import AsyncMock, Mock

from benchmarks.simulated import (
    CACHE_TOKENS,
    TOKENS_AN_ID,
    Engine,
    LocalActor,
    LocalGroup,
    ModelCopy,
    simulate,
    start_engines,
)
from transformers import Qwen3Config

from agentic_rl.app.auto_placement import choose
from agentic_rl.app.layout import fit_layout
from agentic_rl.app.placements import Prediction, predictions, streaming_of
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.cluster.router import Router
from agentic_rl.cluster.step_timer import StepTimer
from agentic_rl.cluster.supervisor import SamplerSupervisor
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.config.load import load_job
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import POLICY, Episode, Group, Turn
from agentic_rl.core.loop import GroupRequest, Meters, Metrics
from agentic_rl.core.model import Roles
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest, SamplingSettings
from agentic_rl.data.config import SetSpec
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets
from agentic_rl.devices.selection import DEVICES
from agentic_rl.loop.feed import TaskFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.grpo import Grpo
from agentic_rl.runtime.restarts import Restarts

QUICKSTART = Path(__file__).resolve().parents[1] / "configs/quickstart.yaml"
JOB = [
    "rollout.backend=vllm",
    "rollout.tasks_per_step=128",
    "rollout.group_size=8",
    "trainer.tensor_parallel=8",
    "cluster.placement=auto",
]
AVAILABLE, MODEL = AvailableDevices(DEVICES["npu"], (8,) * 8), Qwen3Config()
CONTEXT_TOKENS, PROMPT_TOKENS = 32768, 1024
FILLING, TIMED = 4, range(2, 5)  # steps that are not measured, and those that `auto` times


@dataclass(frozen=True)
class Workload:
    """Lengths and times are log-normal. Half of a length's variance is its task's."""

    reply_tokens: int  # the median
    spread: float  # the deviation of the logarithm
    turns: int = 1
    tool_s: float = 0.0
    most_tool_s = 300.0


WORKLOADS = {
    "short": Workload(reply_tokens=1000, spread=0.3),
    "thinking": Workload(reply_tokens=4000, spread=0.8),
    "agent": Workload(reply_tokens=400, spread=1.2, turns=6, tool_s=5.0),
}


@dataclass
class Agents:
    workload: Workload
    sampler: Sampler
    vacancies: asyncio.Semaphore

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._group(request)) for request in requests]

    async def _group(self, request: GroupRequest) -> Group:
        members = range(request.size)
        return Group(await asyncio.gather(*(self._episode(request, m) for m in members)))

    async def _episode(self, request: GroupRequest, member: int) -> Episode:
        load, rng = self.workload, random.Random(request.seed + member + 1)
        of_task = random.Random(request.seed).gauss(0, load.spread / math.sqrt(2))
        ids, new, turns = [], [request.size + request.id] * (PROMPT_TOKENS // TOKENS_AN_ID), []
        async with self.vacancies:
            while len(turns) < load.turns:
                if (room := CONTEXT_TOKENS // TOKENS_AN_ID - len(ids := ids + new)) <= 0:
                    break
                tokens = load.reply_tokens * rng.lognormvariate(of_task, load.spread / math.sqrt(2))
                settings = SamplingSettings(min(room, math.ceil(tokens / TOKENS_AN_ID)))
                asked = SampleRequest(ids, settings, 0, request.id, episode=member)
                sample = await self.sampler.sample(asked)
                turns.append(Turn.of(sample, len(turns) - 1 if turns else None, new, settings, {}))
                ids, new = ids + sample.ids, [member] * 4
                tool_s = load.tool_s * rng.lognormvariate(0, load.spread)
                await asyncio.sleep(min(tool_s, load.most_tool_s))
        return Episode(request.task, request.id, turns, reward=rng.random())


class ByGroupNumber(Router):
    """The first release's routing."""

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.sample_on(request.group % len(self.replicas.actors), request)


@dataclass
class BusyMeter(Meters):
    first: ModelCopy

    def read(self, step: Metrics) -> Metrics:
        seconds, self.first.busy_s = self.first.busy_s, 0.0
        return {"time/trainer_busy": seconds}


class _EnoughError(Exception):
    pass


async def run(config: Config, workload: Workload, steps: int, released_cap: int = 0) -> Any:
    """Returns the seconds of a step, or for `auto` its predictions."""
    layout, staleness = fit_layout(config, MODEL, AVAILABLE), config.cluster.max_staleness
    episodes, split = config.episodes_per_step * (1 + staleness), layout.trainer
    router = await start_engines(
        [Engine() for _ in range(layout.engines)], config.episodes_per_step
    )
    router = ByGroupNumber(router.replicas) if released_cap else router
    copies = LocalGroup(
        [LocalActor(ModelCopy(split.tensor, split.data)) for _ in range(split.data)]
    )
    sync = WeightSync(layout, copies, router, [], 0, 16, bool(staleness))
    placement = SamplerSupervisor((router, sync), Mock(), Restarts(0))
    agents = Agents(workload, placement, asyncio.Semaphore(released_cap or episodes))
    timer, is_auto, ends = StepTimer(agents, TIMED), config.cluster.placement == "auto", []

    async def on_step(step: int, metrics: Metrics) -> None:
        timer.step_done(step, metrics)
        ends.append(asyncio.get_running_loop().time())
        if is_auto and step == TIMED[0] - 1:
            await placement.start_timing()
        if step == (TIMED[-1] if is_auto else FILLING + steps):
            raise _EnoughError

    method = Grpo(config=config, chat_model=None)
    tasks = TaskDraws(TaskSets([(SetSpec("rows"), [{}] * 1000)]), config.data, seed=0)
    with tempfile.TemporaryDirectory() as folder, suppress(_EnoughError):
        await Training(
            schedule=StepSchedule(10**6, 0, 0, staleness, last_timed=TIMED[-1] * is_auto),
            feed=TaskFeed(tasks, timer, method, config.rollout, seed=0),
            algorithm=method,
            roles=Roles({POLICY: RemoteModel(copies, POLICY)}),
            placement=placement,
            evaluation=None,
            guards=Guards(config.guards),
            measure=step_metrics,
            records=Mock(),
            checkpoints=AsyncMock(latest=lambda: None, abandon=Mock()),
            progress=Mock(),
            restarts=Restarts(0),
            stop=asyncio.Event(),
            meters=BusyMeter(copies.actors[0].code),
            streaming=streaming_of(config, layout),
            on_step=on_step,
        ).run(Path(folder))
    if is_auto:
        timed = timer.workload(layout, await placement.decode_speed(), CACHE_TOKENS / TOKENS_AN_ID)
        return predictions(config, MODEL, AVAILABLE, timed)
    return (ends[-1] - ends[FILLING - 1]) / steps


def compare(name: str, staleness: int, steps: int, released_s: float) -> Iterator[str]:
    workload, config = WORKLOADS[name], job(f"cluster.max_staleness={staleness}")
    found: list[Prediction] = simulate(run(config, workload, steps))
    chosen, _ = simulate(choose(found, 100, 600.0, lambda _: asyncio.sleep(0)))
    took = {
        one.keys: simulate(run(config.with_values(one.values), workload, steps)) for one in found
    }
    for one in sorted(found, key=lambda one: took[one.keys]):
        mark = " (auto)" * (one is chosen)
        yield f"{took[one.keys]:>8.1f} s, predicted {one.step_s:>6.1f}: {one.keys}{mark}"
    best = min(took.values())
    yield (
        f"{name}, staleness {staleness}: the best is {released_s / best:.2f}x the first release's, "
        f"and auto takes {took[chosen.keys] / best:.3f}x the best's time"
    )


def job(*keys: str) -> Config:
    return load_job(QUICKSTART, [*JOB, *keys]).config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--staleness", nargs="+", type=int, default=[0, 2])
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    for name in args.workloads:
        colocated = job("cluster.placement=colocated")
        capped_s, released_s = (
            simulate(run(colocated, WORKLOADS[name], args.steps, cap)) for cap in (256, 10**6)
        )
        print(f"{name}, as first released: {released_s:.1f} s, or with one worker {capped_s:.1f} s")
        for staleness in args.staleness:
            print(*compare(name, staleness, args.steps, released_s), sep="\n", flush=True)


if __name__ == "__main__":
    main()
