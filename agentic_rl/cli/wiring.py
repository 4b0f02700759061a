"""From a config's keys to the objects of a run."""

import asyncio
from dataclasses import dataclass, replace

import torch

from agentic_rl.agents.plugin.runner import PluginSettings
from agentic_rl.batching.forest import MIN_SHARED_TOKENS
from agentic_rl.cli.algorithms import build_algorithm
from agentic_rl.cli.inputs import Inputs
from agentic_rl.cli.samplers import sampler_settings
from agentic_rl.cluster.launch import Cluster, ClusterPlan
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.private_ray import PrivateRay
from agentic_rl.cluster.shared_ray import AgentCode, SharedRay
from agentic_rl.cluster.site import Site
from agentic_rl.cluster.trainer import TrainerSettings
from agentic_rl.cluster.worker import WorkerSettings
from agentic_rl.config.schema import Config
from agentic_rl.core.progress import Progress
from agentic_rl.core.restarts import Restarts
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.evaluation import Evaluation
from agentic_rl.loop.feed import Feed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import Cadence, Training
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings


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
    trainer = _trainer(config, layout)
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
            _sampling(config),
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


def _trainer(config: Config, layout: Layout) -> TrainerSettings:
    keys = config.trainer
    return TrainerSettings(
        _compute(config, layout),
        AdamSettings(keys.adam_betas, keys.adam_eps, keys.weight_decay, keys.max_grad_norm),
        with_reference=config.algorithm.kl_coef > 0,
        with_critic=config.algorithm.name == "ppo",
        offload=layout.device.is_accelerator if keys.offload == "auto" else keys.offload,
    )


def _compute(config: Config, layout: Layout) -> ComputeSettings:
    dtype, budget = config.model.dtype, config.trainer.micro_batch_tokens
    return ComputeSettings(
        device=layout.device,
        dtype=layout.device.default_dtype if dtype == "auto" else getattr(torch, dtype),
        micro_batch_tokens=None if budget == "auto" else budget,
        min_shared_tokens=MIN_SHARED_TOKENS if config.trainer.share_prefixes else None,
        parallelism=layout.trainer,
        recompute=config.trainer.recompute,
    )


def _guards(config: Config, layout: Layout, progress: Progress) -> Guards:
    gap = config.guards.max_mean_logprob_gap
    if gap == "auto":
        gap = 1e-3 if _compute(config, layout).dtype == torch.float32 else 0.1
    return Guards(config.guards.max_failure_rate, gap, progress.warn)


def _worker(config: Config, inputs: Inputs, agent_path: str) -> WorkerSettings:
    agent, rollout = config.agent, config.rollout
    return WorkerSettings(
        agent_path=agent_path,
        timeout_s=agent.timeout_s,
        max_episodes=rollout.max_episodes_per_worker,
        context_tokens=inputs.context_tokens,
        vocabulary_size=inputs.architecture.vocab_size,
        template_kwargs=config.model.chat_template_kwargs,
        plugin=PluginSettings(
            agent.name,
            agent.max_steps,
            rollout.group_size,
            _sampling(config),
            rollout.max_prompt_tokens,
            agent.stepwise,
        ),
    )


def _sampling(config: Config) -> SamplingSettings:
    rollout = config.rollout
    return SamplingSettings(
        max_new_tokens=rollout.max_new_tokens,
        min_new_tokens=rollout.min_new_tokens,
        temperature=rollout.temperature,
        top_k=rollout.top_k,
        top_p=rollout.top_p,
        min_p=rollout.min_p,
    )


def _evaluation(config: Config, inputs: Inputs, cluster: Cluster) -> Evaluation:
    settings = replace(_sampling(config), temperature=config.rollout.eval_temperature)
    samples = config.rollout.eval_samples
    return Evaluation(inputs.eval_tasks, cluster.rollouts, samples, settings, config.run.seed)
