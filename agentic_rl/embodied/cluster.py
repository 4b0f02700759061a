"""An embodied run's processes: trainer ranks, and workers that are replaced when they fail."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from agentic_rl.cluster.actor import Actor, ActorPlacement, WorkerGroup, all_answers
from agentic_rl.cluster.layout import TRAINER, Layout
from agentic_rl.cluster.nodes import ResourcePool
from agentic_rl.cluster.watchdog import Watchdog
from agentic_rl.core.episode import POLICY
from agentic_rl.core.loop import Algorithm, Learned, Metrics, Placement
from agentic_rl.core.model import Stored
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.devices.selection import DEVICES
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.simulators import SimulatorError
from agentic_rl.embodied.spaces import Spaces
from agentic_rl.embodied.trainer import TrainerRank
from agentic_rl.embodied.transitions import Segment, Transitions
from agentic_rl.embodied.worker import Collected, Position, RolloutWorker, Weights
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.seeds import derive_seed

_WORKER = "simulator"


class SimulatorsFailedError(UserError):
    """Replacing a worker did not help. The trainer is well, so the last step is saved."""


class Worker:
    """What a failing worker was collecting is dropped, and asked for again with another seed."""

    spaces: Spaces

    def __init__(
        self,
        launch: Callable[[], Awaitable[Actor]],
        arguments: tuple[EmbodiedConfig, int, Device],
        restarts: Restarts,
    ) -> None:
        self._launch, self._arguments, self._restarts = launch, arguments, restarts
        self._turn = asyncio.Lock()  # so that calls keep their order across a replacement
        self._actor: Actor | None = None
        self.position: Position = []  # that the environments must be led back to first
        self.failures = 0

    async def start(self) -> Actor:
        actor = await self._launch()
        self.spaces = await actor.call(RolloutWorker.start, *self._arguments)
        self._actor = actor
        return actor

    async def call(self, method: Any, weights: Weights, seed: int, *args: Any) -> Collected:
        async with self._turn:
            while True:
                try:
                    actor = self._actor or await self.start()
                    await self._restore(actor)
                    return await actor.call(method, weights, seed, *args)
                except (ProcessDiedError, SimulatorError) as error:
                    self._give_up_actor(error)
                    seed = derive_seed(seed, "again")

    async def close(self) -> None:
        if self._actor:
            try:
                await self._actor.call(RolloutWorker.close)
            except (ProcessDiedError, SimulatorError) as error:
                logger.warning(f"a simulator failed as it was closed: {error}")

    async def _restore(self, actor: Actor) -> None:
        position, self.position = self.position, []
        if position and not await actor.call(RolloutWorker.restore, position):
            logger.warning(
                "the same seeds and actions did not lead the simulators back to their saved "
                "state, so new episodes begin, and the run will differ from one that never stopped"
            )

    def _give_up_actor(self, error: ProcessDiedError | SimulatorError) -> None:
        self._actor, self.failures = None, self.failures + 1
        cause = error.cause if isinstance(error, ProcessDiedError) else str(error)
        try:
            remedy = "replacing it, and dropping what it was collecting"
            self._restarts.allow(ProcessDiedError(_WORKER, cause), remedy, of=self)
        except UserError as refusal:
            raise SimulatorsFailedError(*refusal.args) from error


class Trainer(Algorithm[Any], Placement):
    """The ranks, in each of the parts that the loop gives them: method, model and placement."""

    weights: Weights  # the newest that were published

    def __init__(self, ranks: WorkerGroup) -> None:
        self._ranks, self._first, self._steps_done = ranks, ranks.actors[0], 0

    async def demonstrate(self, parts: list[Transitions]) -> None:
        await self._ranks.call(TrainerRank.demonstrate, self._shared(parts))

    async def learn(self, groups: list[Any], roles: Any) -> Learned:
        parts = [group.transitions for group in groups if isinstance(group, Segment)]
        self._steps_done += 1
        answers = await self._ranks.call(TrainerRank.learn, self._steps_done, self._shared(parts))
        return Learned(answers[0])

    async def accumulate(self, groups: dict[int, Any], roles: Any) -> None:
        raise AssertionError("an embodied step is never streamed")

    def state_dict(self) -> dict[str, Any]:
        return {"steps_done": self._steps_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps_done = state["steps_done"]

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        """A worker gets the weights with its next request, so it is never interrupted."""
        self.weights = await self._first.call(TrainerRank.weights, version)
        return {}

    def trainable(self) -> dict[str, Stored]:
        return {POLICY: self}

    async def save(self, folder: Path) -> None:
        await self._first.call(TrainerRank.save, folder)

    async def load(self, folder: Path) -> None:
        await self._ranks.call(TrainerRank.load, folder)

    async def export(self, folder: Path) -> None:
        await self._first.call(TrainerRank.export, folder)

    def _shared(self, parts: list[Transitions]) -> Any:
        return self._ranks.put(parts) if len(self._ranks.actors) > 1 else parts


@dataclass(frozen=True)
class Cluster:
    trainer: Trainer
    workers: list[Worker]

    @classmethod
    async def start(
        cls, config: EmbodiedConfig, device: Device, ranks: WorkerGroup, workers: list[Worker]
    ) -> "Cluster":
        await all_answers(worker.start() for worker in workers)
        if len({worker.spaces for worker in workers}) > 1:
            raise UserError(f"{config.env.name} has different spaces in different workers")
        await ranks.call(TrainerRank.start, config, workers[0].spaces, device)
        return cls(Trainer(ranks), workers)


def acting_device(config: EmbodiedConfig, device: Device) -> Device:
    """An MLP's answer would take longer to fetch from an accelerator than to compute."""
    return DEVICES["cpu"] if config.policy.kind == "mlp" and not config.policy.path else device


@asynccontextmanager
async def launch(
    config: EmbodiedConfig, layout: Layout, rendezvous: Rendezvous, restarts: Restarts
) -> AsyncIterator[Cluster]:
    resources = await ResourcePool.make(layout, {"run.dir": config.run.dir})
    watchdog = Watchdog(resources.holders, config.run.stall_timeout_s, restarts)
    devices, device = range(layout.devices), layout.device
    # They take turns at the cores, unless they overlap.
    overlaps = bool(config.cluster.max_staleness or config.env.realtime)
    seats = [number % layout.devices for number in range(config.env.workers)]

    def place(seat: int, *, trains: bool) -> ActorPlacement:
        busy = [*devices, *seats] if overlaps else devices if trains else seats
        found = resources.place([seat], busy, trains=trains)
        return replace(found, environment=found.environment | _for_rendering())

    async def launch_worker(number: int) -> Actor:
        places = {number: place(seats[number], trains=False)}
        [actor] = (await watchdog.launch(_WORKER, RolloutWorker, places)).actors
        await actor.call(RolloutWorker.join)
        return actor

    async with watchdog.watching():
        places = {rank: place(rank, trains=True) for rank in devices}
        ranks = await watchdog.launch(TRAINER, TrainerRank, places)
        arguments = [(config.policy, device, rank, len(devices), rendezvous) for rank in devices]
        workers = [
            Worker(partial(launch_worker, n), (config, n, acting_device(config, device)), restarts)
            for n in range(config.env.workers)
        ]
        # An actor takes calls in order, so the ranks have joined before they are started.
        _, cluster = await asyncio.gather(
            ranks.call_each(TrainerRank.join, arguments),
            Cluster.start(config, device, ranks, workers),
        )
        yield cluster
        await asyncio.gather(*(worker.close() for worker in workers))


def _for_rendering() -> dict[str, str]:
    """A joined Ray's processes do not inherit the command's variables."""
    return {name: os.environ[name] for name in ("MUJOCO_GL",) if name in os.environ}
