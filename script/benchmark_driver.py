"""Measures the driver's own work in a large step, with instant stand-ins for the devices."""

import argparse
import asyncio
import random
import tempfile
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any

import ray
import torch

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.batching.sorted_rows import Cost
from agentic_rl.cluster.actor import Actor, ActorPlacement, WorkerGroup
from agentic_rl.cluster.layout import DeviceRange, Layout
from agentic_rl.cluster.ray_cluster import PrivateRay
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.config.load import load_job
from agentic_rl.core.episode import Episode, Group, Turn
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.model import Roles, TokenOutputs
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.data.config import SetSpec
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets
from agentic_rl.devices.selection import DEVICES
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feed import TaskFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.grpo import Grpo
from agentic_rl.runtime.restarts import Restarts

GROUP_SIZE, TOKENS, STEPS = 8, 512, 2  # that many tokens in a prompt, and again in a reply
SETTINGS = SamplingSettings(TOKENS)
CALLS = 2000
QUICKSTART = Path(__file__).resolve().parents[1] / "configs/quickstart.yaml"
COST = Cost(token=7e9, pair=3e5, action=6e8)  # of an 8B model


class Instant:
    """An actor that is a rollout worker with its sampler, or any of a trainer's ranks."""

    def __init__(self) -> None:
        self._version, self._ranks, self._steps = 0, 1, 0

    def run(self, request: GroupRequest) -> Group:
        rng = random.Random(request.seed)
        prompt = rng.choices(range(150_000), k=TOKENS)
        turns = (self._turn(prompt, rng) for _ in range(request.size))
        return Group([Episode(request.task, request.id, [turn], rng.random()) for turn in turns])

    def run_pass(self, role: str, share: Share, loss: Any, routes: Any) -> SharePass:
        logprobs = torch.cat([batch.columns.sampler_logprobs for batch in share.micro_batches()])
        outputs = TokenOutputs(logprobs, torch.ones_like(logprobs))
        return SharePass(outputs, share.column_index, len(logprobs))

    def stand_for(self, ranks: int) -> None:
        self._ranks = ranks

    def sizing(self, role: str) -> Sizing:
        layout = Parallelism(data=self._ranks)
        return Sizing(layout, COST, 16, False, False, 16384, False, 16384, 131072, None)

    def nothing(self) -> None:
        pass

    def step(self, role: str, lr: float, denominator: float) -> float:
        self._steps += 1
        self._version = self._steps // self._ranks
        return 0.0

    def _turn(self, prompt: list[int], rng: random.Random) -> Turn:
        ids, logprobs = rng.choices(range(150_000), k=TOKENS), torch.rand(TOKENS).log1p().neg()
        message = {"role": "assistant", "content": "word " * TOKENS}
        return Turn(None, prompt, ids, logprobs.tolist(), self._version, SETTINGS, "stop", message)


class Surroundings:
    """The rollouts, the placement and the progress display."""

    def __init__(self, actor: Actor) -> None:
        self._actor = actor
        self.cpu_s: dict[str, float] = {}  # by phase, in the last step
        self._phase, self._since = "", 0.0

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._actor.call(Instant.run, request)) for request in requests]

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> dict[str, float]:
        return {}

    def phase(self, name: str) -> None:
        self.cpu_s[self._phase] = time.process_time() - self._since
        self._phase, self._since = name, time.process_time()

    def step_done(self, step: int, metrics: dict[str, float]) -> None:
        self.phase("")


class Unexported(Roles):
    async def export(self, folder: Path) -> None:
        folder.mkdir()


async def measure(episodes: int, ranks: int, folder: Path) -> None:
    actor = Actor.launch(
        "stand-in", Instant, ActorPlacement(ray.get_runtime_context().get_node_id(), {})
    )
    around = Surroundings(actor)
    await actor.call(Instant.stand_for, ranks)
    await training(episodes, folder, WorkerGroup([actor] * ranks), around).run(folder / "export")
    phases = {name: around.cpu_s[name] for name in ("rollout", "train", "sync", "record")}
    total = sum(phases.values())
    print(f"{episodes} episodes: {total:.1f} CPU s, or {1e3 * total / episodes:.2f} ms for each")
    print("  " + ", ".join(f"{name} {seconds:.1f} s" for name, seconds in phases.items()))
    started = time.process_time()
    await WorkerGroup([actor] * CALLS).call(Instant.nothing)
    print(f"A call to an actor: {1e3 * (time.process_time() - started) / CALLS:.2f} ms")


def training(episodes: int, folder: Path, ranks: WorkerGroup, around: Any) -> Training[Roles]:
    groups = episodes // GROUP_SIZE
    keys = [f"rollout.tasks_per_step={groups}", f"rollout.group_size={GROUP_SIZE}"]
    config = load_job(QUICKSTART, [*keys, f"rollout.max_new_tokens={TOKENS}"]).config
    method = Grpo(config=config, chat_model=None)
    rows = [{"question": "word " * TOKENS}] * groups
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
    parser.add_argument("--ranks", type=int, default=64, help="all data parallel")
    args = parser.parse_args()
    ray_cluster, layout = (
        PrivateRay("cpu"),
        Layout(DEVICES["cpu"], {"trainer": DeviceRange(Parallelism())}),
    )
    with ray_cluster.running(layout), tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(args.episodes, args.ranks, Path(folder)))


if __name__ == "__main__":
    main()
