"""From a config's keys to the objects of a run."""

import asyncio
from dataclasses import dataclass, replace

import torch

from agentic_rl.cli.algorithms import build_algorithm
from agentic_rl.cli.inputs import Inputs
from agentic_rl.cli.samplers import sampler_settings
from agentic_rl.cli.settings import runner_settings, sampling_settings, trainer_settings
from agentic_rl.cluster.launch import Cluster, ClusterPlan
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.private_ray import PrivateRay
from agentic_rl.cluster.shared_ray import AgentCode, SharedRay
from agentic_rl.cluster.site import Site
from agentic_rl.cluster.worker import WorkerSettings
from agentic_rl.config.schema import Config
from agentic_rl.core.progress import Progress
from agentic_rl.core.restarts import Restarts
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.evaluation import Evaluation
from agentic_rl.loop.feed import Feed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import Cadence, Training


@dataclass(frozen=True)
class Oversight:
    progress: Progress
    restarts: Restarts
    stop: asyncio.Event


def site(config: Config) -> Site:
    cluster, agent_path = config.cluster, config.agent.path
    if cluster.address:
        return SharedRay(cluster.address, cluster.device, AgentCode.of(agent_path), config.run.dir)
    return PrivateRay(cluster.device, agent_path)


def cluster_plan(config: Config, inputs: Inputs, layout: Layout, agent_path: str) -> ClusterPlan:
    trainer = trainer_settings(config, layout)
    return ClusterPlan(
        layout=layout,
        model_folder=inputs.model_folder,
        run_dir=config.run.dir,
        trainer=trainer,
        sampler=sampler_settings(config, layout, trainer.compute.dtype, inputs.context_tokens),
        worker=_worker(config, inputs, agent_path),
        workers=1 if inputs.agent_is_plugin else config.rollout.workers,
        whole_batches=inputs.agent_is_plugin,
        bucket_bytes=int(config.cluster.sync_bucket_mib * 2**20),
        sync_via_host=config.cluster.sync_via_host,
    )


def training(
    config: Config, inputs: Inputs, layout: Layout, cluster: Cluster, oversight: Oversight
) -> Training:
    run, rollout = config.run, config.rollout
    algorithm = build_algorithm(config)
    tasks = TaskOrder(inputs.train_tasks, run.seed if config.data.shuffle else None)
    return Training(
        cadence=Cadence(run.steps, run.eval_every, run.save_every, config.cluster.max_staleness),
        feed=Feed(
            tasks,
            cluster.rollouts,
            algorithm,
            rollout.tasks_per_step,
            rollout.group_size,
            sampling_settings(config),
            run.seed,
        ),
        algorithm=algorithm,
        roles=cluster.roles,
        placement=cluster.placement,
        evaluation=_evaluation(config, inputs, cluster) if inputs.eval_tasks else None,
        guards=_guards(config, layout, oversight.progress),
        records=Records(run.dir),
        checkpoints=Checkpoints(run.dir, run.keep_checkpoints),
        progress=oversight.progress,
        restarts=oversight.restarts,
        stop=oversight.stop,
    )


def _guards(config: Config, layout: Layout, progress: Progress) -> Guards:
    gap = config.guards.max_mean_logprob_gap
    if gap == "auto":
        gap = 1e-3 if trainer_settings(config, layout).compute.dtype == torch.float32 else 0.1
    return Guards(config.guards.max_failure_rate, gap, progress.warn)


def _worker(config: Config, inputs: Inputs, agent_path: str) -> WorkerSettings:
    return WorkerSettings(
        agent_path=agent_path,
        context_tokens=inputs.context_tokens,
        vocabulary_size=inputs.architecture.vocab_size,
        template_kwargs=config.model.chat_template_kwargs,
        runner=runner_settings(config),
    )


def _evaluation(config: Config, inputs: Inputs, cluster: Cluster) -> Evaluation:
    settings = replace(sampling_settings(config), temperature=config.rollout.eval_temperature)
    samples = config.rollout.eval_samples
    return Evaluation(inputs.eval_tasks, cluster.rollouts, samples, settings, config.run.seed)
