"""Where a run's episodes come from: its agent, saved files, or callers' feedback."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

from agentic_rl.agents.policy import Policy
from agentic_rl.app.feed_checks import service_key
from agentic_rl.app.inputs import Inputs
from agentic_rl.app.settings import gateway_settings, policy_settings, sampling_settings
from agentic_rl.app.stages import Stage
from agentic_rl.cluster.launch import Cluster
from agentic_rl.config.schema import Config
from agentic_rl.data.order import TaskOrder
from agentic_rl.gateway.online import OnlineService
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feed import Feed, StagedFeed, TaskFeed
from agentic_rl.loop.feedback import FEEDBACK_FILE, FeedbackFeed
from agentic_rl.loop.replay import ReplayFeed, replay_files
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.sft.method import Demonstrations
from agentic_rl.runtime.run_record import read_record
from agentic_rl.runtime.seeds import derive_seed


def open_feed(
    config: Config,
    inputs: Inputs,
    cluster: Cluster,
    stages: list[Stage],
    methods: list[GradientMethod],
) -> AbstractAsyncContextManager[Feed]:
    if config.is_served:
        return _feedback_feed(config, inputs, cluster)
    if config.rollout.replay:
        policy, files = _policy(config, inputs, cluster), replay_files(config.rollout.replay)
        return nullcontext(ReplayFeed(files, policy.codec.decode, policy.vocabulary_size))
    feeds: list[Feed] = [
        _task_feed(stage, method, number, inputs, cluster)
        for number, (stage, method) in enumerate(zip(stages, methods, strict=True))
    ]
    return nullcontext(
        StagedFeed(feeds, config.stage_schedule) if config.stage_schedule else feeds[0]
    )


def _task_feed(
    stage: Stage, method: GradientMethod, number: int, inputs: Inputs, cluster: Cluster
) -> TaskFeed:
    config, rollouts = stage.config, cluster.rollouts
    # Two stages on the same data would otherwise meet the same tasks.
    seed = derive_seed(config.run.seed, "stage", number) if number else config.run.seed
    if config.is_given:
        policy = _policy(config, inputs, cluster)
        rollouts = Demonstrations(policy, config.sft.prompt, config.sft.completion)
    appended = read_record(config.run.dir).appended.get(number, [])
    tasks = TaskOrder(stage.tasks, seed if config.data.shuffle else None, appended)
    sizes, settings = (
        (config.rollout.tasks_per_step, config.rollout.group_size),
        sampling_settings(config),
    )
    return TaskFeed(tasks, rollouts, method, *sizes, settings, seed, config.algorithm.max_draws)


def _policy(config: Config, inputs: Inputs, cluster: Cluster) -> Policy:
    return policy_settings(config, inputs.model).open(inputs.model.folder, cluster.placement)


@asynccontextmanager
async def _feedback_feed(config: Config, inputs: Inputs, cluster: Cluster) -> AsyncIterator[Feed]:
    keys, run, settings = config.serve, config.run, gateway_settings(config)
    assert settings
    saved = Checkpoints(run.dir, run.keep_checkpoints)
    feed = FeedbackFeed(run.dir / FEEDBACK_FILE, keys.records_per_step, keys.max_waiting, saved)
    policy = _policy(config, inputs, cluster)
    service = OnlineService(policy, sampling_settings(config), settings, feed, service_key(config))
    async with service.listening(keys.host, keys.port) as port:
        print(f"Serving at http://{keys.host}:{port}/v1", flush=True)
        yield feed
