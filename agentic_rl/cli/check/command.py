"""The command."""

import argparse
import asyncio

from agentic_rl.cli.adapting import adapted
from agentic_rl.cli.check.fit import check_fit
from agentic_rl.cli.check.plan import describe_library_plan, describe_plan
from agentic_rl.cli.check.template import check_template
from agentic_rl.cli.check.trials import Trials
from agentic_rl.cli.feed_checks import check_feed
from agentic_rl.cli.fingerprints import training_fingerprints
from agentic_rl.cli.inputs import Inputs, open_inputs
from agentic_rl.cli.layout import fit_layout
from agentic_rl.cli.messages import warn
from agentic_rl.cli.plan.estimator import Estimator
from agentic_rl.cli.plan.hardware import find_hardware
from agentic_rl.cli.remote import api_settings
from agentic_rl.cli.resume import find_start
from agentic_rl.cli.run_dir import check_writable
from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.cli.saved_config import with_todays_defaults
from agentic_rl.cli.stages import Stage, open_curriculum
from agentic_rl.cli.training_free import LibraryInputs
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import Job
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.episode import Episode
from agentic_rl.report.trackers.tracking import check_trackers


@reaping()
def check(job: Job, flags: argparse.Namespace) -> None:
    check_trackers(job.config.trackers.use, job.config.trackers.project)
    config = job.config
    tried, rows = _check_library_job(config) if config.is_training_free else _check(job, flags)
    print(f"The config and the data are sound. The agent ran on {tried} of {rows:,} rows.")


def _check_library_job(config: Config) -> tuple[int, int]:
    """It calls no API; `doctor --model` does."""
    inputs = LibraryInputs.open(config, downloads_weights=False)
    done, model = find_start(config, inputs.fingerprints, warn).done, inputs.model
    check_writable(config.run.dir)
    if not model:
        api_settings(config.model, config.api)
    trials = Trials(config, model)
    if model:  # its warnings are about training
        asyncio.run(check_template(trials.policy, warn=lambda _: None))
    episodes = asyncio.run(trials.run(inputs.tasks, inputs.eval_tasks, warn))
    print(describe_library_plan(config, len(inputs.tasks), done))
    return len(episodes), len(inputs.tasks) + len(inputs.eval_tasks)


def _check(job: Job, flags: argparse.Namespace) -> tuple[int, int]:
    """Returns the rows that the agent ran on, and all."""
    check_feed(job.config)
    hardware = find_hardware(job.config, flags)
    supply, is_here = hardware.supply, hardware.is_here
    config = with_backend_chosen(adapted(job, supply), supply.device, warn, is_here=is_here)
    inputs = open_inputs(config, warn, downloads_weights=False)
    config = config.with_reply_limit(inputs.model.context_tokens)
    layout = fit_layout(config, inputs.model.architecture, supply)
    warn_of_unused_keys(with_todays_defaults(config), warn, agent_is_plugin=inputs.agent_is_plugin)
    check_writable(config.run.dir)
    curriculum = open_curriculum(config, inputs, layout, warn, downloads_weights=False)
    fingerprints = training_fingerprints(config, inputs, curriculum, with_hub_weights=False)
    done = find_start(config, fingerprints, warn).done
    episodes = asyncio.run(_try_stages(curriculum.stages, inputs))
    print(describe_plan(config, inputs, layout, done))
    estimator = Estimator(inputs.model, curriculum.teachers, hardware, inputs.model.context_tokens)
    check_fit(config, layout, estimator, episodes)
    return len(episodes), sum(len(s.tasks) for s in curriculum.stages) + len(inputs.eval_tasks)


async def _try_stages(stages: list[Stage], inputs: Inputs) -> list[Episode]:
    episodes = []
    for stage in stages:
        trials, held_out = Trials(stage.config, inputs.model), inputs.eval_tasks
        if not inputs.agent_is_plugin and stage is stages[0]:
            await check_template(trials.policy, warn)
        episodes += await trials.run(stage.tasks, held_out if stage is stages[0] else [], warn)
    return episodes
