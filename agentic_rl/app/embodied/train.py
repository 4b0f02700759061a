"""Training an embodied policy, on the loop that trains language models."""

import asyncio
from argparse import Namespace
from statistics import fmean

from agentic_rl.app.embodied.resume import find_start
from agentic_rl.app.outcome import print_outcome
from agentic_rl.app.resume_rules import record_export
from agentic_rl.app.run_dir import claimed, open_best
from agentic_rl.app.signals import interrupting, stop_requests
from agentic_rl.app.watching import watching
from agentic_rl.cluster.layout import TRAINER, AvailableDevices, DeviceRange, Layout
from agentic_rl.cluster.ray_cluster import AgentCode, PrivateRay, RayCluster, SharedRay
from agentic_rl.cluster.reaper import reaping
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Progress
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.embodied.cluster import Cluster, Trainer, launch
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.feed import HeldOut, RealtimeFeed, SimulatorFeed, demonstrate, step_metrics
from agentic_rl.embodied.guards import EmbodiedGuards, SparseRecords
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.training import StepSchedule, Training, unless_stopped
from agentic_rl.report.trackers.tracking import check_trackers
from agentic_rl.runtime.restarts import Restarts


@reaping()
def train(config: EmbodiedConfig, flags: Namespace) -> None:
    check_trackers(config.trackers.use, config.trackers.project)
    keys, run = config.cluster, config.run
    ray_cluster: RayCluster = PrivateRay(keys.device)
    if keys.address:
        ray_cluster = SharedRay(keys.address, keys.device, AgentCode(None), run.dir)
    layout = layout_of(config, ray_cluster.available())
    with claimed(config):
        if (done := find_start(config)) is None:
            print(f"{run.dir} has finished. Raise run.steps or change run.dir to train.")
        else:
            verb = f"Resuming after step {done}:" if done else "Training"
            print(f"{verb} {plan_of(config)}, on {layout.device.kind}, in {run.dir}", flush=True)
            with watching(config, done) as progress:
                _run_with_restarts(config, layout, ray_cluster, progress)
                record_export(config)
    print_outcome(config, f"The trained policy is in {run.dir / 'export'}")


def layout_of(config: EmbodiedConfig, available: AvailableDevices) -> Layout:
    """Returns the trainer's devices.

    By default it takes one device, as more would only slow a small policy down.
    """
    count = 1 if config.cluster.devices == "auto" else config.cluster.devices
    if available.free is not None and count > sum(available.free):
        raise UserError(f"cluster.devices is {count}, but {sum(available.free)} are free")
    return Layout(available.device, {TRAINER: DeviceRange(Parallelism(data=count))})


def plan_of(config: EmbodiedConfig) -> str:
    env, name = config.env, config.algorithm.name
    each = "an episode" if name == "grpo" else f"{env.decisions_per_step} decisions"
    pace = "in real time" if env.realtime else f"of {each} in each of {env.count} environment(s)"
    return f"{env.name} by {name}, {config.run.steps} steps {pace}"


def _run_with_restarts(
    config: EmbodiedConfig, layout: Layout, ray_cluster: RayCluster, progress: Progress
) -> None:
    restarts = Restarts(config.run.max_restarts)

    async def run(rendezvous: Rendezvous) -> None:
        async with launch(config, layout, rendezvous, restarts) as cluster:
            with stop_requests(restarts.forbid) as stop:
                training = await build(config, cluster, progress, restarts, stop)
                await training.run(config.run.dir / "export")

    while True:
        try:
            with ray_cluster.running(layout) as rendezvous, interrupting():
                return asyncio.run(run(rendezvous))
        except ProcessDiedError as death:
            restarts.allow(death, "restarting from the last checkpoint", of=ray_cluster)


async def build(
    config: EmbodiedConfig,
    cluster: Cluster,
    progress: Progress,
    restarts: Restarts,
    stop: asyncio.Event,
) -> Training[Trainer]:
    run, trainer = config.run, cluster.trainer
    checkpoints = Checkpoints(run.dir, run.keep_checkpoints)
    saved = await asyncio.to_thread(checkpoints.latest)
    # No step has this version, so a resumed run's weights cannot be mistaken for these.
    await trainer.publish(-1 if saved else 0)
    keys = config.demonstrations
    if keys.path and (not saved or saved.step < keys.cloning_steps):
        shown = Group(await unless_stopped(demonstrate(config, cluster), stop))
        print(
            f"The expert's {keys.episodes} episodes have the mean return {fmean(shown.rewards):.3f}"
        )
    return Training(
        schedule=StepSchedule(
            run.steps, run.eval_every, run.save_every, config.cluster.max_staleness
        ),
        feed=(RealtimeFeed if config.env.realtime else SimulatorFeed)(config, cluster),
        algorithm=trainer,
        roles=trainer,
        placement=trainer,
        evaluation=HeldOut(config, cluster) if config.evaluates else None,
        guards=EmbodiedGuards(config.guards),
        measure=step_metrics,
        records=SparseRecords(run.dir),
        checkpoints=checkpoints,
        progress=progress,
        restarts=restarts,
        stop=stop,
        best=open_best(config),
    )
