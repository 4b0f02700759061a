"""Assembling a run: the plan of its processes, and then the loop with all its parts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace

from agentic_rl.app.setup import (
    Setup,
    Stage,
    model_dtype,
    sampler_settings,
    service_key,
    trainer_settings,
)
from agentic_rl.cluster.launch import Cluster, ClusterPlan
from agentic_rl.cluster.ray_cluster import AgentCode, PrivateRay, RayCluster, SharedRay
from agentic_rl.cluster.rollout_worker import WorkerSettings
from agentic_rl.cluster.trainer import send_by_value
from agentic_rl.cluster.variables import sent_variables
from agentic_rl.config.schema import Config
from agentic_rl.core.loop import Progress
from agentic_rl.core.model import Roles
from agentic_rl.data.order import TaskOrder
from agentic_rl.gateway.online import OnlineService
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.evaluation import Evaluation, evaluation_requests
from agentic_rl.loop.feed import Feed, StagedFeed, TaskFeed
from agentic_rl.loop.feedback import FEEDBACK_FILE, FeedbackFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.replay import ReplayFeed, replay_files
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.staged import Staged
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.run_record import read_record
from agentic_rl.runtime.seeds import derive_seed

_SERVED_SAVE_EVERY = 100  # with no checkpoint, all feedback would have to be kept for a resume


def choose_ray(config: Config) -> RayCluster:
    """Returns the Ray to join, or one that is the run's own. It is not yet started."""
    cluster, agent_path = config.cluster, config.agent.path
    if cluster.address:
        code = AgentCode.of(agent_path)
        return SharedRay(cluster.address, cluster.device, code, config.run.dir, cluster.send_files)
    return PrivateRay(cluster.device, agent_path)


def cluster_plan(setup: Setup, agent_path: str) -> ClusterPlan:
    """Returns what each process is started with. `agent_path` is as the nodes see it."""
    config, model, layout = setup.config, setup.inputs.model, setup.layout
    is_plugin, keys = setup.inputs.agent_is_plugin, config.cluster
    return ClusterPlan(
        config=keys,
        run=config.run,
        layout=layout,
        model_folder=model.folder,
        trainer=trainer_settings(config, model, layout, setup.models),
        sampler=sampler_settings(config, model, layout.device, sleeps=layout.takes_turns),
        worker=WorkerSettings(
            config.agent.model_copy(update={"path": agent_path}),
            config.rollout,
            config.gateway,
            model.policy_settings,
            sent_variables(keys.send_variables) if keys.address else {},
        ),
        workers=0 if not config.agent.path else 1 if is_plugin else config.rollout.workers,
        whole_batches=is_plugin,
    )


@asynccontextmanager
async def build(
    setup: Setup, cluster: Cluster, progress: Progress, restarts: Restarts, stop: asyncio.Event
) -> AsyncIterator[Training[Roles]]:
    """Yields the training loop, on processes that are already running."""
    config, run, stage_schedule = setup.config, setup.config.run, setup.config.stage_schedule
    guards = Guards(config.guards, model_dtype(config, setup.layout.device), config.is_served)
    methods = [stage.new_method() for stage in setup.stages]
    for method in methods:
        method.check_gap = guards.check_before_update
        send_by_value(type(method))
        send_by_value(getattr(method.policy_objective, "function", None))
    held_out = evaluation_requests(setup.inputs.eval_tasks, config.rollout, run.seed)
    checkpoints = Checkpoints(run.dir, run.keep_checkpoints)
    schedule = StepSchedule(run.steps, run.eval_every, run.save_every, config.cluster.max_staleness)
    source: AbstractAsyncContextManager[Feed]
    if config.is_served:  # a rating may come any number of steps after its completion
        save_every = run.save_every or _SERVED_SAVE_EVERY
        schedule = replace(schedule, save_every=save_every, max_staleness=run.steps)
        source = _feedback_feed(setup, cluster, checkpoints)
    elif config.rollout.replay:
        policy, files = methods[0].chat_model, replay_files(config.rollout.replay)
        source = nullcontext(ReplayFeed(files, policy.codec.decode, policy.vocabulary_size))
    else:
        feeds = [_task_feed(n, setup.stages[n], own, cluster) for n, own in enumerate(methods)]
        source = nullcontext(StagedFeed(feeds, stage_schedule) if stage_schedule else feeds[0])
    async with source as feed:
        yield Training(
            schedule=schedule,
            feed=feed,
            algorithm=Staged(methods, stage_schedule) if stage_schedule else methods[0],
            roles=cluster.roles,
            placement=cluster.placement,
            evaluation=Evaluation(held_out, cluster.rollouts) if held_out else None,
            guards=guards,
            measure=step_metrics,
            records=Records(run.dir),
            checkpoints=checkpoints,
            progress=progress,
            restarts=restarts,
            stop=stop,
            meters=cluster.meters,
        )


def _task_feed(number: int, stage: Stage, method: GradientMethod, cluster: Cluster) -> Feed:
    config = stage.config
    # Two stages on the same data would otherwise meet the same tasks.
    seed = derive_seed(config.run.seed, "stage", number) if number else config.run.seed
    appended = read_record(config.run.dir).appended.get(number, [])
    tasks = TaskOrder(stage.tasks, seed if config.data.shuffle else None, appended)
    rollouts = method.given_episodes() if config.is_given else cluster.rollouts
    return TaskFeed(tasks, rollouts, method, config.rollout, seed, config.algorithm.max_draws)


@asynccontextmanager
async def _feedback_feed(setup: Setup, cluster: Cluster, saved: Checkpoints) -> AsyncIterator[Feed]:
    config, keys = setup.config, setup.config.serve
    file = config.run.dir / FEEDBACK_FILE
    feed = FeedbackFeed(file, keys.records_per_step, keys.max_waiting, saved)
    policy, sampling = setup.inputs.model.policy(cluster.placement), config.rollout.sampling
    service = OnlineService(policy, sampling, config.gateway, feed, service_key(config))
    async with service.listening(keys.host, keys.port) as port:
        print(f"Serving at http://{keys.host}:{port}/v1", flush=True)
        yield feed
