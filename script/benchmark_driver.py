"""Measures the driver's own work in a large colocated step, with stand-ins for the devices.

The loop, the method, the records and the relays are real. One process stands for all the nodes,
one for all the ranks and samplers, and one for all the rollout workers.
"""

import argparse
import asyncio
import gc
import tempfile
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import ray
import torch

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.batching.sorted_rows import Cost
from agentic_rl.cluster.actor import Actor, ActorPlacement, WorkerGroup
from agentic_rl.cluster.layout import DeviceRange, Layout
from agentic_rl.cluster.ray_cluster import PrivateRay
from agentic_rl.cluster.relay import RelayActor, relays_of
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.config.load import load_job
from agentic_rl.core.episode import Episode, Group, Turn
from agentic_rl.core.loop import GroupRequest, Placement
from agentic_rl.core.model import Roles, TokenOutputs
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.data.config import SetSpec
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets
from agentic_rl.devices.selection import DEVICES
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.episode_json import for_driver
from agentic_rl.loop.feed import TaskFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.grpo import Grpo
from agentic_rl.runtime.restarts import Restarts

GROUP_SIZE, DEVICES_A_NODE, STEPS = 8, 8, 2  # the first step warms up
QUICKSTART = Path(__file__).resolve().parents[1] / "configs/quickstart.yaml"
COST = Cost(token=7e9, pair=3e5, action=6e8)  # of an 8B model
FLOPS, SAMPLED_TOKEN_S = 1e14, 0.025  # of a device
# The parts of a step, in order. The devices wait for the driver in all but two.
STARTING, ARRIVING = "starting the groups", "taking groups as they arrive"
PREPARING, PASSING = "from the last group to the last share", "the pass's answers and the update"
SYNCING, ENDING = "the sync's calls", "metrics and freeing"
WRITING_BESIDE, WRITING = "writing episodes during the pass", "writing records at other times"


@dataclass(frozen=True)
class Size:
    episodes: int
    turns: int
    tokens: int  # that a turn reads, and as many that it samples
    ranks: int

    @property
    def devices_s(self) -> float:
        """The time to sample all episodes at once, and then to train on them."""
        sampled = self.turns * self.tokens
        length, shared = 2 * sampled, self.tokens * (1 - 1 / GROUP_SIZE)
        work = np.dot(COST, [length - shared, (length**2 - shared**2) / 2, sampled])
        return float(sampled * SAMPLED_TOKEN_S + 6 * work * self.episodes / self.ranks / FLOPS)


class Workers:
    """Each task has one prompt, and each later turn adds a tool's output to the last."""

    def start(self, size: Size) -> None:
        self._size, self._ahead_s = size, 0.0

    def run(self, request: GroupRequest) -> Group:
        rng, count = np.random.default_rng(request.seed), self._size.tokens
        prompt, settings = rng.integers(150_000, size=count), SamplingSettings(count)

        def turn(number: int) -> Turn:
            read, ids = rng.integers(150_000, size=(2, count)).tolist()
            parent, read = (number - 1, read) if number else (None, prompt.tolist())
            logprobs = (-rng.random(count, np.float32)).tolist()
            reply = {"role": "assistant", "content": "word " * count}
            return Turn(parent, read, ids, logprobs, request.step - 1, settings, "stop", reply)

        def episode() -> Episode:
            turns = list(map(turn, range(self._size.turns)))
            said = [
                m for t in turns for m in ({"role": "user", "content": "a " * count}, t.message)
            ]
            return Episode(request.task, request.id, turns, rng.random(), messages=said)

        episodes, started = [episode() for _ in range(request.size)], time.thread_time()
        group = Group(list(map(for_driver, episodes)))
        self._ahead_s += time.thread_time() - started
        return group

    def cpu_s(self) -> float:
        return self._ahead_s


class Nodes(RelayActor):
    def cpu_s(self) -> float:
        return time.process_time()


class Devices:
    """Any rank, and any sampler."""

    def stand_for(self, ranks: int) -> None:
        self._ranks = ranks

    def sizing(self, role: str) -> Sizing:
        layout = Parallelism(data=self._ranks)
        return Sizing(layout, COST, 16, False, False, 16384, False, 16384, 131072, None)

    def run_pass(self, role: str, share: Share, loss: Any, routes: Any) -> SharePass:
        logprobs = torch.cat([batch.columns.sampler_logprobs for batch in share.micro_batches()])
        outputs = TokenOutputs(logprobs, torch.ones_like(logprobs))
        return SharePass(outputs, share.column_index, len(logprobs))

    def step(self, role: str, lr: float, denominator: float) -> float:
        return 0.0

    def restore(self) -> None:
        pass


class Clock:
    """The CPU time of all the driver's threads, Ray's too, by part of the step."""

    def __init__(self) -> None:
        self.cpu_s: Counter[str] = Counter()
        asyncio.get_running_loop().set_default_executor(writer := ThreadPoolExecutor(1))
        self._writer = time.pthread_getcpuclockid(writer.submit(threading.get_ident).result())
        self._part, self._since = "", (0.0, 0.0)

    def begin(self, part: str) -> None:
        now = time.process_time(), time.clock_gettime(self._writer)
        spent, writing = (new - old for new, old in zip(now, self._since, strict=True))
        self.cpu_s[self._part] += spent - writing
        self.cpu_s[WRITING_BESIDE if self._part == PASSING else WRITING] += writing
        self._part, self._since = part, now


@dataclass
class LastNode(Actor):
    """The devices are all at work once it has its shares."""

    clock: Any = None

    async def call(self, method: Any, *args: Any) -> Any:
        if TrainerActor.run_pass in args:
            asyncio.get_running_loop().call_soon(self.clock.begin, PASSING)
        return await super().call(method, *args)


class Surroundings(Placement):
    """The rollouts, the placement and the progress display."""

    def __init__(self, workers: Actor, devices: WorkerGroup, clock: Clock) -> None:
        self._workers, self._devices, self._clock = workers, devices, clock
        self._steps = 0

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        calls = (self._workers.call(Workers.run, request) for request in requests)
        groups: list[asyncio.Future[Group]] = list(map(asyncio.create_task, calls))
        asyncio.get_running_loop().call_soon(self._clock.begin, ARRIVING)
        asyncio.gather(*groups).add_done_callback(lambda _: self._clock.begin(PREPARING))
        return groups

    @asynccontextmanager
    async def training(self) -> AsyncIterator[None]:
        await self._call_all("sleep", "restore")
        yield

    async def publish(self, version: int) -> dict[str, float]:
        self._clock.begin(SYNCING)
        await self._call_all("offload", "begin_update", "send_weights", "finish_update")
        await self._call_all("watch the ranks", "watch the samplers", "offload", "wake")
        self._clock.begin(ENDING)
        return {}

    def phase(self, name: str) -> None:
        if name in ("rollout", "save"):
            self._clock.begin(STARTING if name == "rollout" else "")
        if name == "rollout" and self._steps == 1:
            self._clock.cpu_s.clear()

    def step_done(self, step: int, metrics: dict[str, float]) -> None:
        self._steps = step

    async def _call_all(self, *purposes: str) -> None:
        """As `WeightSync` calls every rank or every sampler, with a sampler on each device."""
        for _ in purposes:
            await self._devices.call(TrainerActor.restore)


class Unexported(Roles):
    async def export(self, folder: Path) -> None:
        folder.mkdir()


async def measure(size: Size, folder: Path) -> None:
    here, clock = ActorPlacement(ray.get_runtime_context().get_node_id(), {}), Clock()
    workers, nodes, device = (Actor.launch("stand-in", c, here) for c in (Workers, Nodes, Devices))
    await workers.call(Workers.start, size)
    await device.call(Devices.stand_for, size.ranks)
    relays = list(relays_of({str(n): nodes for n in range(0, size.ranks, DEVICES_A_NODE)}).values())
    relays[-1].node = LastNode(nodes.name, nodes.handle, clock=clock)
    ranks = [replace(device, relay=relays[n // DEVICES_A_NODE]) for n in range(size.ranks)]
    around = Surroundings(workers, WorkerGroup(ranks), clock)
    await WorkerGroup(ranks).call(TrainerActor.restore)
    idle_nodes_s = await nodes.call(Nodes.cpu_s)
    await training(size, folder, WorkerGroup(ranks), around).run(folder / "export")

    parts = {part: seconds / (STEPS - 1) for part, seconds in clock.cpu_s.items()}
    print(f"The devices take {size.devices_s:.1f} s a step. The driver's CPU time, while they")
    waiting = STARTING, PREPARING, PASSING, SYNCING, ENDING, WRITING
    for title, own in {"wait": waiting, "work": (ARRIVING, WRITING_BESIDE)}.items():
        total = sum(parts[part] for part in own)
        print(f"  {title}: {total:.2f} s, or {total / size.devices_s:.1%}")
        for part in own:
            print(f"    {parts[part]:.2f} s  {part}")
    ahead_ms = 1e3 * await workers.call(Workers.cpu_s) / STEPS / size.episodes
    node_ms = 1e3 * (await nodes.call(Nodes.cpu_s) - idle_nodes_s) / STEPS / len(set(relays))
    print(f"A rollout worker packs an episode and writes its JSON in {ahead_ms:.2f} ms")
    print(f"A relay passes on a step's calls in {node_ms:.0f} ms")


def training(size: Size, folder: Path, ranks: WorkerGroup, around: Any) -> Training[Roles]:
    groups = size.episodes // GROUP_SIZE
    keys = [f"rollout.tasks_per_step={groups}", f"rollout.group_size={GROUP_SIZE}"]
    config = load_job(QUICKSTART, [*keys, f"rollout.max_new_tokens={size.tokens}"]).config
    method = Grpo(config=config, chat_model=None)
    rows = [{"question": "word " * size.tokens}] * groups
    tasks = TaskDraws(TaskSets([(SetSpec("rows"), rows)]), config.data, seed=0)
    return Training(
        schedule=StepSchedule(STEPS, eval_every=0, save_every=0),
        feed=TaskFeed(tasks, around, method, config.rollout, seed=0),
        algorithm=method,
        roles=Unexported({"policy": RemoteModel(ranks, "policy")}),
        placement=around,
        evaluation=None,
        guards=Guards(config.guards),
        measure=step_metrics,
        records=Records(folder),
        checkpoints=Checkpoints(folder, 1),
        progress=around,
        restarts=Restarts(0),
        stop=asyncio.Event(),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=512, help="read, and sampled, in each turn")
    parser.add_argument("--ranks", type=int, default=64, help="all data parallel")
    size = Size(**vars(parser.parse_args()))
    torch.set_num_threads(1)  # so that its CPU time is the time that it takes
    gc.freeze()  # as the command does after its imports
    layout = Layout(DEVICES["cpu"], {"trainer": DeviceRange(Parallelism())})
    with PrivateRay("cpu").running(layout), tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(size, Path(folder)))


if __name__ == "__main__":
    main()
