"""The training command for a method that learns a library. It runs in this process, with no Ray."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.library import Lessons, library_file, read_library
from agentic_rl.app.fingerprints import take_fingerprints
from agentic_rl.app.in_process import Local, in_process
from agentic_rl.app.inputs import held_out_evaluation, open_agent
from agentic_rl.app.model_inputs import ModelInputs, open_model
from agentic_rl.app.outcome import print_outcome
from agentic_rl.app.resume import Start, all_steps_done, catch_up, find_start, record_start
from agentic_rl.app.resume_rules import record_export
from agentic_rl.app.run_dir import claimed, open_best
from agentic_rl.app.saved_config import with_references, with_todays_defaults
from agentic_rl.app.signals import interrupting
from agentic_rl.app.tasks import find_too_long, open_eval_tasks, open_train_tasks
from agentic_rl.app.watching import watching
from agentic_rl.chat_models import NoSampler
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.episode import Task
from agentic_rl.core.loop import Metrics, Placement, Progress
from agentic_rl.data.order import TaskOrder
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feed import GradedRollouts, TaskFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import step_metrics
from agentic_rl.loop.records import Records
from agentic_rl.loop.training import StepSchedule, Training
from agentic_rl.methods.library import (
    LibraryFolder,
    RememberedRollouts,
    check_epochs,
    write_epochs,
)
from agentic_rl.methods.registry import METHODS
from agentic_rl.runtime.response_cache import CACHE_FILE, ResponseCache, fingerprint
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.run_record import Fingerprint


@dataclass(frozen=True)
class LibraryInputs:
    config: Config  # with its steps resolved
    tasks: TaskSets
    eval_tasks: TaskSets
    too_long: frozenset[int]
    start: Lessons
    model: ModelInputs | None  # None if it is remote
    fingerprints: list[Fingerprint]

    @classmethod
    def open(cls, config: Config, *, downloads_weights: bool = True) -> "LibraryInputs":
        data, file, model = config.data, config.library.start, None
        warn_of_unused_keys(with_todays_defaults(config), agent_is_plugin=False)
        if (tasks := open_train_tasks(config)).weights:
            raise UserError("data.train: a library is learned in whole epochs, so give no weights")
        check_epochs(config.shared_dir, _order(config, tasks), str(tasks))
        eval_tasks, too_long = open_eval_tasks(data.eval, config), frozenset[int]()
        start = read_library(file) if file else {}
        if open_agent(config).is_plugin:
            raise UserError("a plugin works in tokens, so it can use no library")
        if not config.rollout.is_remote:
            model = open_model(config, is_plugin=False, downloads_weights=downloads_weights)
            too_long = find_too_long(tasks, config, model.policy(NoSampler()))
        config = config.with_steps_for(len(tasks) - len(too_long))
        fingerprints = take_fingerprints(
            config,
            model=model,
            stage_tasks=[tasks],
            eval_tasks=eval_tasks,
            lessons=start,
            with_hub_weights=downloads_weights,
        )
        return cls(config, tasks, eval_tasks, too_long, start, model, fingerprints)


@reaping()
def train_library(config: Config) -> None:
    inputs = LibraryInputs.open(config)
    config, run = inputs.config, config.run
    with claimed(config):
        start = find_start(config, inputs.fingerprints)
        if start.is_exported:
            print(all_steps_done(config), flush=True)
            catch_up(config, start)
        else:
            _learn(config, inputs, start)
    print_outcome(config, f"The library is {library_file(run.dir)}")


def _learn(config: Config, inputs: LibraryInputs, start: Start) -> None:
    run, appended = config.run, start.record.appended.get(0, [])
    order = _order(config, inputs.tasks, appended)
    draws = TaskDraws(inputs.tasks, config.data, run.seed, appended, inputs.too_long)
    library, cache = LibraryFolder(run.dir, inputs.start), ResponseCache(run.dir / CACHE_FILE)
    with in_process(config, lessons=lambda: library.lessons, cache=cache) as local:
        record_start(config, start)
        write_epochs(config.shared_dir, order, run.steps * config.rollout.tasks_per_step, run.dir)
        verb = f"Resuming after step {start.done}:" if start.done else "Learning"
        print(f"{verb} a library for {config.model.path}, in {run.dir}", flush=True)
        # A signal ends it at once, as all that was paid for is already on disk.
        with watching(config, start.done) as progress, interrupting():
            asyncio.run(_loop(inputs, draws, local, library, cache, progress))
            record_export(config)


def _order(
    config: Config, tasks: Sequence[Task], appended: Sequence[tuple[int, int]] = ()
) -> TaskOrder:
    return TaskOrder(tasks, config.run.seed if config.data.shuffle else None, appended)


async def _loop(
    inputs: LibraryInputs,
    draws: TaskDraws,
    local: Local,
    library: LibraryFolder,
    cache: ResponseCache,
    progress: Progress,
) -> None:
    config, run, origin = local.config, local.config.run, _origin(local.config, inputs)
    algorithm = METHODS[config.algorithm.name](config, local.untaught)
    breakdown = Breakdown(config.data.metrics_by)
    async with local.running() as runner:
        assert isinstance(runner.episodes, FunctionRunner)
        episode = runner.episodes.episode
        remembered = RememberedRollouts(episode, cache, lambda: (origin, library.lessons))
        rollouts = GradedRollouts(remembered, runner.grade)
        await Training(
            schedule=StepSchedule(run.steps, run.eval_every, save_every=1),
            feed=TaskFeed(draws, rollouts, algorithm, config.rollout, run.seed, 1, breakdown),
            algorithm=algorithm,
            roles=library,
            placement=_NoDevices(),
            evaluation=held_out_evaluation(config, inputs.eval_tasks, rollouts),
            best=open_best(config),
            guards=Guards(config.guards),
            measure=step_metrics,
            records=Records(run.dir),
            checkpoints=Checkpoints(run.dir, run.keep_checkpoints),
            progress=progress,
            restarts=Restarts(0),
            stop=asyncio.Event(),
        ).run(run.dir / "export")
    if remembered.reused:
        print(f"{remembered.reused} saved episodes were reused, with their rewards")


def _origin(config: Config, inputs: LibraryInputs) -> str:
    """A digest of the model and the agent, by their contents.

    Saved episodes are thus reused in a moved project, and graded again by a mended grader.
    """
    contents = [own.digest for own in inputs.fingerprints if own.key.startswith(("model", "agent"))]
    places = {"path", "mcore_weights", "chat_template"} if inputs.model else set()
    model = config.model.model_dump(mode="json", exclude={"api_key_env", *places})
    contents += map(json.dumps, sorted(with_references(config.agent.options).items()))
    if config.hub.name:
        contents.append(json.dumps(with_references(config.hub.model_dump(mode="json"))))
    return fingerprint([with_references(model), contents, config.gateway.model_dump()])


class _NoDevices(Placement):
    """Each episode reads the library as it begins, so there is nothing to move."""

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        return {}
