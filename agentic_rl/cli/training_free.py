"""The training command for Training-Free GRPO. It runs in this process, with no Ray."""

import asyncio
import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import agentic_rl
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.reviewer import ModelReviewer
from agentic_rl.algorithms.training_free.method import TrainingFreeGrpo
from agentic_rl.algorithms.training_free.stages import ReviewSettings
from agentic_rl.cli.in_process import Local, in_process
from agentic_rl.cli.inputs import open_eval_tasks, open_tasks
from agentic_rl.cli.messages import warn
from agentic_rl.cli.run_dir import claimed, save_config, steps_done
from agentic_rl.cli.settings import evaluation_settings, sampling_settings
from agentic_rl.cli.signals import interrupting
from agentic_rl.cli.watching import print_outcome, watching
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.agent_path import split_agent_path
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Task
from agentic_rl.core.library import Lessons, LibraryRoles
from agentic_rl.core.memo import MEMO_FILE, Memo, fingerprint
from agentic_rl.core.progress import Progress
from agentic_rl.core.restarts import Restarts
from agentic_rl.data.order import TaskOrder
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.epochs import check_epochs, write_epochs
from agentic_rl.loop.evaluation import Evaluation, evaluation_requests
from agentic_rl.loop.feed import TaskFeed
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.library import LibraryFolder, library_file, read_library
from agentic_rl.loop.records import Records
from agentic_rl.loop.remembered import RememberedRollouts
from agentic_rl.loop.training import Cadence, Training


@dataclass(frozen=True)
class LibraryInputs:
    tasks: Sequence[Task]
    order: TaskOrder
    eval_tasks: Sequence[Task]
    start: Lessons

    @classmethod
    def open(cls, config: Config) -> "LibraryInputs":
        data, start = config.data, config.library.start
        warn_of_unused_keys(config, warn, agent_is_plugin=False)
        tasks = open_tasks(data.train, config, warn)
        order = TaskOrder(tasks, config.run.seed if data.shuffle else None)
        check_epochs(config.shared_dir, order, data.train)
        eval_tasks = open_eval_tasks(data.eval, config, warn) if data.eval else []
        return cls(tasks, order, eval_tasks, read_library(start, warn) if start else {})


@reaping()
def train_library(config: Config) -> None:
    run, inputs = config.run, LibraryInputs.open(config)
    library = LibraryFolder(run.dir, inputs.start, warn)
    with claimed(config):
        done = steps_done(config, warn, len(inputs.tasks))
        memo = Memo(run.dir / MEMO_FILE)
        with in_process(config, lessons=lambda: library.lessons, memo=memo) as local:
            save_config(config)
            write_epochs(config.shared_dir, inputs.order, run.steps * config.rollout.tasks_per_step)
            start = f"Resuming after step {done}:" if done else "Learning"
            print(f"{start} a library for {config.model.path}, in {run.dir}", flush=True)
            # A signal ends it at once, as all that was paid for is already on disk.
            with watching(config, done) as progress, interrupting():
                asyncio.run(_loop(local.config, inputs, local, library, memo, progress))
    print_outcome(config, f"The library is {library_file(run.dir)}")


async def _loop(
    config: Config,
    inputs: LibraryInputs,
    local: Local,
    library: LibraryFolder,
    memo: Memo,
    progress: Progress,
) -> None:
    assert isinstance(local.runner, FunctionRunner)
    run, rollout, keys, origin = config.run, config.rollout, config.library, _origin(config)
    rollouts = RememberedRollouts(local.runner.episode, memo, lambda: (origin, library.lessons))
    review = ReviewSettings(keys.domain, keys.max_words, keys.max_edits, keys.retries, keys.graded)
    algorithm, sampling = (
        TrainingFreeGrpo(review, run.seed, progress.warn),
        sampling_settings(config),
    )
    reviewing = replace(sampling, max_new_tokens=keys.max_new_tokens, min_new_tokens=0)
    sizes = (rollout.tasks_per_step, rollout.group_size)
    held_out = evaluation_requests(
        inputs.eval_tasks, rollout.eval_samples, evaluation_settings(config), run.seed
    )
    await Training(
        cadence=Cadence(run.steps, run.eval_every, save_every=1),
        feed=TaskFeed(inputs.order, rollouts, algorithm, *sizes, sampling, run.seed),
        algorithm=algorithm,
        roles=LibraryRoles(library, ModelReviewer(local.untaught, reviewing)),
        placement=_NoDevices(),
        evaluation=Evaluation(held_out, rollouts) if held_out else None,
        guards=Guards(config.guards.max_failure_rate, 0.0, progress.warn),
        records=Records(run.dir),
        checkpoints=Checkpoints(run.dir, run.keep_checkpoints),
        progress=progress,
        restarts=Restarts(0, progress.warn),
        stop=asyncio.Event(),
    ).run(run.dir / "export")
    if rollouts.reused:
        print(f"{rollouts.reused} saved episodes were reused, with their rewards")


def _origin(config: Config) -> str:
    """With the user's own modules, so that a mended grader grades the saved replies again."""
    source = Path(split_agent_path(config.agent.path)[0])
    folder, installed = (
        source.parent.resolve(),
        (sys.prefix, sys.base_prefix, agentic_rl.__path__[0]),
    )
    loaded = {str(vars(module).get("__file__")) for module in list(sys.modules.values()) if module}
    own = (Path(file) for file in sorted(loaded | {str(source)}) if not file.startswith(installed))
    code = [file.read_bytes() for file in own if file.is_relative_to(folder) and file.is_file()]
    model = config.model.model_dump(exclude={"api_key_env"})
    return fingerprint([model, config.agent.path, code, config.gateway.model_dump()])


class _NoDevices:
    """Each episode reads the library as it begins, so there is nothing to move."""

    def training(self) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def publish(self, version: int) -> Metrics:
        return {}
