"""The training command for a method that learns a library. It runs in this process, with no Ray."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.library import Lessons, library_file, read_library
from agentic_rl.app.fingerprints import take_fingerprints
from agentic_rl.app.in_process import Local, in_process
from agentic_rl.app.inputs import ModelInputs, open_agent, open_eval_tasks, open_model, open_tasks
from agentic_rl.app.resume import (
    Start,
    all_steps_done,
    catch_up,
    find_start,
    record_export,
    record_start,
)
from agentic_rl.app.run_dir import claimed
from agentic_rl.app.saved_config import with_references, with_todays_defaults
from agentic_rl.app.signals import interrupting
from agentic_rl.app.watching import print_outcome, watching
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.episode import Task
from agentic_rl.core.loop import Metrics, Progress
from agentic_rl.data.order import TaskOrder
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.evaluation import Evaluation, evaluation_requests
from agentic_rl.loop.feed import TaskFeed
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
    tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    start: Lessons
    model: ModelInputs | None  # None if it is remote
    fingerprints: list[Fingerprint]

    @classmethod
    def open(cls, config: Config, *, downloads_weights: bool = True) -> "LibraryInputs":
        data, file, model = config.data, config.library.start, None
        warn_of_unused_keys(with_todays_defaults(config), agent_is_plugin=False)
        tasks = open_tasks(data.train, config)
        check_epochs(config.shared_dir, _order(config, tasks), data.train)
        eval_tasks = open_eval_tasks(data.eval, config) if data.eval else []
        start = read_library(file) if file else {}
        if isinstance(open_agent(config), type):
            raise UserError("a plugin works in tokens, so it can use no library")
        if not config.rollout.is_remote:
            model = open_model(config, is_plugin=False, downloads_weights=downloads_weights)
        fingerprints = take_fingerprints(
            config,
            model=model,
            stage_tasks=[tasks],
            eval_tasks=eval_tasks,
            lessons=start,
            with_hub_weights=downloads_weights,
        )
        return cls(tasks, eval_tasks, start, model, fingerprints)


@reaping()
def train_library(config: Config) -> None:
    run, inputs = config.run, LibraryInputs.open(config)
    with claimed(config):
        start = find_start(config, inputs.fingerprints)
        if start.is_exported:
            print(all_steps_done(config), flush=True)
            catch_up(config, start)
        else:
            _learn(config, inputs, start)
    print_outcome(config, f"The library is {library_file(run.dir)}")


def _learn(config: Config, inputs: LibraryInputs, start: Start) -> None:
    run, order = config.run, _order(config, inputs.tasks, start.record.appended.get(0, []))
    library, cache = LibraryFolder(run.dir, inputs.start), ResponseCache(run.dir / CACHE_FILE)
    with in_process(config, lessons=lambda: library.lessons, cache=cache) as local:
        record_start(config, start)
        write_epochs(config.shared_dir, order, run.steps * config.rollout.tasks_per_step, run.dir)
        verb = f"Resuming after step {start.done}:" if start.done else "Learning"
        print(f"{verb} a library for {config.model.path}, in {run.dir}", flush=True)
        # A signal ends it at once, as all that was paid for is already on disk.
        with watching(config, start.done) as progress, interrupting():
            asyncio.run(_loop(local.config, inputs, order, local, library, cache, progress))
            record_export(config)


def _order(
    config: Config, tasks: Sequence[Task], appended: Sequence[tuple[int, int]] = ()
) -> TaskOrder:
    return TaskOrder(tasks, config.run.seed if config.data.shuffle else None, appended)


async def _loop(
    config: Config,
    inputs: LibraryInputs,
    order: TaskOrder,
    local: Local,
    library: LibraryFolder,
    cache: ResponseCache,
    progress: Progress,
) -> None:
    assert isinstance(local.runner, FunctionRunner)
    run, rollout, origin = config.run, config.rollout, _origin(config, inputs)
    rollouts = RememberedRollouts(local.runner.episode, cache, lambda: (origin, library.lessons))
    algorithm = METHODS[config.algorithm.name](config, local.untaught)
    held_out = evaluation_requests(inputs.eval_tasks, rollout, run.seed)
    await Training(
        schedule=StepSchedule(run.steps, run.eval_every, save_every=1),
        feed=TaskFeed(order, rollouts, algorithm, rollout, run.seed),
        algorithm=algorithm,
        roles=library,
        placement=_NoDevices(),
        evaluation=Evaluation(held_out, rollouts) if held_out else None,
        guards=Guards(config.guards),
        measure=step_metrics,
        records=Records(run.dir),
        checkpoints=Checkpoints(run.dir, run.keep_checkpoints),
        progress=progress,
        restarts=Restarts(0),
        stop=asyncio.Event(),
    ).run(run.dir / "export")
    if rollouts.reused:
        print(f"{rollouts.reused} saved episodes were reused, with their rewards")


def _origin(config: Config, inputs: LibraryInputs) -> str:
    """A digest of the model and the agent, by their contents.

    Saved episodes are thus reused in a moved project, and graded again by a mended grader.
    """
    contents = [own.digest for own in inputs.fingerprints if own.key.startswith(("model", "agent"))]
    places = {"path", "mcore_weights", "chat_template"} if inputs.model else set()
    model = config.model.model_dump(mode="json", exclude={"api_key_env", *places})
    return fingerprint([with_references(model), contents, config.gateway.model_dump()])


class _NoDevices:
    """Each episode reads the library as it begins, so there is nothing to move."""

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        return {}
