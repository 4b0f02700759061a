"""Starting a run's actors, all at once."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.placement import Colocated
from agentic_rl.cluster.rollouts import RolloutActor, RolloutPool, WorkerSettings
from agentic_rl.cluster.sampler import RemoteSampler, SamplerActor
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.core.model import Roles
from agentic_rl.core.placement import Placement
from agentic_rl.core.rollout import Rollouts
from agentic_rl.samplers.embedded.settings import EmbeddedSettings
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings

# Ray's default of 1,000 calls at once would queue `sleep` behind a large batch of samples.
_MAX_CALLS = 100_000


@dataclass(frozen=True)
class ClusterPlan:
    model_folder: Path
    compute: ComputeSettings
    adam: AdamSettings
    with_reference: bool
    sampler: EmbeddedSettings
    worker: WorkerSettings
    workers: int
    whole_batches: bool


@dataclass(frozen=True)
class Cluster:
    roles: Roles
    rollouts: Rollouts
    placement: Placement


async def launch(plan: ClusterPlan) -> Cluster:
    folder, device = plan.model_folder, plan.compute.device
    trainer = Actor.launch("trainer", TrainerActor, device)
    sampler = Actor.launch("sampler", SamplerActor, device, max_concurrency=_MAX_CALLS)
    workers = [
        Actor.launch("rollout worker", RolloutActor, None, max_concurrency=_MAX_CALLS)
        for _ in range(plan.workers)
    ]
    await asyncio.gather(
        trainer.call("start", folder, plan.compute, plan.adam, plan.with_reference),
        sampler.call("start", folder, plan.sampler),
        *(worker.call("start", folder, RemoteSampler(sampler), plan.worker) for worker in workers),
    )
    reference = RemoteModel(trainer, "reference") if plan.with_reference else None
    return Cluster(
        Roles(RemoteModel(trainer, "policy"), reference),
        RolloutPool(workers, plan.worker.timeout_s, whole_batches=plan.whole_batches),
        Colocated(trainer, sampler),
    )
