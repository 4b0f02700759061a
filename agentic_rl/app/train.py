"""The training command, from a valid config to an exported model."""

import asyncio
from dataclasses import replace

from agentic_rl.app import wiring
from agentic_rl.app.adapting import adapted
from agentic_rl.app.convert import as_hf_folder, export_mcore, has_mcore_export
from agentic_rl.app.feed_checks import check_feed
from agentic_rl.app.fingerprints import training_fingerprints
from agentic_rl.app.inputs import Inputs, open_inputs
from agentic_rl.app.layout import fit_layout
from agentic_rl.app.resume import all_steps_done, catch_up, find_start, record_export, record_start
from agentic_rl.app.run_dir import claimed
from agentic_rl.app.samplers import with_backend_chosen
from agentic_rl.app.saved_config import with_todays_defaults
from agentic_rl.app.signals import interrupting, stop_requests
from agentic_rl.app.stages import Curriculum, Stage, open_curriculum
from agentic_rl.app.watching import print_outcome, watching
from agentic_rl.cluster.launch import ClusterPlan, launch
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.ray_cluster import RayCluster
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import Job
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.loop import Progress
from agentic_rl.devices.packages import first_problem
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.restarts import Restarts


@reaping()
def train_weights(job: Job) -> None:
    check_feed(job.config)
    ray_cluster = wiring.ray_cluster(job.config)
    available = ray_cluster.available()
    if lacking := first_problem(available.device.packages):
        raise UserError(f"to train on {available.device.kind}, {lacking}")
    config = with_backend_chosen(adapted(job, available), available.device)
    inputs = open_inputs(config)
    config = config.with_reply_limit(inputs.model.context_tokens)
    layout = fit_layout(config, inputs.model.architecture, available)
    curriculum = open_curriculum(config, inputs, layout)
    warn_of_unused_keys(with_todays_defaults(config), agent_is_plugin=inputs.agent_is_plugin)
    with claimed(config):
        _train_in_directory(config, inputs, curriculum, layout, ray_cluster)
    print_outcome(config, f"The trained model is in {config.run.dir / 'export'}")


def _train_in_directory(
    config: Config, inputs: Inputs, curriculum: Curriculum, layout: Layout, ray_cluster: RayCluster
) -> None:
    run, mcore = config.run, inputs.model.mcore_weights
    start = find_start(config, training_fingerprints(config, inputs, curriculum))
    record_start(config, start)
    print(_introduction(config, layout, start.done), flush=True)
    if start.is_exported:
        catch_up(config, start)
    else:
        if mcore:
            folder = as_hf_folder(mcore, inputs.model.folder, run.dir, is_resuming=bool(start.done))
            inputs = replace(inputs, model=replace(inputs.model, folder=folder))
        plan = wiring.cluster_plan(
            config, inputs, layout, ray_cluster.agent_path, curriculum.teachers
        )
        with watching(config, start.done, inputs.model.folder) as progress:
            _run_with_restarts(config, inputs, curriculum.stages, plan, ray_cluster, progress)
            record_export(config)
    if run.export_mcore and not (start.is_exported and has_mcore_export(run.dir, run.steps)):
        export_mcore(run.dir, run.steps, mcore, layout.trainer)


def _run_with_restarts(
    config: Config,
    inputs: Inputs,
    stages: list[Stage],
    plan: ClusterPlan,
    ray_cluster: RayCluster,
    progress: Progress,
) -> None:
    """A death that gets this far is a trainer's, or came while another was being mended."""
    restarts = Restarts(config.run.max_restarts)

    async def run(rendezvous: Rendezvous) -> None:
        async with launch(plan, rendezvous, restarts) as cluster:
            with stop_requests(restarts.forbid) as stop:
                oversight = wiring.Oversight(progress, restarts, stop)
                training = wiring.training(config, inputs, stages, plan.layout, cluster, oversight)
                async with training as loop:
                    await loop.run(config.run.dir / "export")

    while True:
        try:
            with ray_cluster.running(plan.layout) as rendezvous, interrupting():
                return asyncio.run(run(rendezvous))
        except ProcessDiedError as death:
            restarts.allow(death, "restarting from the last checkpoint", of=ray_cluster)
            # The new processes read the model and the agent again, and those may have changed.
            curriculum = Curriculum(stages, dict(plan.trainer.teachers))
            fingerprints = training_fingerprints(config, inputs, curriculum)
            record_start(config, find_start(config, fingerprints))


def _introduction(config: Config, layout: Layout, done: int) -> str:
    run, rollout = config.run, config.rollout
    if done == run.steps:
        return all_steps_done(config)
    plan = f"{run.steps} steps of {rollout.tasks_per_step} tasks x {rollout.group_size} episodes"
    if config.is_served:
        plan = f"a step for every {config.serve.records_per_step} rated completions"
    elif config.stage_schedule:
        plan = f"{run.steps} steps in {len(config.stage_schedule.steps)} stages"
    elif config.is_given:
        plan = f"{run.steps} steps of {rollout.tasks_per_step} conversations"
    elif rollout.replay:
        plan = f"{run.steps} steps from {rollout.replay}"
    return (
        f"{f'Resuming after step {done}:' if done else 'Training'} {config.model.path} on "
        f"{layout.device.kind}, {plan}, in {run.dir}"
    )
