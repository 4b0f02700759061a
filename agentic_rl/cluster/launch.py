"""Starting a run's actors."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.cluster.actor import MAX_CALLS, WorkerGroup
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.meters import ClusterMeters
from agentic_rl.cluster.nodes import ResourcePool
from agentic_rl.cluster.placement import Colocated, Disaggregated, require_sound_sleep
from agentic_rl.cluster.rollout_worker import WorkerSettings
from agentic_rl.cluster.rollouts import RolloutPool, Worker
from agentic_rl.cluster.sampler import ROLE, Router, SamplerActor
from agentic_rl.cluster.sampler_supervisor import SamplerSupervisor, Started
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.cluster.watchdog import TRAINER, Watchdog
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.loop import Meters, Placement
from agentic_rl.core.model import Roles
from agentic_rl.core.rollout import Rollouts
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.samplers.settings import SamplerSettings, VllmSettings
from agentic_rl.trainers.roles import teacher_role
from agentic_rl.trainers.settings import TrainerSettings
from agentic_rl.weights.transports import Broadcast, SharedMemory, Transport


@dataclass(frozen=True)
class ClusterPlan:
    layout: Layout
    model_folder: Path
    run_dir: Path
    trainer: TrainerSettings
    sampler: SamplerSettings
    worker: WorkerSettings
    workers: int
    whole_batches: bool
    bucket_bytes: int
    sync_via_host: bool
    traced_step: int | None
    stall_timeout_s: float


@dataclass(frozen=True)
class Cluster:
    roles: Roles
    rollouts: Rollouts
    placement: SamplerSupervisor
    meters: Meters


@asynccontextmanager
async def launch(
    plan: ClusterPlan, rendezvous: Rendezvous, restarts: Restarts
) -> AsyncIterator[Cluster]:
    shared = {"model.path": plan.model_folder, "run.dir": plan.run_dir}
    resources = await ResourcePool.make(plan.layout, shared)
    watchdog = Watchdog(resources.holders, plan.stall_timeout_s, restarts)
    async with watchdog.watching():
        ranks, busy = range(plan.layout.trainer.ranks), range(plan.layout.devices)
        places = {rank: resources.place([rank], busy, trains=True) for rank in ranks}
        trainer = await watchdog.launch(TRAINER, TrainerActor, places)
        models = _Models(plan, trainer, resources, watchdog, rendezvous)
        workers = [
            Worker(n, resources.worker_place(n), watchdog, plan.model_folder, plan.worker, restarts)
            for n in range(plan.workers)
        ]
        workers_started = asyncio.gather(*(worker.actor for worker in workers))
        first, _ = await asyncio.gather(models.start_samplers(), workers_started)
        supervisor = SamplerSupervisor(first, models.start_samplers, restarts)
        pool = RolloutPool(workers, supervisor, whole_batches=plan.whole_batches)
        traces = plan.run_dir / "traces"
        meters = ClusterMeters(trainer, supervisor, plan.layout.devices, traces, plan.traced_step)
        yield Cluster(remote_roles(trainer, plan.trainer), pool, supervisor, meters)
        with suppress(ProcessDiedError):  # the work is done, and a dead sampler needs no closing
            await supervisor.samplers.replicas.call("use", "close")


def remote_roles(ranks: WorkerGroup, settings: TrainerSettings) -> Roles:
    return Roles(
        policy=RemoteModel(ranks, "policy"),
        reference=RemoteModel(ranks, "reference") if settings.with_reference else None,
        critic=RemoteModel(ranks, "critic") if settings.with_critic else None,
        teachers={name: RemoteModel(ranks, teacher_role(name)) for name in settings.teachers},
    )


class _Models:
    """The trainer, which starts at once, and any number of sets of samplers for it."""

    def __init__(
        self,
        plan: ClusterPlan,
        trainer: WorkerGroup,
        resources: ResourcePool,
        watchdog: Watchdog,
        rendezvous: Rendezvous,
    ) -> None:
        self._plan, self._resources, self._rendezvous = plan, resources, rendezvous
        self._generations = itertools.count()
        self.trainer, self._watchdog, ranks = trainer, watchdog, range(len(trainer.actors))
        arguments = [(plan.model_folder, plan.trainer, rank, rendezvous) for rank in ranks]
        self._trainer_started = asyncio.create_task(self.trainer.call_each("start", arguments))

    async def start_samplers(self) -> Started:
        samplers = Router(await self._launch_samplers(), next(self._generations))
        try:
            await self._load_models(samplers)
            return samplers, await self._placement(samplers)
        except ProcessDiedError:
            self.trainer.kill()  # it may be waiting for the dead, and so would any call to it
            raise

    async def _load_models(self, samplers: Router) -> None:
        plan, layout = self._plan, self._plan.layout
        # vLLM sizes its cache by the memory that it finds free, so it must start last.
        if not layout.disaggregated and (layout.device.is_accelerator or plan.trainer.offload):
            await self._trainer_started
            await self.trainer.call("offload", "everything")
        starting = samplers.replicas.call("start", plan.model_folder, plan.sampler)
        await asyncio.gather(self._trainer_started, starting)

    async def _launch_samplers(self) -> WorkerGroup:
        layout = self._plan.layout
        busy = range(layout.devices) if layout.disaggregated else layout.sampler_devices
        places = {
            r: self._resources.place(layout.replica_devices(r), busy)
            for r in range(layout.replicas)
        }
        return await self._watchdog.launch(ROLE, SamplerActor, places, max_concurrency=MAX_CALLS)

    async def _placement(self, samplers: Router) -> Placement:
        settings, replicas = self._plan.sampler, samplers.replicas
        transport = self._transport(samplers.generation)
        sync = WeightSync(self.trainer, replicas, transport, self._plan.bucket_bytes)
        await sync.connect()
        if self._plan.layout.disaggregated:
            return Disaggregated(self.trainer, replicas, sync, settings.context_tokens)
        placement = Colocated(self.trainer, replicas, sync)
        is_in_doubt = isinstance(settings, VllmSettings) and settings.sleeps_deeper_than_trusted
        if is_in_doubt and not samplers.generation:  # later, the trainer has other weights
            await require_sound_sleep(placement, samplers, settings.context_tokens)
        return placement

    def _transport(self, generation: int) -> Transport:
        layout = self._plan.layout
        device, receivers = layout.device, len(layout.sampler_devices)
        if layout.disaggregated:
            return Broadcast(device, receivers, self._rendezvous, f"weights-{generation}")
        return SharedMemory(device, receivers, self._plan.sync_via_host)
