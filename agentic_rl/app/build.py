"""Assembling a run: the plan of its processes, and then the loop with all its parts."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from agentic_rl.agents.config import AgentConfig
from agentic_rl.app.auto_placement import PlacementChooser, timed_steps
from agentic_rl.app.inputs import agent_settings, held_out_evaluation
from agentic_rl.app.model_inputs import ModelInputs, model_dtype
from agentic_rl.app.placements import streaming_of
from agentic_rl.app.run_dir import open_best
from agentic_rl.app.setup import Setup, Stage, sampler_settings, service_key, trainer_settings
from agentic_rl.chat_models import (
    LocalModelSettings,
    OtherModelSettings,
    RemoteModelSettings,
    api_settings,
)
from agentic_rl.cluster.launch import Cluster, ClusterPlan, SampledModel
from agentic_rl.cluster.ray_cluster import AgentCode, PrivateRay, RayCluster, SharedRay
from agentic_rl.cluster.rollout_worker import WorkerSettings
from agentic_rl.cluster.step_timer import StepTimer
from agentic_rl.cluster.trainer import send_by_value
from agentic_rl.cluster.variables import sent_variables
from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import POLICY
from agentic_rl.core.loop import Algorithm, Progress, Rollouts
from agentic_rl.core.model import Roles
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.gateway.online import OnlineService
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feed import Feed, StagedFeed, TaskFeed
from agentic_rl.loop.feedback import FEEDBACK_FILE, FeedbackFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.replay import ReplayFeed, replay_files
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.multi_model import MultiModel
from agentic_rl.methods.staged import Staged
from agentic_rl.models.architecture import expert_count
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.run_record import read_record
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.trainers.config import TRAINERS

_SERVED_SAVE_EVERY = 100  # with no checkpoint, all feedback would have to be kept for a resume


def choose_ray(config: Config) -> RayCluster:
    """Returns the Ray to join, or one that is the run's own. It is not yet started."""
    cluster, agent_path = config.cluster, config.agent.path
    if cluster.address:
        code = AgentCode.of(agent_path)
        return SharedRay(cluster.address, cluster.device, code, config.run.dir, cluster.send_files)
    return PrivateRay(cluster.device)


def cluster_plan(setup: Setup, sent_folder: Path | None = None) -> ClusterPlan:
    """Returns what each process is started with. The workers work in a copy of `sent_folder`."""
    config, model, layout = setup.config, setup.inputs.model, setup.layout
    is_plugin, keys = setup.inputs.agent_is_plugin, config.cluster
    sampler = sampler_settings(config, model, layout.device, sleeps=layout.takes_turns)
    agent = agent_settings(config)
    others = setup.inputs.others
    trained = {
        name: trainer_settings(config.of_model(name), others[name], layout, setup.models)
        for name in config.roles.trained
    }
    chat_models = {name: _chat_model(setup, name) for name in config.roles.models}
    remote = (own for own in chat_models.values() if isinstance(own, RemoteModelSettings))
    variables = [*keys.send_variables, *filter(None, (own.config.api_key_env for own in remote))]
    return ClusterPlan(
        config=keys,
        run=config.run,
        layout=layout,
        model_folder=model.folder,
        trainer=replace(trainer_settings(config, model, layout, setup.models), others=trained),
        sampler=replace(sampler, gives_routes=_replays_routes(setup, model)),
        worker=WorkerSettings(
            replace(agent, config=_as_sent(agent.config, sent_folder)),
            config.rollout,
            model.policy_settings,
            sent_variables(variables) if keys.address else {},
            chat_models,
        ),
        workers=_worker_plan(setup),
        whole_batches=is_plugin,
        reward_model=setup.reward_model,
        episodes_per_step=config.episodes_per_step,
        others={name: _sampled(setup, name) for name in others},
    )


def _chat_model(setup: Setup, name: str) -> OtherModelSettings:
    if local := setup.inputs.others.get(name):
        return LocalModelSettings(local.folder, local.policy_settings)
    model, limits = setup.config.of_model(name).model, setup.config.api
    variable = api_settings(model, limits).endpoint.key_variable  # a known provider's is implied
    return RemoteModelSettings(model.model_copy(update={"api_key_env": variable}), limits)


def _sampled(setup: Setup, name: str) -> SampledModel:
    model, layout = setup.inputs.others[name], setup.layout.of_model(name)
    settings = sampler_settings(setup.config.of_model(name), model, layout.device, sleeps=False)
    trains = setup.config.roles.trains(name)
    settings = replace(settings, gives_routes=trains and _replays_routes(setup, model))
    return SampledModel(model.folder, settings, layout, trains)


def _replays_routes(setup: Setup, model: ModelInputs) -> bool:
    """Episodes that come from files or from the data have no routes."""
    keys = setup.config.trainer
    can_replay = TRAINERS[keys.backend].has_own_layers and expert_count(model.architecture)
    samples = any(stage.config.samples_episodes for stage in setup.stages)
    return bool(keys.replay_routes and can_replay and samples)


def _worker_plan(setup: Setup) -> WorkerPlan:
    config = setup.config
    if not config.agent.path:
        return WorkerPlan(0)
    step = config.episodes_per_step if config.samples_episodes else 0
    # On a CPU the model sets an evaluation's pace, and more processes would only take memory.
    tasks = len(setup.inputs.eval_tasks) if setup.layout.device.is_accelerator else 0
    evaluation = tasks * config.rollout.eval_samples
    return WorkerPlan.of(config.rollout, step, evaluation, config.cluster.max_staleness)


def _as_sent(agent: AgentConfig, folder: Path | None) -> AgentConfig:
    paths = agent.model_dump(include={"path", "setup", "group_reward"}, exclude_none=True)
    relative = {key: path.removeprefix(f"{folder}/") for key, path in paths.items()}
    return agent.model_copy(update=relative) if folder else agent


@asynccontextmanager
async def build(
    setup: Setup,
    cluster: Cluster,
    progress: Progress,
    restarts: Restarts,
    stop: asyncio.Event,
    done: int = 0,
) -> AsyncIterator[Training[Roles]]:
    """Yields the training loop, on running processes, for the steps after `done`."""
    config, run, stage_schedule = setup.config, setup.config.run, setup.config.stage_schedule
    guards = Guards(config.guards, model_dtype(config, setup.layout.device), config.is_served)
    methods = [stage.new_method() for stage in setup.stages]
    for method in methods:
        method.check_gap = guards.check_before_update
        send_by_value(type(method))
        send_by_value(getattr(method.policy_objective, "function", None))
    algorithm: Algorithm[Roles] = Staged(methods, stage_schedule) if stage_schedule else methods[0]
    if others := setup.stages[0].new_others():
        algorithm = MultiModel({POLICY: methods[0], **others}, guards.after_update)
    checkpoints = Checkpoints(run.dir, run.keep_checkpoints)
    staleness, first = config.cluster.max_staleness, read_record(run.dir).first_step
    schedule = StepSchedule(run.steps, run.eval_every, run.save_every, staleness, first)
    rollouts, on_step = cluster.rollouts, None
    if timed := timed_steps(setup, done):
        rollouts = timer = StepTimer(rollouts, timed)
        on_step = PlacementChooser(setup, cluster, timer).on_step
        schedule = replace(schedule, last_timed=timed[-1])
    source: AbstractAsyncContextManager[Feed]
    if config.is_served:  # a rating may come any number of steps after its completion
        save_every = run.save_every or _SERVED_SAVE_EVERY
        schedule = replace(schedule, save_every=save_every, max_staleness=run.steps)
        source = _feedback_feed(setup, cluster, checkpoints)
    elif config.rollout.replay:
        policy, files = methods[0].chat_model, replay_files(config.rollout.replay)
        replay = ReplayFeed(files, policy.codec.decode, policy.vocabulary_size, roles=config.roles)
        source = nullcontext(replace(replay, others={n: m.chat_model for n, m in others.items()}))
    else:
        feeds = [_task_feed(n, setup.stages[n], own, rollouts) for n, own in enumerate(methods)]
        source = nullcontext(StagedFeed(feeds, stage_schedule) if stage_schedule else feeds[0])
    async with source as feed:
        yield Training(
            schedule=schedule,
            feed=feed,
            algorithm=algorithm,
            roles=cluster.roles,
            placement=cluster.placement,
            evaluation=held_out_evaluation(config, setup.inputs.eval_tasks, cluster.rollouts),
            guards=guards,
            measure=step_metrics,
            records=Records(run.dir),
            checkpoints=checkpoints,
            progress=progress,
            restarts=restarts,
            stop=stop,
            meters=cluster.meters,
            best=open_best(config),
            streaming=streaming_of(config, setup.layout),
            on_step=on_step,
        )


def _task_feed(number: int, stage: Stage, method: GradientMethod, sampled: Rollouts) -> Feed:
    config = stage.config
    # Two stages on the same data would otherwise meet the same tasks.
    seed = derive_seed(config.run.seed, "stage", number) if number else config.run.seed
    appended = read_record(config.run.dir).appended.get(number, [])
    draws = TaskDraws(stage.tasks, config.data, seed, appended, stage.too_long)
    rollouts = method.given_episodes() if config.is_given else sampled
    most, breakdown = config.algorithm.max_draws, Breakdown(config.data.metrics_by)
    return TaskFeed(draws, rollouts, method, config.rollout, seed, most, breakdown)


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
