"""The training command, from a valid config to an exported model."""

import asyncio
from dataclasses import replace

from agentic_rl.app.auto_placement import PlacementChangedError, placed
from agentic_rl.app.build import build, choose_ray, cluster_plan
from agentic_rl.app.convert import as_hf_folder, export_mcore, has_mcore_export
from agentic_rl.app.fingerprints import training_fingerprints
from agentic_rl.app.model_inputs import model_dtype
from agentic_rl.app.outcome import print_outcome
from agentic_rl.app.resume import Start, all_steps_done, catch_up, find_start, record_start
from agentic_rl.app.resume_rules import record_export
from agentic_rl.app.run_dir import claimed, last_step
from agentic_rl.app.setup import Setup, set_up
from agentic_rl.app.signals import interrupting, stop_requests
from agentic_rl.app.watching import watching
from agentic_rl.cluster.launch import launch
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.ray_cluster import RayCluster
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import Job
from agentic_rl.config.schema import Config
from agentic_rl.core.loop import Progress
from agentic_rl.core.model import OTHERS_FOLDER
from agentic_rl.devices.packages import first_problem
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.errors import ProcessDiedError, StoppedError, UserError
from agentic_rl.runtime.load_object import load_class
from agentic_rl.runtime.restarts import Restarts


@reaping()
def train_weights(job: Job) -> None:
    """Checks the job, trains from wherever its run directory stands, and exports the model."""
    ray_cluster = choose_ray(job.config)
    available = ray_cluster.available()
    if lacking := first_problem(available.device.packages):
        raise UserError(f"to train on {available.device.kind}, {lacking}")
    setup = set_up(job, available)
    with claimed(setup.config):
        _train_in_directory(setup, ray_cluster)
    export = setup.config.run.dir / "export"
    others = (f"\n{n} is in {export / OTHERS_FOLDER / n}" for n in setup.config.roles.trained)
    print_outcome(setup.config, f"The trained model is in {export}{''.join(others)}")


def _train_in_directory(setup: Setup, ray_cluster: RayCluster) -> None:
    config, run, model = setup.config, setup.config.run, setup.inputs.model
    start, mcore = find_start(config, training_fingerprints(setup)), model.mcore_weights
    _record_start(setup, start)
    print(_introduction(config, setup.layout, start), flush=True)
    if config.cluster.placement == "auto" and (choice := start.record.placement):
        print(choice.why, flush=True)
    if start.is_exported:
        catch_up(config, start)
    else:
        if mcore:
            folder = as_hf_folder(mcore, model.folder, run.dir, is_resuming=bool(start.done))
            model = replace(model, folder=folder)
            setup = replace(setup, inputs=replace(setup.inputs, model=model))
        with watching(config, start.done, model.folder) as progress:
            _run_with_restarts(setup, ray_cluster, progress, start.done)
            record_export(config)
    step = last_step(config)
    if run.export_mcore and not (start.is_exported and has_mcore_export(run.dir, step)):
        export_mcore(run.dir, step, mcore, setup.layout.trainer)


def _record_start(setup: Setup, start: Start) -> None:
    start.record.dtype = str(model_dtype(setup.config, setup.layout.device)).removeprefix("torch.")
    record_start(setup.config, start)


def _run_with_restarts(
    asked: Setup, ray_cluster: RayCluster, progress: Progress, done: int
) -> None:
    """A death that gets this far is a trainer's, or came while another was being mended."""
    config = asked.config
    restarts = Restarts(config.run.max_restarts)

    async def run(setup: Setup, rendezvous: Rendezvous) -> None:
        plan = cluster_plan(setup, ray_cluster.sent_folder)
        async with launch(plan, rendezvous, restarts) as cluster:
            with stop_requests(restarts.forbid) as stop:
                async with build(setup, cluster, progress, restarts, stop, done) as training:
                    await training.run(config.run.dir / "export")

    while True:
        setup = placed(asked)
        try:
            with ray_cluster.running(setup.layout) as rendezvous, interrupting():
                return asyncio.run(run(setup, rendezvous))
        except ProcessDiedError as death:
            restarts.allow(death, "restarting from the last checkpoint", of=ray_cluster)
        except PlacementChangedError:
            if restarts.is_stopping:
                raise StoppedError from None
        # The new processes read the model and the agent again, and those may have changed.
        load_class.cache_clear()
        _record_start(setup, start := find_start(config, training_fingerprints(setup)))
        done = start.done


def _introduction(config: Config, layout: Layout, start: Start) -> str:
    run, rollout, done = config.run, config.rollout, start.done
    if done == run.steps:
        return all_steps_done(config)
    if start.is_exported:
        return f"{run.dir} has stopped early."
    plan = f"{run.steps} steps of {rollout.tasks_per_step} tasks x {rollout.group_size} episodes"
    if config.is_served:
        plan = f"a step for every {config.serve.records_per_step} rated completions"
    elif config.stage_schedule:
        plan = f"{run.steps} steps in {len(config.stage_schedule.steps)} stages"
    elif config.is_given:
        plan = f"{run.steps} steps of {rollout.tasks_per_step} conversations"
    elif rollout.replay:
        plan = f"{run.steps} steps from {rollout.replay}"
    verb = f"Resuming after step {done}:" if done else "Training"
    if start.branch:
        verb = f"Going on from step {done} of {start.branch.checkpoint.parents[1]}:"
    return f"{verb} {config.model.path} on {layout.device.kind}, {plan}, in {run.dir}"
