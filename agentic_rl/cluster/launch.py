"""Starting a run's actors, all at once."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.cluster.actor import Actor, Seat
from agentic_rl.cluster.placement import Colocated, Disaggregated
from agentic_rl.cluster.rollouts import RolloutActor, RolloutPool, WorkerSettings
from agentic_rl.cluster.sampler import RemoteSampler, SamplerActor
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor, TrainerRanks, TrainerSettings
from agentic_rl.core.model import Roles
from agentic_rl.core.placement import Placement
from agentic_rl.core.rollout import Rollouts
from agentic_rl.devices.device import usable_cores
from agentic_rl.samplers.embedded.settings import EmbeddedSettings

# Ray's default of 1,000 calls at once would queue `sleep` behind a large batch of samples.
_MAX_CALLS = 100_000
# Only bookings, which limit no memory: a sampler fits beside a rank, and a second rank does not.
_COLOCATED_SHARES = (0.75, 0.25)


@dataclass(frozen=True)
class ClusterPlan:
    model_folder: Path
    trainer: TrainerSettings
    sampler: EmbeddedSettings
    worker: WorkerSettings
    workers: int
    whole_batches: bool
    disaggregated: bool


@dataclass(frozen=True)
class Cluster:
    roles: Roles
    rollouts: Rollouts
    placement: Placement


async def launch(plan: ClusterPlan, scratch: Path) -> Cluster:
    rank_seat, sampler_seat = _seats(plan)
    ranks = [
        Actor.launch("trainer", TrainerActor, rank_seat)
        for _ in range(plan.trainer.compute.parallelism.ranks)
    ]
    sampler = Actor.launch("sampler", SamplerActor, sampler_seat, max_concurrency=_MAX_CALLS)
    workers = [
        Actor.launch("rollout worker", RolloutActor, None, max_concurrency=_MAX_CALLS)
        for _ in range(plan.workers)
    ]
    folder, rendezvous = plan.model_folder, scratch / "rendezvous"
    await asyncio.gather(
        *(rank.call("start", folder, plan.trainer, i, rendezvous) for i, rank in enumerate(ranks)),
        sampler.call("start", folder, plan.sampler),
        *(worker.call("start", folder, RemoteSampler(sampler), plan.worker) for worker in workers),
    )
    trainer = TrainerRanks(ranks)
    return Cluster(
        _roles(trainer, plan.trainer),
        RolloutPool(workers, plan.worker.timeout_s, whole_batches=plan.whole_batches),
        (Disaggregated if plan.disaggregated else Colocated)(trainer, sampler),
    )


def _seats(plan: ClusterPlan) -> tuple[Seat, Seat]:
    """A trainer rank's and the sampler's. Sides that take turns can each have all the cores."""
    compute = plan.trainer.compute
    cores = max(1, usable_cores() // 2) if plan.disaggregated else usable_cores()
    rank_share, sampler_share = (1.0, 1.0) if plan.disaggregated else _COLOCATED_SHARES
    rank = Seat(compute.device, rank_share, max(1, cores // compute.parallelism.ranks))
    return rank, Seat(compute.device, sampler_share, cores)


def _roles(trainer: TrainerRanks, settings: TrainerSettings) -> Roles:
    return Roles(
        policy=RemoteModel(trainer, "policy"),
        reference=RemoteModel(trainer, "reference") if settings.with_reference else None,
        critic=RemoteModel(trainer, "critic") if settings.with_critic else None,
    )
