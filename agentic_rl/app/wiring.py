"""From a config's keys to the objects of a run."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from agentic_rl.algorithms.losses import CustomObjective
from agentic_rl.app.feeds import open_feed
from agentic_rl.app.inputs import Inputs
from agentic_rl.app.samplers import sampler_settings
from agentic_rl.app.settings import (
    evaluation_settings,
    gateway_settings,
    policy_settings,
    runner_settings,
    trainer_settings,
)
from agentic_rl.app.stages import Stage
from agentic_rl.cluster.launch import Cluster, ClusterPlan
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.ray_cluster import AgentCode, PrivateRay, RayCluster, SharedRay
from agentic_rl.cluster.rollout_worker import WorkerSettings
from agentic_rl.cluster.trainer import send_by_value
from agentic_rl.cluster.variables import sent_variables
from agentic_rl.config.schema import Config
from agentic_rl.core.loop import Progress
from agentic_rl.core.model import Roles
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.evaluation import Evaluation, evaluation_requests
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.staged import Staged
from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import can_branch
from agentic_rl.runtime.restarts import Restarts

_SERVED_SAVE_EVERY = 100  # with no checkpoint, all feedback would have to be kept for a resume


@dataclass(frozen=True)
class Oversight:
    progress: Progress
    restarts: Restarts
    stop: asyncio.Event


def ray_cluster(config: Config) -> RayCluster:
    cluster, agent_path = config.cluster, config.agent.path
    if cluster.address:
        code = AgentCode.of(agent_path)
        return SharedRay(cluster.address, cluster.device, code, config.run.dir, cluster.send_files)
    return PrivateRay(cluster.device, agent_path)


def cluster_plan(
    config: Config, inputs: Inputs, layout: Layout, agent_path: str, teachers: dict[str, Path]
) -> ClusterPlan:
    trainer = trainer_settings(config, layout)
    compute = replace(trainer.compute, template=inputs.model.template)
    if config.rollout.backend == "embedded" and not can_branch(read_config(inputs.model.folder)):
        compute = replace(compute, names_as_in_memory=True)
    trainer = replace(trainer, compute=compute, teachers=teachers)
    return ClusterPlan(
        layout=layout,
        model_folder=inputs.model.folder,
        run_dir=config.run.dir,
        trainer=trainer,
        sampler=sampler_settings(
            config,
            layout,
            trainer.compute.dtype,
            inputs.model.context_tokens,
            inputs.model.template,
        ),
        worker=_worker(config, inputs, agent_path),
        workers=_worker_count(config, inputs),
        whole_batches=inputs.agent_is_plugin,
        bucket_bytes=int(config.cluster.sync_bucket_mib * 2**20),
        sync_via_host=config.cluster.sync_via_host,
        traced_step=config.run.profile_step,
        stall_timeout_s=config.run.stall_timeout_s,
    )


@asynccontextmanager
async def training(
    config: Config,
    inputs: Inputs,
    stages: list[Stage],
    layout: Layout,
    cluster: Cluster,
    oversight: Oversight,
) -> AsyncIterator[Training[Roles]]:
    run, methods, stage_schedule = (
        config.run,
        [stage.new_method() for stage in stages],
        config.stage_schedule,
    )
    guards = _guards(config, layout)
    for method in methods:
        method.updates = replace(method.updates, check_gap=guards.check_before_update)
        send_by_value(type(method))
        if isinstance(objective := method.updates.loss.objective, CustomObjective):
            send_by_value(objective.function)
    save_every = run.save_every or (_SERVED_SAVE_EVERY if config.is_served else 0)
    lag = run.steps if config.is_served else config.cluster.max_staleness
    async with open_feed(config, inputs, cluster, stages, methods) as feed:
        yield Training(
            schedule=StepSchedule(run.steps, run.eval_every, save_every, lag),
            feed=feed,
            algorithm=Staged(methods, stage_schedule) if stage_schedule else methods[0],
            roles=cluster.roles,
            placement=cluster.placement,
            evaluation=_evaluation(config, inputs, cluster) if inputs.eval_tasks else None,
            guards=guards,
            records=Records(run.dir),
            checkpoints=Checkpoints(run.dir, run.keep_checkpoints),
            progress=oversight.progress,
            restarts=oversight.restarts,
            stop=oversight.stop,
            meters=cluster.meters,
        )


def _guards(config: Config, layout: Layout) -> Guards:
    gap = config.guards.max_mean_logprob_gap
    if gap == "auto":
        gap = 1e-3 if trainer_settings(config, layout).compute.dtype == torch.float32 else 0.1
    keys = config.guards
    return Guards(keys.max_failure_rate, gap, keys.max_skipped_steps, config.is_served)


def _worker(config: Config, inputs: Inputs, agent_path: str) -> WorkerSettings:
    return WorkerSettings(
        agent_path,
        policy_settings(config, inputs.model),
        gateway_settings(config),
        runner_settings(config),
        sent_variables(config.cluster.send_variables) if config.cluster.address else {},
    )


def _worker_count(config: Config, inputs: Inputs) -> int:
    if not config.agent.path:
        return 0
    return 1 if inputs.agent_is_plugin else config.rollout.workers


def _evaluation(config: Config, inputs: Inputs, cluster: Cluster) -> Evaluation:
    samples, settings = config.rollout.eval_samples, evaluation_settings(config)
    requests = evaluation_requests(inputs.eval_tasks, samples, settings, config.run.seed)
    return Evaluation(requests, cluster.rollouts)
