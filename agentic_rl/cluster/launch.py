"""Starting a run's actors."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.cluster.actor import Actor, Team
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.nodes import Booking
from agentic_rl.cluster.placement import Colocated, Disaggregated
from agentic_rl.cluster.probes import require_sound_sleep
from agentic_rl.cluster.rollouts import RolloutActor, RolloutPool, WorkerSettings
from agentic_rl.cluster.sampler import Router, SamplerActor
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor, TrainerSettings
from agentic_rl.cluster.weight_sync import WeightSync
from agentic_rl.core.model import Roles
from agentic_rl.core.placement import Placement
from agentic_rl.core.rollout import Rollouts
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.samplers.settings import SamplerSettings, VllmSettings
from agentic_rl.weights.transports import Broadcast, SharedMemory, Transport

# Ray's default of 1,000 calls at once would queue `sleep` behind a large batch of samples.
_MAX_CALLS = 100_000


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


@dataclass(frozen=True)
class Cluster:
    roles: Roles
    rollouts: Rollouts
    placement: Placement
    samplers: Router


@asynccontextmanager
async def launch(plan: ClusterPlan, rendezvous: Rendezvous) -> AsyncIterator[Cluster]:
    shared = {"model.path": plan.model_folder, "run.dir": plan.run_dir}
    booking = await Booking.make(plan.layout, shared)
    trainer, samplers = _trainer(booking), _samplers(booking)
    workers = _workers(booking, plan.workers)
    await asyncio.gather(
        _start_models(plan, trainer, samplers, rendezvous),
        workers.call("start", plan.model_folder, Router(samplers), plan.worker),
    )
    yield Cluster(
        _roles(trainer, plan.trainer),
        RolloutPool(workers.actors, plan.worker.timeout_s, whole_batches=plan.whole_batches),
        await _placement(plan, trainer, samplers, rendezvous),
        Router(samplers),
    )
    await samplers.call("use", "close")


def _trainer(booking: Booking) -> Team:
    layout = booking.layout
    ranks = range(layout.trainer.ranks)
    seats = (booking.seat([rank], busy=range(layout.devices), trains=True) for rank in ranks)
    return Team([Actor.launch("trainer", TrainerActor, seat) for seat in seats])


def _samplers(booking: Booking) -> Team:
    layout = booking.layout
    busy = range(layout.devices) if layout.disaggregated else layout.sampler_devices
    seats = (booking.seat(layout.replica_devices(r), busy) for r in range(layout.replicas))
    return Team(
        [Actor.launch("sampler", SamplerActor, s, max_concurrency=_MAX_CALLS) for s in seats]
    )


def _workers(booking: Booking, count: int) -> Team:
    seats = map(booking.worker_seat, range(count))
    name = "rollout worker"
    return Team([Actor.launch(name, RolloutActor, s, max_concurrency=_MAX_CALLS) for s in seats])


async def _start_models(
    plan: ClusterPlan, trainer: Team, samplers: Team, rendezvous: Rendezvous
) -> None:
    folder, layout = plan.model_folder, plan.layout
    ranks = [(folder, plan.trainer, rank, rendezvous) for rank in range(layout.trainer.ranks)]
    trainer_starting = asyncio.create_task(trainer.call_each("start", ranks))
    # vLLM sizes its cache by the memory that it finds free, so it must start last.
    if not layout.disaggregated and (layout.device.is_accelerator or plan.trainer.offload):
        await trainer_starting
        await trainer.call("offload", "everything")
    await asyncio.gather(trainer_starting, samplers.call("start", folder, plan.sampler))


async def _placement(
    plan: ClusterPlan, trainer: Team, samplers: Team, rendezvous: Rendezvous
) -> Placement:
    sync = WeightSync(trainer, samplers, _transport(plan, rendezvous), plan.bucket_bytes)
    await sync.connect()
    if plan.layout.disaggregated:
        return Disaggregated(trainer, samplers, sync, plan.sampler.context_tokens)
    placement = Colocated(trainer, samplers, sync)
    if isinstance(plan.sampler, VllmSettings) and plan.sampler.sleeps_deeper_than_trusted:
        await require_sound_sleep(placement, Router(samplers), plan.sampler.context_tokens)
    return placement


def _transport(plan: ClusterPlan, rendezvous: Rendezvous) -> Transport:
    device, receivers = plan.layout.device, len(plan.layout.sampler_devices)
    if plan.layout.disaggregated:
        return Broadcast(device, receivers, rendezvous)
    return SharedMemory(device, receivers, plan.sync_via_host)


def _roles(trainer: Team, settings: TrainerSettings) -> Roles:
    return Roles(
        policy=RemoteModel(trainer, "policy"),
        reference=RemoteModel(trainer, "reference") if settings.with_reference else None,
        critic=RemoteModel(trainer, "critic") if settings.with_critic else None,
    )
