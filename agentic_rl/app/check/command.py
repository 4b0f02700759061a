"""`agentic_rl check`: trying a config, its template and its agent, and whether the job fits."""

import argparse
import asyncio
from dataclasses import replace

from agentic_rl.agents.conformance import try_conversation
from agentic_rl.agents.policy import Policy
from agentic_rl.app.check.trials import Trials
from agentic_rl.app.fingerprints import training_fingerprints
from agentic_rl.app.inputs import Inputs
from agentic_rl.app.layout import as_table, describe_layout
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import describe_footprint, find_hardware
from agentic_rl.app.resume import find_start
from agentic_rl.app.run_dir import check_writable
from agentic_rl.app.setup import Stage, set_up
from agentic_rl.app.start_model import with_checkpoint_as_folder
from agentic_rl.app.train_library import LibraryInputs
from agentic_rl.chat_models import api_settings
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import Job
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from agentic_rl.report.trackers.tracking import check_trackers
from agentic_rl.runtime.log import logger
from agentic_rl.trainers.dry_run.job import CannotRunDryError

_THINKING = {
    True: "Its thoughts are kept apart from its answers.",
    False: "Its thinking is turned off.",
    None: "It knows no thoughts.",
}


@reaping()
def check(job: Job, flags: argparse.Namespace) -> None:
    check_trackers(job.config.trackers.use, job.config.trackers.project)
    with with_checkpoint_as_folder(job.config, with_weights=False) as config:
        job, trains = replace(job, config=config), config.method.trains_weights
        tried, rows = _check(job, flags) if trains else _check_library_job(config)
    print(f"The config and the data are sound. The agent ran on {tried} of {rows:,} rows.")


def _check_library_job(config: Config) -> tuple[int, int]:
    """Checks a job that learns a library. It calls no API; `doctor --model` does."""
    inputs = LibraryInputs.open(config, downloads_weights=False)
    config, model = inputs.config, inputs.model
    done = find_start(config, inputs.fingerprints).done
    check_writable(config.run.dir)
    if not model:
        api_settings(config.model, config.api)
    trials = Trials(config, model)
    if model:  # its warnings are about training
        asyncio.run(check_template(trials.policy, is_trained=False))
    episodes = asyncio.run(trials.run(inputs.tasks, inputs.too_long, inputs.eval_tasks))
    print(describe_library_plan(config, len(inputs.tasks), done))
    return len(episodes), len(inputs.tasks) + len(inputs.eval_tasks)


def _check(job: Job, flags: argparse.Namespace) -> tuple[int, int]:
    """Returns the rows that the agent ran on, and all."""
    hardware = find_hardware(job.config, flags)
    setup = set_up(job, hardware.available, is_here=hardware.is_here, downloads_weights=False)
    config, inputs, layout = setup.config, setup.inputs, setup.layout
    check_writable(config.run.dir)
    done = find_start(config, training_fingerprints(setup, with_hub_weights=False)).done
    episodes = asyncio.run(_try_stages(setup.stages, inputs))
    print(describe_plan(config, inputs, layout, done, len(setup.stages[0].too_long)))
    estimator = Estimator(inputs.model, setup.models, hardware, inputs.model.context_tokens)
    check_fit(config, layout, estimator, episodes)
    return len(episodes), sum(len(s.tasks) for s in setup.stages) + len(inputs.eval_tasks)


async def _try_stages(stages: list[Stage], inputs: Inputs) -> list[Episode]:
    episodes = []
    for stage in stages:
        trials = Trials(stage.config, inputs.model)
        held_out = inputs.eval_tasks if stage is stages[0] else TaskSets()
        if not inputs.agent_is_plugin and stage is stages[0]:
            await check_template(trials.policy, is_trained=True)
        episodes += await trials.run(stage.tasks, stage.too_long, held_out)
    return episodes


def check_fit(config: Config, layout: Layout, estimator: Estimator, trials: list[Episode]) -> None:
    """Checks that the full context fits in memory.

    A CPU is for short jobs, so there the trials' length is enough.
    """
    try:
        footprint = estimator.footprint(config, layout)
        tried = max((_most_tokens(episode, config) for episode in trials), default=0)
        is_shorter = estimator.hardware.is_one_memory and 0 < tried < estimator.episode_tokens
        if is_shorter and (problem := footprint.problem()):
            footprint = replace(estimator, episode_tokens=tried).footprint(config, layout)
            if not footprint.problem():
                logger.warning(f"episodes like those tried fit, but {problem}")
    except CannotRunDryError as error:
        logger.warning(f"the memory is not estimated, as the model cannot take a dry run: {error}")
        return
    print(describe_footprint(footprint))
    if problem := footprint.problem():
        raise UserError(f"the job does not fit: {problem}. `agentic_rl plan` searches for a layout")


def _most_tokens(episode: Episode, config: Config) -> int:
    """Returns the tokens of the episode's longest branch, if no reply ended early."""
    most = 0 if episode.is_given else config.rollout.reply_tokens
    ends: list[int] = []
    for turn in episode.turns:
        before = 0 if turn.parent is None else ends[turn.parent]
        ends.append(before + len(turn.context_ids) + max(most, len(turn.sampled_ids)))
    return max(ends, default=0)


async def check_template(policy: Policy, *, is_trained: bool) -> None:
    found = await try_conversation(policy)
    print(
        f"The chat template passed a conversation of three turns, with tool format "
        f"{found.tool_format}. {_THINKING[found.thinks]}"
    )
    if is_trained and found.rows > 1:
        logger.warning(
            f"the chat template rewrites earlier turns, so those three were trained in "
            f"{found.rows} rows. That is correct, but slower"
        )
    if is_trained and not found.encodes_alike:
        logger.warning(
            "the tokenizer gives a later turn other ids when it is appended than within the whole "
            "chat. Training is exact, but a server that re-encodes chats will see other ids"
        )


def describe_plan(config: Config, inputs: Inputs, layout: Layout, done: int, too_long: int) -> str:
    rollout, steps, tasks = config.rollout, config.run.steps, inputs.train_tasks
    too_long = 0 if config.stage_schedule else too_long
    passes = steps * rollout.tasks_per_step / (len(tasks) - too_long)
    rows = {
        "model": f"{config.model.path}, with a context of {inputs.model.context_tokens} tokens",
        "tasks": f"{len(tasks) - too_long:,} to train on, {len(inputs.eval_tasks):,} held out"
        + (f", {too_long:,} too long" if too_long else ""),
        **({"mix": _mix(tasks)} if len(tasks.sets) > 1 else {}),
        "run": f"{steps} steps, {passes:.3g} pass(es) over the tasks, in {config.run.dir}"
        + (f"; it resumes after step {done}" if done else ""),
        **_steps(config),
    }
    return f"{as_table(rows)}\n{describe_layout(config, layout)}"


def _mix(tasks: TaskSets) -> str:
    weights = tasks.weights or [len(own) for _, own in tasks.sets]
    shares = zip(tasks.sets, weights, strict=True)
    return ", ".join(f"{weight / sum(weights):.0%} {spec.name}" for (spec, _), weight in shares)


def describe_library_plan(config: Config, tasks: int, done: int) -> str:
    rollout, steps = config.rollout, config.run.steps
    groups = (steps - done) * rollout.tasks_per_step
    episodes, passes = groups * rollout.group_size, steps * rollout.tasks_per_step / tasks
    return (
        f"{steps} steps, {passes:.3g} pass(es) over {tasks:,} tasks, "
        f"in {config.run.dir}. Still to run: {episodes:,} episodes, and at most "
        f"{episodes + groups + steps - done:,} reviews, beside evaluations and retries."
    )


def _steps(config: Config) -> dict[str, str]:
    if not config.stage_schedule:
        return {"step": _step(config)}
    stages = enumerate(zip(config.stage_schedule.steps, config.stage_configs(), strict=True))
    return {
        f"stage {number}": f"{steps} step(s) of {_step(own)}" for number, (steps, own) in stages
    }


def _step(config: Config) -> str:
    tasks, episodes = config.rollout.tasks_per_step, config.episodes_per_step
    updates = f"{config.algorithm.updates} {config.algorithm.name} update(s)"
    return f"{tasks} tasks x {episodes // tasks} = {episodes} episodes, then {updates}"
